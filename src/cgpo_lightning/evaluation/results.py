"""Read a results file: rows of responses, each with its verdict."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.evaluation.statistics import accuracy
from cgpo_lightning.grading import Gold, grader_name
from cgpo_lightning.grading.checking import Verdict
from cgpo_lightning.log import counted
from cgpo_lightning.problems.checker import CheckedRow
from cgpo_lightning.problems.layouts import QUESTION_COLUMNS, layout_of
from cgpo_lightning.problems.problem import problem_id
from cgpo_lightning.problems.task import Task
from cgpo_lightning.storage.cache import digest
from cgpo_lightning.storage.tables import Row, read_rows

_FLAGS = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class Results:
    path: Path
    outcomes: dict[str, list[bool]]
    cut_off: int | None
    """How many responses hit the length limit, or None if the file does not say."""
    cut_off_problems: set[str]
    """Those with such a response."""
    models: frozenset[str]
    benchmarks: frozenset[str]
    settings: dict[str, set[str]]
    """The values of each setting that the file records, such as the template, the length limit and the grader."""
    golds: dict[str, set[str]]
    """The ids of each problem's gold answers, where the file has them."""
    scores: list[float | None]
    """Each response's, where the file has them. None stands for no verdict."""


def grading_columns(golds: Sequence[Gold], verdicts: Sequence[Verdict]) -> list[dict[str, Any]]:
    """For each row of a results file: the grader, which all rows share, what it graded against, and its verdict."""
    grader, rows = grader_name(golds[0]) if golds else "", []
    for gold, verdict in zip(golds, verdicts, strict=True):
        score = verdict["score"] if isinstance(verdict, dict) else verdict
        row = {"grader": grader, "gold_id": _gold_id(gold), "correct": score == 1}
        row["score"] = None if score is None else float(score)
        rows.append(row | {"named_scores": verdict} if isinstance(verdict, dict) else row)
    return rows


def _gold_id(gold: Gold) -> str:
    """A checker's gold is the whole row, so its id compares only with another checker's."""
    return ("row " if isinstance(gold, CheckedRow) else "") + digest(gold)[:16]


def read_results(path: str | Path) -> Results:
    outcomes: dict[str, list[bool]] = defaultdict(list)
    settings: dict[str, set[str]] = defaultdict(set)
    golds: dict[str, set[str]] = defaultdict(set)
    cut_off, cut_off_problems = None, set[str]()
    scores: list[float | None] = []
    for position, row in enumerate(read_rows(path)):
        correct = read_flag(row, "correct")
        require(correct is not None, f"{row.where}: no verdict in `correct`. {_grade_command(path)}")
        outcomes[problem := row_id(row, position)].append(bool(correct))
        if "gold_id" in row and isinstance(row.get("score", ""), float | None):
            scores.append(row["score"])
        with suppress(CGPOError):  # another program's `answer` may be anything
            if gold := row.text("gold_id") or ((read := Task().gold(row)) and _gold_id(read)):
                golds[problem].add(gold)
        if (was_cut_off := read_flag(row, "cut_off")) is not None:
            cut_off = (cut_off or 0) + was_cut_off
            cut_off_problems.update([problem] * was_cut_off)
        columns = {name: row[name] or "default" for name in ("model", "benchmark", "template", "grader") if name in row}
        for name, value in (columns | (row["settings"] if isinstance(row.get("settings"), dict) else {})).items():
            settings[name].add(str(value))
    require(outcomes, f"{path} has no rows. Give a file that `evaluate` or `grade` wrote.")
    models, benchmarks = (frozenset(settings.pop(name, ())) for name in ("model", "benchmark"))
    return Results(
        Path(path).expanduser(),
        dict(outcomes),
        cut_off,
        cut_off_problems,
        models,
        benchmarks,
        dict(settings),
        dict(golds),
        scores,
    )


def read_outcomes(path: str | Path) -> dict[str, list[bool]]:
    return read_results(path).outcomes


def summarize(path: str | Path) -> str:
    """What to print for a results file, graded or not."""
    if any("correct" in row for row in read_rows(path)):
        results = read_results(path)
        score, cut_off = accuracy(results.outcomes), results.cut_off
        responses = score.responses
        summary = f"Accuracy {score} on {counted(score.problems, 'problem')}, {counted(responses, 'response')}."
        if set(results.scores) - {0, 1, None}:
            summary += f" Mean score {np.mean([score for score in results.scores if score is not None]):.3f}."
        summary = f"{summary}\n{missing_verdicts(results)}".strip()
    else:
        flags = [read_flag(row, "cut_off") for row in read_rows(path)]
        responses, cut_off = len(flags), flags.count(True) if any(flag is not None for flag in flags) else None
        summary = f"{counted(responses, 'response')}, not graded. {_grade_command(path)}"
    if cut_off is None:
        return summary
    advice = " That is most of them, so raise max_new_tokens." * (cut_off > responses / 2)
    return f"{summary}\nCut off by the length limit: {cut_off:,} of {responses:,}.{advice}"


def missing_verdicts(results: Results) -> str:
    missing = results.scores.count(None)
    return bool(missing) * (
        f"{results.path} has no verdict on {counted(missing, 'response')}, counted as wrong. Run the same command "
        "again, which asks the checker about those alone."
    )


def brevity_warning(base: Results, other: Results) -> str:
    """A model can gain by only learning to finish within the length limit."""
    gained = {p for p, right in other.outcomes.items() if np.mean(right) > np.mean(base.outcomes.get(p, right))}
    if len(cut_off := gained & base.cut_off_problems) <= len(gained) / 2:
        return ""
    return (
        f"On {len(cut_off):,} of the {counted(len(gained), 'problem')} that improved, the starting model had been cut "
        "off, so a gain may only be one of brevity. Evaluate both models with a higher max_new_tokens."
    )


def row_id(row: Row, position: int) -> str:
    """The id of a row's problem, which groups its samples and pairs it across files."""
    given = (row.text("problem_id") or "").strip()
    if given and "settings" in row:
        return given
    # A LeetCodeDataset row without its question still has `prompt`, which most problems share.
    with suppress(CGPOError):
        if "query" in row or "entry_point" not in row or f"def {row['entry_point']}(" in str(row.get("prompt")):
            column = next(
                (name for name in QUESTION_COLUMNS if row.get(name) and layout_of(row).question == QUESTION_COLUMNS),
                None,
            )
            problem = Task(question_column=column, checker=_no_gold).problem(row)
            # Version 1 took the id of a chat from its last question alone.
            return problem.id if given in ("", problem_id(problem.question)) else given
    with suppress(CGPOError):
        given = given or digest(Task().gold(row), position)[:16]
    return given or digest(position)[:16]


def _no_gold(*_: object) -> bool:
    """As the checker of a reader that wants only the prompt, it keeps the answer from being read."""
    return False


def read_flag(row: Row, column: str) -> bool | None:
    if (text := row.text(column)) is None:
        return None
    flag = _FLAGS.get(text.strip().lower())
    require(flag is not None, f"{row.where}: `{column}` is {text[:40]!r}; it must be true or false.")
    return flag


def _grade_command(path: str | Path) -> str:
    return f"Grade the file with `cgpo grade --responses {path} --output graded.jsonl`."
