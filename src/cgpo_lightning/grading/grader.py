"""One grader for any mix of maths and code."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Self

from cgpo_lightning.errors import require
from cgpo_lightning.grading.answers import find_answer, marks_an_answer, quick_verdict, read_gold_answer
from cgpo_lightning.grading.code import is_code, passes_tests
from cgpo_lightning.grading.sandbox import check_sandbox
from cgpo_lightning.grading.symbolic import SymbolicChecker
from cgpo_lightning.storage.cache import digest

Gold = Mapping[str, str]
"""What a response is graded against: `answer`, or LeetCodeDataset's or LiveCodeBench's test columns."""

MAX_PARALLEL = 16  # every rank has a grader, and every program may take the sandbox's whole memory limit
_SPECIAL_TOKEN = re.compile(r"<[|｜][\w▁]+[|｜]>|</s>")  # other engines can leave the stop token in the text


def check_gradable(golds: Iterable[Gold]) -> None:
    """Refuse code problems on a machine whose sandbox does not work. Call it before generating anything."""
    if any(map(is_code, golds)):
        check_sandbox()


def after_thinking(response: str) -> str:
    """The part of a response that may hold its answer: nothing, if it never stopped thinking."""
    text = _SPECIAL_TOKEN.sub("", response.rpartition("</think>")[2])
    return "" if "<think>" in text else text.replace("\r\n", "\n").strip()


def can_be_right(response: str, gold: Gold, *, cut_off: bool) -> bool:
    """A maths response that was cut off must mark its answer. Its last number alone is only part of the working."""
    return not cut_off or is_code(gold) or marks_an_answer(response.rpartition("</think>")[2])


@cache
def grader_identity() -> str:
    """For the keys of cached verdicts, which must not outlive a change to the rules."""
    return digest([path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))])


class Grader:
    """Grades responses in parallel. Helper processes start when first needed, and stay until `close`."""

    def __init__(self) -> None:
        self._symbolic = SymbolicChecker()

    def grade(self, responses: Sequence[str], golds: Sequence[Gold]) -> list[bool]:
        verdicts = [False] * len(responses)
        comparisons: dict[tuple[str, str], list[int]] = {}  # rollouts repeat their answers, so each is checked once
        programs: dict[int, str] = {}
        for index, (response, gold) in enumerate(zip(responses, golds, strict=True)):
            require(gold.get("answer") or is_code(gold), "A problem has no `answer` and no tests to grade it by.")
            if not (text := after_thinking(response)):
                continue
            if is_code(gold):
                programs[index] = text
                continue
            expected, given = read_gold_answer(gold["answer"]), find_answer(text)
            if (verdict := quick_verdict(expected, given)) is None:
                comparisons.setdefault((expected.source, given.source), []).append(index)
            else:
                verdicts[index] = verdict

        # The threads only wait for processes, which do the work.
        with ThreadPoolExecutor(min(_usable_cores(), MAX_PARALLEL)) as pool:
            equal = pool.map(lambda pair: self._symbolic.equal(*pair), comparisons)
            for indices, verdict in zip(comparisons.values(), equal, strict=True):
                for index in indices:
                    verdicts[index] = verdict
            passed = pool.map(lambda index: passes_tests(programs[index], golds[index]), programs)
            for index, verdict in zip(programs, passed, strict=True):
                verdicts[index] = verdict
        return verdicts

    def close(self) -> None:
        self._symbolic.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
