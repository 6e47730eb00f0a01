"""Reading a user's code: what a function's source says, and which globals and modules it reaches."""

import ast
import dis
import importlib.util
import linecache
import pkgutil
import re
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_LIBRARIES = [Path(__file__).parents[1].resolve(), *(Path(folder).resolve() for folder in _INSTALLED)]
_NEW_IN_EACH_PROCESS = re.compile(r"\b(?:mk[ds]temp|\w*Temporary\w+|uuid[14]|getpid|time|perf_counter|now)\(")


@dataclass(frozen=True)
class Assigned:
    """A module's variable, with the statements that it was made by."""

    value: Any
    code: list[ast.stmt]


def is_users(file: str | None) -> bool:
    """Code from a notebook or from `exec` has a made-up file name, and is the user's too."""
    if not file or file.startswith("<frozen"):
        return False
    return not any(map(Path(file).resolve().is_relative_to, _LIBRARIES))


@cache
def syntax_of(code: CodeType) -> list[Any]:
    """A function's syntax tree. Its bytecode stands in if it has no file, or if that was edited after the import."""
    linecache.checkcache(code.co_filename)
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        compiled = _nested(compile(tree, code.co_filename, "exec", dont_inherit=True))
        namesakes = [c for c in compiled if (c.co_name, c.co_firstlineno) == (code.co_name, code.co_firstlineno)]
        nodes = [node for node in ast.walk(tree) if _first_line(node) == code.co_firstlineno]
        for node in nodes:  # a checker's limits change no verdict
            decorators = getattr(node, "decorator_list", [])
            decorators[:] = [found for found in decorators if "checker_options(" not in ast.unparse(found)]
        return [nodes, namesakes.index(code)]  # a line can hold several lambdas
    return [(c.co_code, c.co_names, [x for x in c.co_consts if type(x) is not CodeType]) for c in _nested(code)]


def _first_line(node: ast.AST) -> int | None:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def reached_by(function: FunctionType) -> list[Any]:
    """The globals that a function reads, and the user's modules that it imports."""
    names, imported = set(), []
    for code in _nested(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                names.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                level, wanted = (earlier.argval for earlier in steps[index - 2 : index])
                if level or _is_users_package(step.argval.partition(".")[0]):
                    imported.append(__import__(step.argval, function.__globals__, None, wanted, level))
    return [globals_of(names, function.__globals__), imported]


def _is_users_package(name: str) -> bool:
    spec = None if name in sys.builtin_module_names else importlib.util.find_spec(name)
    return bool(spec and any(map(is_users, spec.submodule_search_locations or [str(spec.origin)] * spec.has_location)))


def globals_of(names: Iterable[str], scope: dict[str, Any]) -> dict[str, Any]:
    """State that differs in each process, such as a temporary folder, counts as the code that makes it."""
    found = {}
    linecache.checkcache(file := scope.get("__file__") or "")
    made_by = _assignments("".join(linecache.getlines(file))) if is_users(file) else {}
    for name in sorted(name for name in names if name in scope and name.isidentifier() and not name.startswith("__")):
        with suppress(ImportError):  # a lazy import of something that is not installed
            found[name] = eval(name, scope)  # unlike a look-up in the dict, this carries out a lazy import
        if name in found and (code := made_by.get(name)):
            is_new = any(
                not isinstance(s, ast.FunctionDef) and _NEW_IN_EACH_PROCESS.search(ast.unparse(s)) for s in code
            )
            found[name] = code if is_new else Assigned(found[name], code)
    return found


@lru_cache(maxsize=64)
def _assignments(source: str) -> dict[str, list[ast.stmt]]:
    """For each variable that a module assigns at its top level: that statement, and the earlier ones that it reads."""
    made_by: dict[str, list[ast.stmt]] = {}
    functions: dict[str, list[ast.stmt]] = {}
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        for statement in ast.parse(source).body:
            if isinstance(statement, ast.FunctionDef):
                functions[statement.name] = [statement]
            elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
                read = (earlier for name in names for earlier in (functions | made_by).get(name.id, ()))
                code = list(dict.fromkeys([*read, statement]))
                made_by |= {name.id: code for name in names if isinstance(name.ctx, ast.Store)}
    return made_by


def members_of(module: ModuleType) -> dict[str, Any]:
    """Of a user's module. A library's has none that count."""
    folders = list(vars(module).get("__path__", ()))
    if not any(map(is_users, [getattr(module, "__file__", None), *folders])):
        return {}
    for submodule in pkgutil.iter_modules(folders):
        getattr(module, submodule.name, None)  # after `lazy import package.helper`, only this imports the helper
    return globals_of(list(vars(module)), vars(module))
