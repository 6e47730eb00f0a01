"""Continuing forks from their candidates, and grading the results while later forks are still being decoded."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from cgpo_lightning.grading import Grader, Verdicts
from cgpo_lightning.rewards.interface import Fork
from cgpo_lightning.sampling.interface import Completion, Decoding, Key, Request
from cgpo_lightning.sampling.responder import Responder

Trial = tuple[int, int]
"""A candidate's place among its fork's candidates, and the seed to continue it with."""
_MOST_FORKS_IN_GRADING = 256


def continue_forks(
    responder: Responder, forks: Iterable[tuple[Key, Fork, Sequence[Trial]]], decoding: Decoding
) -> Iterator[tuple[Key, Fork, list[Completion]]]:
    """Each trial's completion begins with its candidate. Forks come back in the order in which they finish."""
    groups = (((key, fork, trials), _requests(fork, trials)) for key, fork, trials in forks)
    for (key, fork, trials), completions in responder.stream(groups, decoding):
        yield key, fork, [_after(fork, place, rest) for (place, _), rest in zip(trials, completions, strict=True)]


def scored(
    played: Iterable[tuple[Key, Fork, list[Completion]]], grader: Grader, text: Callable[[Fork, Completion], str]
) -> Iterator[tuple[Key, Fork, list[Completion], list[float | None]]]:
    """Add the score of each completion's `text`. Programs, algebra and judges run in the background meanwhile."""
    pending = deque[tuple[Key, Fork, list[Completion], Verdicts]]()

    def collect() -> tuple[Key, Fork, list[Completion], list[float | None]]:
        key, fork, completions, verdicts = pending.popleft()
        return key, fork, completions, verdicts.scores()

    for key, fork, completions in played:
        texts = [text(fork, completion) for completion in completions]
        pending.append((key, fork, completions, grader.submit(texts, [fork.problem.gold] * len(texts))))
        while pending and (pending[0][-1].done() or len(pending) > _MOST_FORKS_IN_GRADING):
            yield collect()
    while pending:
        yield collect()


def _requests(fork: Fork, trials: Sequence[Trial]) -> Iterator[Request | None]:
    """They are made as the sampler takes them, so a waiting trial holds no copy of its prefix."""
    prefix = np.array(fork.prompt_ids + fork.response_ids, dtype=np.int32)
    for place, seed in trials:
        token = fork.candidate_ids[place]
        goes_on = fork.tokens_left > 0 and token not in fork.responder.stop_ids
        yield Request(np.r_[prefix, token], fork.tokens_left, seed, len(fork.response_ids) + 1) if goes_on else None


def _after(fork: Fork, place: int, rest: Completion | None) -> Completion:
    token, confidence = fork.candidate_ids[place], fork.candidate_probabilities[place : place + 1]
    if rest is None:
        return Completion([token], confidence, "eos" if token in fork.responder.stop_ids else "length", given=1)
    return replace(rest, ids=[token, *rest.ids], confidences=confidence + rest.confidences, given=1)
