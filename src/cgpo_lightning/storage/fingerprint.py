"""A hash of everything that a user's object does: its values, its code, and the user's own code that this reaches."""

import dis
import hashlib
import importlib.util
import pickle
import site
import sys
import sysconfig
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_LIBRARIES = [Path(__file__).parents[1].resolve(), *(Path(folder).resolve() for folder in _INSTALLED)]


class Unidentifiable(Exception):
    """The object holds something whose content cannot be read, such as a connection."""


def fingerprint(value: Any, *, strict: bool = True) -> str:
    """Other libraries count by name. Without `strict`, what cannot be read counts by its type."""
    content = hashlib.sha256()
    _Hasher(SimpleNamespace(write=content.update), strict).dump(value)
    return content.hexdigest()[:32]


def _is_users(file: str | None) -> bool:
    """Code from a notebook or from `exec` has a made-up file name, and is the user's too."""
    if not file or file.startswith("<frozen"):
        return False
    return not any(map(Path(file).resolve().is_relative_to, _LIBRARIES))


class _Hasher(pickle.Pickler):
    """Pickle writes values faithfully, but functions and classes only by name. This writes out their content."""

    def __init__(self, file: Any, strict: bool) -> None:
        super().__init__(file, protocol=5)
        self.strict, self.seen = strict, dict[int, tuple[int, Any]]()

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # else equal strings would be written differently from one and the same string
            return bytearray(value.encode(errors="surrogatepass"))
        if isinstance(value, set | frozenset):  # their order changes from process to process
            return sorted(fingerprint(item, strict=self.strict) for item in value)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor) and not value.is_meta:
            data = value.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return [str(value.dtype), *value.shape, hashlib.sha256(data).digest()]
        if isinstance(value, type | FunctionType | ModuleType):
            if id(value) in self.seen:
                return self.seen[id(value)][0]
            self.seen[id(value)] = len(self.seen), value
            return self._module(value) if isinstance(value, ModuleType) else self._definition(value)
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, cached_property | MappingProxyType):
            return [value.func if isinstance(value, cached_property) else dict(value)]
        if "__wrapped__" in getattr(value, "__dict__", ()) or isinstance(value, staticmethod | classmethod):
            return [value.__wrapped__]
        return None

    def reducer_override(self, value: Any) -> Any:
        try:
            return value.__reduce_ex__(5)
        except Exception as error:  # each library refuses in its own way
            if self.strict:
                raise Unidentifiable(f"it holds a {type(value).__name__}") from error
            return type(value), ()

    def _definition(self, value: Any) -> list[Any]:
        name = [value.__module__, value.__qualname__]
        if isinstance(value, type):
            methods = [f for key, f in vars(value).items() if type(f) is FunctionType and not key.startswith("__")]
            files = [getattr(sys.modules.get(name[0]), "__file__", None), *(f.__code__.co_filename for f in methods)]
            if name[0] != "__main__" and not any(map(_is_users, files)):
                return [name, self._installed(value)]
            members = vars(value).items()
            return [
                name[1],
                value.__bases__,
                {k: v for k, v in members if callable(v) or not k.startswith(("__", "_abc_"))},
            ]
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        if not _is_users(value.__code__.co_filename):  # a library's decorator holds the user's function
            return [
                name,
                self._installed(value),
                vars(value).get("__wrapped__", closure if "<locals>" in name[1] else None),
            ]
        return [
            value.__code__,
            value.__defaults__,
            value.__kwdefaults__,
            closure,
            self._named_by(value.__code__, value.__globals__),
        ]

    def _installed(self, value: Any) -> list[bytes]:
        """What is being identified may itself be installed. Then its package's files count, up to a limit."""
        package = sys.modules.get(str(value.__module__).partition(".")[0])
        if (
            len(self.seen) > 1
            or not getattr(package, "__file__", None)
            or value.__module__.startswith("cgpo_lightning")
        ):
            return []
        files = sorted(file for folder in getattr(package, "__path__", ()) for file in Path(folder).rglob("*.py"))
        files = files if 0 < len(files) <= 200 else [Path(str(sys.modules[value.__module__].__file__))]
        return [file.read_bytes() for file in files]

    def _named_by(self, code: CodeType, scope: dict[str, Any]) -> list[Any]:
        """The globals that the code reads, and the user's modules that it imports."""
        found, steps = [], list(dis.get_instructions(code))
        for index, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                found.append(scope.get(step.argval))
            elif step.opname == "IMPORT_NAME":
                level, names = (earlier.argval for earlier in steps[index - 2 : index])
                found.append(_imported(step.argval, scope, names, level))
            elif isinstance(step.argval, CodeType):
                found += self._named_by(step.argval, scope)
        return found

    def _module(self, module: ModuleType) -> list[Any]:
        files = [getattr(module, "__file__", None), *vars(module).get("__path__", ())]
        members = vars(module).items() if any(map(_is_users, files)) else ()
        return [module.__name__, {name: member for name, member in members if not name.startswith("__")}]


def _imported(name: str, scope: dict[str, Any], names: Any, level: Any) -> Any:
    """What an import inside a function would give, if that is the user's own code."""
    top = None if level else importlib.util.find_spec(name.partition(".")[0])
    if not level and not (
        top and any(map(_is_users, top.submodule_search_locations or [top.origin or ""] * top.has_location))
    ):
        return name
    return __import__(name, scope, None, names, level)
