"""Which files a checker reads as it runs, so that its cached verdicts do not outlive an edit to one of them."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from cgpo_lightning.problems.checker import content_hash

_OPENED = ContextVar[dict[str, bool] | None]("opened", default=None)
_NOT_DATA = (sys.prefix, sys.base_prefix, "/proc", "/sys", "/dev")


@contextmanager
def files_read(known: Sequence[str | Path]) -> Iterator[set[str]]:
    """After the block, the set holds the files that Python read in it and did not write, less the `known` ones."""
    _listen()
    opened, read = dict[str, bool](), set[str]()
    token = _OPENED.set(opened)
    try:
        yield read
    finally:
        _OPENED.reset(token)
    folders: list[str | Path] = [*_NOT_DATA, *(Path(name).expanduser().absolute() for name in known)]
    for path in (Path(name) for name, written in opened.items() if not written):
        if path.suffix not in (".py", ".pyc") and path.is_file() and not any(map(path.is_relative_to, folders)):
            read.add(str(path))


def file_state(name: str) -> str:
    return content_hash(Path(name)) if Path(name).is_file() else "missing"


@cache
def _listen() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if (
        event in ("open", "sqlite3.connect")
        and (opened := _OPENED.get()) is not None
        and not isinstance(arguments[0], int)
    ):
        name = os.path.abspath(os.fsdecode(arguments[0]))
        opened[name] = opened.get(name, False) or (event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
