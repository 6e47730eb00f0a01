"""The default recipe's search on one problem: which response to ask for next, given those that were wrong."""

import heapq
import re
from bisect import bisect_right
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

from cgpo_lightning.grading.kinds import read_gold
from cgpo_lightning.recipes.exploring import Response, Start
from cgpo_lightning.recipes.prompts import Prompt
from cgpo_lightning.recipes.sums import Sum, written_sums

_COST_OF_A_TRY = 0.5  # in nats. Without it, a few problems with flat distributions would take the whole budget.


@dataclass(frozen=True, order=True)
class _Fork:
    cost: float
    """The log-probability that it gives up, plus the cost of the response that it leaves."""
    position: int
    token: int
    parent: int


@dataclass(frozen=True)
class BestFirst:
    tries: int
    forks: bool
    """If not, each try is a new sample."""
    checks_sums: bool
    entries: dict[str, float]
    """The priority of each problem's first try."""
    adds_working: bool = False
    """Whether a correction does a sum of several operations one at a time, which is how a model can learn to do it."""

    def __call__(self, prompt: Prompt) -> Generator[Start, Response]:
        problem = prompt.problem
        kind, answer = read_gold(problem.answer, problem.question) if problem.answer else ("", "")
        checks = self.checks_sums and kind == "number"
        untried, responses = list[_Fork](), list[Response]()
        start, cost = Start(priority=self.entries[problem.id]), 0.0
        while True:
            responses.append(last := (yield start))
            sums = _sums(last) if checks else []
            false = next((found for found in sums if found.correction), None)
            if false or (checks and last.given and _guesses(last, responses[0], answer)):
                last.score = 0
            if last.right or len(responses) == self.tries:
                return
            for position in _open_positions(last, sums, false):
                alternatives = last.alternatives[position - last.given]
                for token in alternatives.keys() - {last.ids[position]}:
                    heapq.heappush(untried, _Fork(cost + alternatives[token], position, token, len(responses) - 1))
            if false and (corrected := _corrected(last, false, self.adds_working)) != replace(start, priority=0):
                start = replace(corrected, priority=start.priority)  # it finishes the same try, so it waits no longer
                continue
            ids = []
            if self.forks:
                if not untried:
                    return
                fork = heapq.heappop(untried)
                ids, cost = [*responses[fork.parent].ids[: fork.position], fork.token], fork.cost
            start = Start(ids, cost + _COST_OF_A_TRY * len(responses))


def _sums(response: Response) -> list[Sum]:
    """Those in a thought do not count, since a model may try a sum there and take it back."""
    text = response.after_thought.strip()
    start = "".join(response.pieces).rfind(text)
    found = written_sums(text) if start >= 0 else ()
    return [replace(one, start=start + one.start, end=start + one.end, left_end=start + one.left_end) for one in found]


def _tokens(response: Response, found: Sum) -> range:
    """Those that spell the sum's result."""
    ends = list(accumulate(map(len, response.pieces)))
    return range(bisect_right(ends, found.start), bisect_right(ends, found.end - 1) + 1)


def _open_positions(response: Response, sums: list[Sum], false: Sum | None) -> Iterator[int]:
    """Where a fork can help. A sum has only one true result, and all that follows a false one is lost."""
    end = _tokens(response, false).start if false else len(response.ids)
    settled = {position for found in sums for position in _tokens(response, found)}
    generated = range(response.given, min(end, response.given + len(response.alternatives)))
    return (position for position in generated if position not in settled)


def _corrected(response: Response, false: Sum, adds_working: bool) -> Start:
    """The response up to the end of that sum, made true. The next token stays, so that no more digits can follow."""
    text, end = "".join(response.pieces), min(_tokens(response, false).stop + 1, len(response.ids) - 1)
    before = text[: false.left_end] + false.working * adds_working + text[false.left_end : false.start]
    return Start(text=f"{before}{false.correction}{''.join(response.pieces[:end])[false.end :]}")


def _guesses(fork: Response, first: Response, answer: str) -> bool:
    """Whether the model works with sums, and this fork gives the answer as the result of none.

    Without this rule, the search finds the right answer by trying other digits in its place.
    """
    answer, text, sums = answer.replace(",", ""), "".join(fork.pieces), _sums(fork)
    is_understood = re.fullmatch(r"-?\d+(?:\.\d+)?", answer) and fork.after_thought.count("=") == len(sums)
    results = (float(text[found.start : found.end].replace(",", "")) for found in sums)
    return bool(is_understood and _sums(first) and float(answer) not in results)
