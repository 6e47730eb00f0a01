"""One grader for any mix of maths and code."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Self

from cgpo_lightning.errors import require
from cgpo_lightning.grading.answers import find_answer, marks_an_answer
from cgpo_lightning.grading.code import is_code, passes_tests
from cgpo_lightning.grading.sandbox import check_sandbox
from cgpo_lightning.grading.symbolic import SymbolicChecker
from cgpo_lightning.grading.verdicts import compare, read_gold_answer, why_not_judgeable
from cgpo_lightning.log import log
from cgpo_lightning.problems.checker import CheckedRow, checker_name
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.storage.cache import digest
from cgpo_lightning.storage.fingerprint import Unidentifiable, fingerprint

Gold = Mapping[str, str]
"""What a response is graded against: `answer` (with `choices`, or `other_answers`), a code problem's tests, or a
CheckedRow."""

MAX_PARALLEL = 16  # every rank has a grader, and every program may take the sandbox's whole memory limit
_SPECIAL_TOKEN = re.compile(r"<[|｜][\w▁]+[|｜]>|</s>|<(?:end_of_turn|eos)>")  # other engines can leave these in
_THOUGHT_START = re.compile(r"<(?:\w+:)?think(?:ing)?>|\[THINK\]|◁think▷|<\|(?:begin_of_thought\|>|channel\|>analysis)")
_THOUGHT_END = re.compile(
    r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]|◁/think▷|<\|(?:end_of_thought\|>|channel\|>final<\|message\|>)"
)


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
    """The built-in grader would compare only the last number of a query or a paragraph."""
    require(
        gold,
        f"{where} has no answer, which {purpose} needs. Fill it in, set answer_column, or write a checker.",
    )
    kind = "answer" in gold and why_not_judgeable(gold["answer"])
    require(
        not kind,
        f"{where}: its answer is {kind}, and the built-in grader judges only maths, short text, multiple choice "
        "and code with tests. Write a function check(response, row), and name it as the checker (data.checker, or "
        "--checker).",
    )


def after_thinking(response: str) -> str:
    """The part of a response that may hold its answer: nothing, if it never stopped thinking."""
    text = _THOUGHT_END.split(response)[-1]
    return "" if _THOUGHT_START.search(text) else _SPECIAL_TOKEN.sub("", text).replace("\r\n", "\n").rstrip()


def can_be_right(response: str, gold: Gold, *, cut_off: bool) -> bool:
    """A maths response that was cut off must mark its answer. Its last number alone is only part of the working."""
    return not cut_off or "answer" not in gold or marks_an_answer(_THOUGHT_END.split(response)[-1])


def grader_identity(gold: Gold) -> str | None:
    """For the keys of cached verdicts, which must not outlive a change to the rules or to the checker.

    None for a checker that cannot be identified.
    """
    try:
        return fingerprint(gold.checker) if isinstance(gold, CheckedRow) else _built_in_identity()
    except Unidentifiable as error:
        log.info("The checker's verdicts are not reused, since %s. To cache them, make that inside the call.", error)
        return None


def grader_name(gold: Gold) -> str:
    """For results files."""
    if isinstance(gold, CheckedRow):
        return f"{checker_name(gold.checker)} source {fingerprint(gold.checker, strict=False)[:8]}"
    return f"built-in {_built_in_identity()[:8]}"


@cache
def _built_in_identity() -> str:
    return digest([path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))])


@dataclass
class Verdicts:
    """Verdicts of which some are still being worked out in other processes."""

    known: list[bool | None]
    pending: list[tuple[list[int], Future[bool | None]]]
    """Each check, with the responses that pass if it does."""
    grader: Grader

    def done(self) -> bool:
        return all(future.done() for _, future in self.pending)

    def result(self) -> list[bool]:
        for indices, future in self.pending:
            for index in indices:
                self.known[index] = self.known[index] or future.result()
        self.grader.timed_out = {index for index, verdict in enumerate(self.known) if verdict is None}
        self.grader.timeouts += len(self.grader.timed_out)
        return list(map(bool, self.known))


class Grader:
    """Grades responses in parallel. Helper processes start when first needed, and stay until `close`."""

    def __init__(self) -> None:
        self._symbolic, self.timeouts = SymbolicChecker(), 0
        self.timed_out: set[int] = set()
        """The responses of the last call that ran out of time, and so count as wrong."""

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        """Its threads only wait for processes, which do the work."""
        return ThreadPoolExecutor(min(_usable_cores(), MAX_PARALLEL))

    def grade(self, responses: Sequence[str], golds: Sequence[Gold]) -> list[bool]:
        return self.submit(responses, golds).result()

    def submit(self, responses: Sequence[str], golds: Sequence[Gold]) -> Verdicts:
        """Start grading. A user's checker runs at once, in the caller's thread, since it may be bound to that."""
        verdicts: list[bool | None] = [False] * len(responses)
        comparisons: dict[tuple[str, str], list[int]] = {}  # rollouts repeat their answers, so each is checked once
        programs: dict[int, str] = {}
        for index, (response, gold) in enumerate(zip(responses, golds, strict=True)):
            if isinstance(gold, CheckedRow):
                verdicts[index] = bool(response) and gold.accepts(response)
                continue
            require(gold.get("answer") or is_code(gold), "A problem has no `answer` and no tests to grade it by.")
            if not (text := after_thinking(response)):
                continue
            if is_code(gold):
                programs[index] = text
                continue
            given, choices = find_answer(text.lstrip()), json.loads(gold.get("choices", "[]"))
            for answer in (gold["answer"], *json.loads(gold.get("other_answers", "[]"))):
                if isinstance(verdict := compare(read_gold_answer(answer), given, choices), tuple):
                    comparisons.setdefault(verdict, []).append(index)
                verdicts[index] = verdicts[index] or verdict is True

        pending = [(indices, self._pool.submit(self._symbolic.equal, *pair)) for pair, indices in comparisons.items()]
        pending += [([i], self._pool.submit(passes_tests, text, golds[i])) for i, text in programs.items()]
        return Verdicts(verdicts, pending, self)

    def close(self) -> None:
        if pool := vars(self).pop("_pool", None):
            pool.shutdown(cancel_futures=True)
        self._symbolic.close()
        if self.timeouts:
            log.info("Ran out of time in grading, and counted as wrong: %s.", f"{self.timeouts:,}")
        self.timeouts = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
