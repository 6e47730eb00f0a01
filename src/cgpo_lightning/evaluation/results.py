"""Read a results file: rows of responses, each with its verdict."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.evaluation.statistics import accuracy
from cgpo_lightning.grading import Gold, grader_name
from cgpo_lightning.grading.checking import Verdict
from cgpo_lightning.grading.grader import score_of
from cgpo_lightning.log import counted
from cgpo_lightning.problems.checker import CheckedRow
from cgpo_lightning.problems.layouts import QUESTION_COLUMNS, layout_of
from cgpo_lightning.problems.problem import problem_id
from cgpo_lightning.problems.task import Task
from cgpo_lightning.storage.cache import digest
from cgpo_lightning.storage.tables import Row, read_rows

_FLAGS = {"true": True, "1": True, "false": False, "0": False}


@dataclass
class Results:
    path: Path
    outcomes: dict[str, list[bool]] = field(default_factory=dict)
    cut_off: int | None = None
    """How many responses hit the length limit, or None if the file does not say."""
    cut_off_problems: set[str] = field(default_factory=set)
    """Those with such a response."""
    models: set[str] = field(default_factory=set)
    benchmarks: set[str] = field(default_factory=set)
    settings: dict[str, set[str]] = field(default_factory=dict)
    """The values of each setting that the file records, such as the template, the length limit and the grader."""
    golds: dict[str, set[str]] = field(default_factory=dict)
    """The ids of each problem's gold answers, where the file has them."""
    answers: dict[str, str] = field(default_factory=dict)
    scores: list[float | None] = field(default_factory=list)
    """Each response's, where the file has them. None stands for no verdict."""
    unjudged: set[str] = field(default_factory=set)
    """The problems with a response that has no verdict."""
    responses: Counter[str] = field(default_factory=Counter)
    verdicts: dict[tuple[str, str], bool] = field(default_factory=dict)
    """By problem and response."""

    def add(self, row: Row, problem: str) -> None:
        correct = read_flag(row, "correct")
        require(correct is not None, f"{row.where}: no verdict in `correct`. {_grade_command(self.path)}")
        self.outcomes.setdefault(problem, []).append(bool(correct))
        if "gold_id" in row and isinstance(row.get("score", ""), float | None):
            self.scores.append(row["score"])
            self.unjudged.update([problem] * (row["score"] is None))
        if isinstance(response := row.get(str(row.get("response_column", "response"))), str):
            self.responses[response.strip()] += 1
            self.verdicts |= {} if problem in self.unjudged else {(problem, response): bool(correct)}
        with suppress(CGPOError):  # another program's `answer` may be anything
            if gold := row.text("gold_id") or ((read := Task().gold(row)) and _gold_id(read)):
                self.golds.setdefault(problem, set()).add(gold)
            if not str(gold).startswith("row") and (answer := row.text("answer")):  # a checker may mean anything by it
                self.answers[problem] = answer.strip().casefold()
        if (was_cut_off := read_flag(row, "cut_off")) is not None:
            self.cut_off = (self.cut_off or 0) + was_cut_off
            self.cut_off_problems.update([problem] * was_cut_off)
        for name, seen in (("model", self.models), ("benchmark", self.benchmarks)):
            seen.update([str(row[name] or "default")] if name in row else [])
        columns = {name: row[name] or "default" for name in ("template", "grader") if name in row}
        for name, value in (columns | (row["settings"] if isinstance(row.get("settings"), dict) else {})).items():
            self.settings.setdefault(name, set()).add(str(value))


def grading_columns(golds: Sequence[Gold], verdicts: Sequence[Verdict]) -> list[dict[str, Any]]:
    """For each row of a results file: the grader, which all rows share, what it graded against, and its verdict."""
    grader, rows = grader_name(golds[0]) if golds else "", []
    for gold, verdict in zip(golds, verdicts, strict=True):
        score = score_of(verdict)
        row = {"grader": grader, "gold_id": _gold_id(gold), "correct": score == 1, "score": score}
        rows.append(row | {"named_scores": verdict} if isinstance(verdict, dict) else row)
    return rows


def _gold_id(gold: Gold) -> str:
    """A checker's gold is the whole row, so its id compares only with another checker's."""
    if not isinstance(gold, CheckedRow):
        return digest(gold)[:16]
    return f"row {digest(gold, *(cell for name, cell in gold.row.items() if name.lower() == 'response'))[:16]}"


def read_results(path: str | Path) -> Results:
    results = Results(Path(path).expanduser())
    for position, row in enumerate(read_rows(path)):
        results.add(row, row_id(row, position))
    require(results.outcomes, f"{path} has no rows. Give a file that `evaluate` or `grade` wrote.")
    return results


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
