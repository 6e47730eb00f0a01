"""Which right responses the user holds: a column of worked solutions, or golds that are themselves the response."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from cgpo_lightning.grading import solution_of
from cgpo_lightning.grading.kinds import read_gold
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.storage.tables import Row

_ROWS_IN_A_CLASS = 5  # the least that there are on average
_LEAST_SHARE = 0.1
_FORMULA = re.compile(r"[\\^=*$]|^[-(\[]?\d+\w?\b")  # such as x^2, 6x or (1, 2)


@dataclass
class GivenSolutions:
    """What a gold means depends on the other golds, so it is decided once, on all the problems of a job."""

    problems: Sequence[Problem]
    column: str = "solution"

    def of(self, problem: Problem) -> str | None:
        if text := Row(problem.row, problem.where).text(self.column):
            return text.replace("\r\n", "\n").strip()
        return self._gold(problem) if self._golds_are_responses else None

    def _gold(self, problem: Problem) -> str | None:
        return solution_of(problem) or (problem.answer if problem.answer in self._labels else None)

    @cached_property
    def _golds_are_responses(self) -> bool:
        """A rare `yes` or `(C)` among computed results needs working like the rest, and would teach to leave it out."""
        answered = [problem for problem in self.problems if problem.answer]
        return sum(bool(self._gold(problem)) for problem in answered) >= _LEAST_SHARE * len(answered)

    @cached_property
    def _labels(self) -> set[str]:
        """Empty unless most answers are the same few names. Taken alone, `C++` or `P1` could be a computed result."""
        counts = Counter(problem.answer for problem in self.problems if problem.answer)
        names = {answer for answer in counts if not _FORMULA.search(answer) and read_gold(answer)[0] != "number"}
        rows = sum(counts[name] for name in names)
        return names if rows >= max(_ROWS_IN_A_CLASS * len(names), counts.total() / 2) else set()
