"""A user's own checker, in place of the built-in grader: its options, its identity and the rows that it gets."""

import hashlib
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from cgpo_lightning.errors import require
from cgpo_lightning.problems.columns import RESPONSE_COLUMNS
from cgpo_lightning.storage.cache import digest
from cgpo_lightning.storage.fingerprint import fingerprint
from cgpo_lightning.storage.tables import without_columns

Checker = Callable[[str, dict[str, Any]], Any]
"""Takes a response and its problem's whole row. Returns true or false, a score from 0 to 1, a dict of named scores,
or None for no verdict. It may be `async`."""


@dataclass(frozen=True, kw_only=True)
class checker_options:
    """A decorator for a checker. It returns the function itself."""

    seconds: float = 300
    """The time limit of one call."""
    concurrency: int = 32
    """The most calls of an `async` checker at once, in each process."""
    retries: int = 3
    """How often an `async` call is made again when it raises, runs out of time or returns None."""
    files: Sequence[str | Path] = ()
    """The files and folders that the checker reads. Their content is part of its identity."""
    mends: str | None = None
    """The identity of an earlier version, whose verdicts and stopped runs this one takes over."""

    def __post_init__(self) -> None:
        require(self.seconds > 0, f"checker_options(seconds={self.seconds}) must be above 0.")
        require(self.concurrency >= 1, f"checker_options(concurrency={self.concurrency}) must be 1 or more.")
        require(self.retries >= 0, f"checker_options(retries={self.retries}) must be 0 or more.")
        require(not isinstance(self.files, str | Path), f"checker_options(files=...) takes a list: ['{self.files}'].")
        require(
            self.mends is None or re.fullmatch("[0-9a-f]{32}", self.mends),
            f"checker_options(mends={self.mends!r}) must be the 32 characters that the log gave as the identity.",
        )

    def __call__(self, checker: Any) -> Any:
        require(
            is_async(checker) or self == replace(self, concurrency=type(self).concurrency, retries=type(self).retries),
            f"concurrency and retries have no effect on {checker_name(checker)}. Make it `async def`, or drop them.",
        )
        checker.checker_options = self
        return checker


def is_async(checker: Checker) -> bool:
    return any(map(inspect.iscoroutinefunction, (checker, type(checker).__call__)))


def options_of(checker: Checker | None) -> checker_options:
    return getattr(checker, "checker_options", checker_options())


def checker_name(checker: Checker) -> str:
    named = checker if hasattr(checker, "__qualname__") else type(checker)
    return f"{named.__module__}.{named.__qualname__}"


def checker_identity(checker: Checker | None, *, strict: bool = True) -> str:
    """A hash of its code and its data files. With `strict`, it raises Unidentifiable as `fingerprint` does."""
    options, hashes = options_of(checker), []
    for path in (Path(name).expanduser() for name in options.files):
        require(path.exists(), f"checker_options(files=...) names {path.absolute()}, which does not exist. Correct it.")
        files = filter(Path.is_file, [path, *sorted(path.rglob("*"))])
        hashes += [(file.relative_to(path), content_hash(file)) for file in files]
    code = options.mends or fingerprint(checker, strict=strict)
    return digest(code, hashes) if hashes and not options.mends else code


def content_hash(path: Path) -> str:
    return _content(path.resolve(), path.stat().st_ctime_ns)


@cache
def _content(path: Path, changed_at: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class CheckedRow(dict[str, str]):
    """The gold of a problem that a checker grades. As a mapping it holds a hash of the row, for keys."""

    def __init__(self, checker: Checker, row: dict[str, Any], where: str) -> None:
        self.checker, self.row, self.where = checker, row, where
        # A file of responses from elsewhere adds such columns to a row, and it is the same problem all the same.
        super().__init__(
            row=digest(without_columns(row, *RESPONSE_COLUMNS, "correct", "timed_out", "grader", "gold_id"))
        )
