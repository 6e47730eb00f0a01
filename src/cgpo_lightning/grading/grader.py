"""One grader for any mix of answers, code and checkers."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Self

from cgpo_lightning.errors import require
from cgpo_lightning.grading.answers import marks_an_answer
from cgpo_lightning.grading.checking import Checking, Verdict
from cgpo_lightning.grading.choices import listed_choices
from cgpo_lightning.grading.code import is_code, passes_tests
from cgpo_lightning.grading.kinds import read_gold
from cgpo_lightning.grading.sandbox import OutOfTime, check_sandbox
from cgpo_lightning.grading.symbolic import SymbolicChecker
from cgpo_lightning.grading.verdicts import Comparison
from cgpo_lightning.log import log
from cgpo_lightning.problems import thoughts
from cgpo_lightning.problems.checker import CheckedRow, checker_identity, checker_name
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.storage.cache import digest
from cgpo_lightning.storage.fingerprint import Unidentifiable

Gold = Mapping[str, str]
"""What a response is graded against: `answer` (with `choices`, or `other_answers`), a code problem's tests, or a
CheckedRow."""

MAX_PARALLEL = 16  # every rank has a grader, and every program may take the sandbox's whole memory limit


def check_gradable(golds: Iterable[Gold]) -> None:
    """Refuse code problems on a machine whose sandbox does not work. Call it before generating anything."""
    if any(map(is_code, golds)):
        check_sandbox()


def require_gradable(problems: Sequence[Problem], purpose: str) -> None:
    """Refuse, before anything is generated, problems whose responses could not be graded."""
    for problem in problems:
        require_judgeable(problem.gold, problem.where, purpose)
    check_gradable(problem.gold for problem in problems)


def require_judgeable(gold: Gold, where: str, purpose: str = "grading") -> None:
    """Refuse a gold that is missing, or that only a checker can judge."""
    require(
        gold,
        f"{where} has no answer, which {purpose} needs. Fill it in, set answer_column, or write a checker.",
    )
    require(
        is_judgeable(gold),
        f"{where}: its answer is {_kind(gold)}, which the built-in grader cannot judge. Write a function "
        "check(response, row), and name it as the checker (data.checker, or --checker).",
    )


def is_judgeable(gold: Gold) -> bool:
    return bool(gold) and _kind(gold) not in ("the target of a puzzle", "SQL, code or markup", "a paragraph")


def _kind(gold: Gold) -> str:
    return "the target of a puzzle" if "puzzle" in gold else read_gold(gold.get("answer", ""))[0]


def solution_of(problem: Problem) -> str | None:
    """A right response, where the gold itself is one: a label, yes or no, JSON, or a choice."""
    if not problem.answer:
        return None
    if choices := json.loads(problem.gold.get("choices", "[]")):
        return "\n".join(f"{letter}. {choices[ord(letter) - ord('A')]}" for letter in problem.answer.split(", "))
    kind, answer = read_gold(problem.answer, problem.question)
    if kind == "choice":
        letter = next(filter(str.isupper, answer))
        return f"{letter}. {listed_choices(problem.question).get(letter, '')}".rstrip(". ")
    return problem.answer if kind in ("label", "yes or no", "JSON") else None


def score_of(verdict: Verdict) -> float | None:
    score = verdict["score"] if isinstance(verdict, dict) else verdict
    return None if score is None else float(score)


def can_be_right(response: str, gold: Gold, *, cut_off: bool) -> bool:
    """A maths response that was cut off must mark its answer. Its last number alone is only part of the working."""
    return not cut_off or "answer" not in gold or marks_an_answer(thoughts.END.split(response)[-1])


def grader_identity(gold: Gold) -> str | None:
    """For the keys of cached verdicts, which must not outlive a change to the rules or to the checker.

    None for a checker that cannot be identified.
    """
    try:
        return checker_identity(gold.checker) if isinstance(gold, CheckedRow) else _built_in_identity()
    except Unidentifiable as error:
        log.info("The checker's verdicts are not reused, since %s. To cache them, make that at import.", error)
        return None


def grader_name(gold: Gold) -> str:
    """For results files."""
    if isinstance(gold, CheckedRow):
        return f"{checker_name(gold.checker)} source {checker_identity(gold.checker, strict=False)[:8]}"
    return f"built-in {_built_in_identity()[:8]}"


@cache
def _built_in_identity() -> str:
    files = [*sorted(Path(__file__).parent.glob("*.py")), Path(thoughts.__file__)]
    return digest([path.read_text(encoding="utf-8") for path in files])


@dataclass
class Verdicts:
    """Verdicts of which some are still being worked out."""

    known: list[Verdict]
    pending: list[tuple[int, Future[Verdict]]]
    """Each check, with the place of its response."""
    grader: Grader

    def done(self) -> bool:
        return all(future.done() for _, future in self.pending)

    def result(self) -> list[bool]:
        """Whether each response is right. One with no verdict is not."""
        return [score == 1 for score in self.scores()]

    def scores(self) -> list[float | None]:
        """From 0 to 1, or None where the checker gave no verdict."""
        return list(map(score_of, self.in_full()))

    def in_full(self) -> list[Verdict]:
        """With the named scores, where the checker gave some."""
        pending, self.pending = self.pending, []
        self.grader.timed_out = set()
        for index, future in pending:
            try:
                self.known[index] = future.result()
            except OutOfTime:
                self.grader.timed_out.add(index)
            self.grader.no_verdicts += self.known[index] is None
        self.grader.timeouts += len(self.grader.timed_out)
        return self.known


class _NeedsAlgebra(Exception):
    """Most answers are settled at once. One that raises this is graded again, in a thread."""


def _put_off(gold: str, given: str) -> bool:
    raise _NeedsAlgebra


def _is_right(text: str, gold: Gold, algebra: Callable[[str, str], bool]) -> bool:
    comparison = Comparison(getattr(gold, "question", ""), json.loads(gold.get("choices", "[]")), algebra)
    answers = gold["answer"], *json.loads(gold.get("other_answers", "[]"))
    return any(comparison.is_right(answer, text) for answer in answers)


class Grader:
    """Grades responses in parallel. Helper processes start when first needed, and stay until `close`."""

    def __init__(self, cache_dir: str | Path | None = None, *, cached: bool = True) -> None:
        self.cached, self.cache_dir = cached, cache_dir
        """Where a checker's verdicts are cached. None is the default cache."""
        self.timed_out: set[int] = set()
        """The responses of the last call whose program or algebra ran out of time, and which so count as wrong."""
        self.timeouts = self.no_verdicts = 0
        self._symbolic = SymbolicChecker()
        self._checking: dict[int, Checking] = {}

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        """Its threads only wait for processes, which do the work."""
        return ThreadPoolExecutor(min(_usable_cores(), MAX_PARALLEL))

    @property
    def may_change(self) -> bool:
        """Whether a later job could get other verdicts, though the grader's identity is the same."""
        return bool(self.no_verdicts) or any(checking.files for checking in self._checking.values())

    def grade(self, responses: Sequence[str], golds: Sequence[Gold]) -> list[bool]:
        return self.submit(responses, golds).result()

    def score(self, responses: Sequence[str], golds: Sequence[Gold]) -> list[float | None]:
        return self.submit(responses, golds).scores()

    def submit(self, responses: Sequence[str], golds: Sequence[Gold]) -> Verdicts:
        """Start grading. An empty response is wrong."""
        verdicts = Verdicts([False] * len(responses), [], self)
        for index, (response, gold) in enumerate(zip(responses, golds, strict=True)):
            if isinstance(verdict := self._start(response, gold), Future):
                verdicts.pending.append((index, verdict))
            else:
                verdicts.known[index] = verdict
        return verdicts

    def _start(self, response: str, gold: Gold) -> bool | Future[Verdict]:
        if isinstance(gold, CheckedRow):
            if id(gold.checker) not in self._checking:
                identity = grader_identity(gold) if self.cached else None
                self._checking[id(gold.checker)] = Checking(gold.checker, identity, self.cache_dir)
            return bool(response) and self._checking[id(gold.checker)].submit(response, gold)
        require(gold.get("answer") or is_code(gold), "A problem has no `answer` and no tests to grade it by.")
        if not (text := thoughts.after_thinking(response)):
            return False
        if is_code(gold):
            return self._pool.submit(passes_tests, text, gold)
        try:
            return _is_right(text, gold, _put_off)
        except _NeedsAlgebra:
            return self._pool.submit(_is_right, text, gold, self._symbolic.equal)

    def close(self) -> None:
        while self._checking:
            self._checking.popitem()[1].close()
        if pool := vars(self).pop("_pool", None):
            pool.shutdown(cancel_futures=True)
        self._symbolic.close()
        if self.timeouts:
            log.info("Ran out of time in grading, and counted as wrong: %s.", f"{self.timeouts:,}")
        if self.no_verdicts:
            log.warning("Responses on which the checker gave no verdict: %s.", f"{self.no_verdicts:,}")
        self.timeouts = self.no_verdicts = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
