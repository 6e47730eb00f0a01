"""A hash of everything that a user's object does: its values, its source, and the user's own code that this reaches.

Bytecode and pickles differ from one version of Python to the next, so the hash is made from neither.
"""

import ast
import copyreg
import hashlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

from cgpo_lightning.storage.source_code import Assigned, globals_of, is_users, members_of, reached_by, syntax_of

_GENERATED = re.compile("__annotate__|__create_fn__|^<lambda>$")  # for annotations, dataclasses and named tuples


class Unidentifiable(Exception):
    """The object holds something whose content cannot be read, such as a connection."""


def fingerprint(value: Any, *, strict: bool = True) -> str:
    """Other libraries count by name. Without `strict`, what cannot be read counts by its type."""
    hasher = _Hasher()
    found = hasher.hash(value)
    if strict and hasher.unread:
        raise Unidentifiable(f"it holds a {hasher.unread[0].__name__}")
    return found


class _Hasher:
    def __init__(self) -> None:
        self.unread: list[type] = []
        self.seen: dict[int, tuple[str, Any]] = {}
        """Each object's hash. The object is held too, so that no other one gets its id."""
        self.definitions = 0

    def hash(self, value: Any) -> str:
        if type(value) in (type(None), bool, int, float, complex, str):
            return hex(value) if type(value) is int else ascii(value)
        if type(value) is Assigned:  # such as a client, which counts as the code that made it
            unread = len(self.unread)
            own = self.hash(value.value)
            is_state, self.unread = len(self.unread) > unread, self.unread[:unread]
            return self.hash([own, value.code]) if is_state else own
        if id(value) not in self.seen:
            self.seen[id(value)] = f"inside a {type(value).__name__}", value  # what a cycle leads back to
            content = value if type(value) is bytes else repr(list(map(self.hash, self._parts(value)))).encode()
            self.seen[id(value)] = hashlib.sha256(content).hexdigest()[:32], value
        return self.seen[id(value)][0]

    def _parts(self, value: Any) -> Iterable[Any]:
        if type(value) in (list, tuple):
            return type(value).__name__, *value
        if type(value) in (dict, MappingProxyType):
            return "dict", *value.items()
        if isinstance(value, set | frozenset):  # their order changes from process to process
            return "set", *sorted(map(self.hash, value))
        if isinstance(value, ast.AST):  # later versions of Python add fields, which are empty for the same source
            fields = ast.iter_fields(value)
            return type(value).__name__, {name: part for name, part in fields if part or name == "value"}
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor) and not value.is_meta:
            data = value.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return str(value.dtype), *value.shape, hashlib.sha256(data).digest()
        if isinstance(value, ModuleType):
            return value.__name__, members_of(value)
        if isinstance(value, type | FunctionType):
            self.definitions += 1
            return self._class(value) if isinstance(value, type) else self._function(value)
        if isinstance(value, property | cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        if "__wrapped__" in getattr(value, "__dict__", ()) or isinstance(value, staticmethod | classmethod):
            return [value.__wrapped__]
        return self._state(value)

    def _state(self, value: Any) -> list[Any]:
        """What a copy of the object would be made from."""
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            parts = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # each library refuses in its own way
            self.unread.append(type(value))
            return [type(value)]
        return [list(part) if isinstance(part, Iterator) else part for part in parts]

    def _class(self, kind: type) -> list[Any]:
        module = sys.modules.get(kind.__module__)
        methods = [f for name, f in vars(kind).items() if type(f) is FunctionType and not name.startswith("_")]
        files = [getattr(module, "__file__", None), *(method.__code__.co_filename for method in methods)]
        if kind.__module__ != "__main__" and not any(map(is_users, files)):
            return self._library(kind)
        statements: list[ast.stmt] = []  # such as a dataclass's fields
        with suppress(OSError, TypeError, SyntaxError, AttributeError, IndexError):  # it has no source
            body = ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0].body  # type: ignore[attr-defined]
            statements = [node for node in body if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
        names = {node.id for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)}
        members = {name: member for name, member in sorted(vars(kind).items()) if _is_written(name, member)}
        return [
            kind.__qualname__,
            kind.__bases__,
            statements,
            globals_of(names, getattr(module, "__dict__", {})),
            members,
        ]

    def _function(self, function: FunctionType) -> list[Any]:
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        if is_users(function.__code__.co_filename):
            defaults = function.__defaults__, function.__kwdefaults__
            return [syntax_of(function.__code__), defaults, closure, reached_by(function)]
        # A library's decorator holds the user's function.
        held = vars(function).get("__wrapped__", closure if "<locals>" in function.__qualname__ else None)
        return [*self._library(function), held]

    def _library(self, value: Any) -> list[Any]:
        """What is being identified may itself be installed. Then its package's files count, up to a limit."""
        name = str(value.__module__).partition(".")[0]
        package = sys.modules.get(name)
        known = name == "cgpo_lightning" or name in sys.stdlib_module_names
        if self.definitions > 1 or known or not getattr(package, "__file__", None):
            return [name, value.__qualname__]
        files = sorted(file for folder in getattr(package, "__path__", ()) for file in Path(folder).rglob("*.py"))
        files = files if 0 < len(files) <= 200 else [Path(str(sys.modules[value.__module__].__file__))]
        return [name, value.__qualname__, *(file.read_bytes() for file in files)]


def _is_written(name: str, member: Any) -> bool:
    """Whether a class's member is the user's own, and not one that Python added."""
    if not re.fullmatch("_.*_|_abc_impl|_is_protocol", name):
        return True
    code = getattr(inspect.unwrap(member), "__code__", None)
    return bool(code and is_users(code.co_filename) and not _GENERATED.search(code.co_qualname))
