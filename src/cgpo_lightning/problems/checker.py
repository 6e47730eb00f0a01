"""A user's own checker, in place of the built-in grader."""

import copy
from collections.abc import Callable
from typing import Any

from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.storage.cache import digest
from cgpo_lightning.storage.tables import without_columns

Checker = Callable[[str, dict[str, Any]], bool]
"""Takes a response and its problem's whole row, and says whether the response is right."""

RESULT_COLUMNS = """response response_ids cut_off correct timed_out problem_id sample model benchmark template settings
    grader gold_id"""
"""What `evaluate` and `grade` add to a row."""


def checker_name(checker: Checker) -> str:
    named = checker if hasattr(checker, "__qualname__") else type(checker)
    return f"{named.__module__}.{named.__qualname__}"


class CheckedRow(dict[str, str]):
    """The gold of a problem that a checker grades. As a mapping it holds a hash of the row, for keys."""

    def __init__(self, checker: Checker, row: dict[str, Any], where: str) -> None:
        super().__init__(row=digest(without_columns(row, *RESULT_COLUMNS.split())))
        self.checker, self.row, self.where = checker, row, where

    def accepts(self, response: str) -> bool:
        name = checker_name(self.checker)
        try:
            verdict = self.checker(response, copy.deepcopy(self.row))
        except Exception as error:
            raise CGPOError(
                f"{self.where}: the checker {name} raised {type(error).__name__} ({first_line(error)}) on the response "
                f"{response[:80]!r}. Have it return False for a response that it cannot read."
            ) from error
        require(
            not hasattr(verdict, "__len__") and verdict in (True, False),
            f"{self.where}: the checker {name} returned {verdict!r:.80}. It must return True or False.",
        )
        return bool(verdict)
