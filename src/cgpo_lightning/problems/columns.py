"""Adding our columns to a user's row, and taking them off again. A user's column of the same name is never lost."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from cgpo_lightning.storage.tables import Row

RESPONSE_COLUMNS = (
    "response",
    "response_ids",
    "cut_off",
    "problem_id",
    "sample",
    "model",
    "benchmark",
    "template",
    "settings",
)
VERDICT_COLUMNS = ("grader", "gold_id", "correct", "score", "named_scores", "timed_out", "response_column")
_PREFIX = "input_"


def set_aside(cells: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """A column with one of these names gets `input_` before it. So does one that has it already, to keep them apart."""
    return {_PREFIX * _is_named(name, names) + name: cell for name, cell in cells.items()}


def before_a_response(cells: Mapping[str, Any]) -> dict[str, Any]:
    """`correct` is set aside too, or a file that is not yet graded would pass for one that is."""
    return set_aside(cells, (*RESPONSE_COLUMNS, "correct"))


def without_verdict(cells: Mapping[str, Any]) -> dict[str, Any]:
    return _put_back(cells, VERDICT_COLUMNS if _is_graded(cells) else ["correct"] * _is_ours(cells))


def as_given(row: Row) -> Row:
    """The user's own row, if this one is from a file of responses that this package wrote."""
    if not (_is_graded(row.original) or _is_ours(row.original)):
        return row
    cells = without_verdict(row.original)
    return Row(_put_back(cells, RESPONSE_COLUMNS) if _is_ours(cells) else cells, row.where)


def _is_graded(cells: Mapping[str, Any]) -> bool:
    return cells.keys() >= {"grader", "gold_id", "correct"}


def _is_ours(cells: Mapping[str, Any]) -> bool:
    has_marks = isinstance(cells.get("settings"), dict) or "response_ids" in cells
    return has_marks and "problem_id" in cells and "response" in cells


def _put_back(cells: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    own = {name: cell for name, cell in cells.items() if name not in names}
    return {name.removeprefix(_PREFIX) if _is_named(name, names) else name: cell for name, cell in own.items()}


def _is_named(name: str, names: Collection[str]) -> bool:
    return re.sub(f"^({_PREFIX})+", "", name).strip().lower() in names
