"""What a sampler is asked, and what it answers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from cgpo_lightning.errors import require
from cgpo_lightning.models.backbone import NOT_FINITE
from cgpo_lightning.models.tree import Ids

STEPS_PER_STOP_CHECK, STOP_WINDOW = 8, 64
Finish = Literal["eos", "length", "threshold", "stop"]


@dataclass(frozen=True)
class Request:
    prompt_ids: Ids
    max_new_tokens: int
    """At least 1."""
    seed: int
    """With the model and the prompt, this alone decides the result: not the batch, and not the order."""
    begun: int = 0
    """How many of the prompt's last tokens are part of the response, so that a stop string can begin in them."""


@dataclass(frozen=True, kw_only=True)
class Decoding:
    stop_ids: frozenset[int]
    temperature: float
    """0 is greedy."""
    top_p: float = 1.0
    threshold: float = 0.0
    """Stop at the first token whose confidence is under this, and leave that token out."""
    has_stop: Callable[[list[int]], bool] | None = None
    """Whether these last tokens hold a stop string. A sampler asks now and then, so it may go on a little."""
    top_tokens: int = 0
    """How many of the most probable tokens to report for the position of the lowest confidence."""


@dataclass
class Completion:
    ids: list[int]
    confidences: list[float]
    """Each token's probability under the full fp32 softmax at the temperature (at 1 if greedy)."""
    finish: Finish
    top_ids: list[int] = field(default_factory=list)
    top_probabilities: list[float] = field(default_factory=list)


class Sampler(Protocol):
    slots_used: int
    """How many sequences the last call was allowed to decode at once."""

    def sample(
        self, requests: Sequence[Request], decoding: Decoding, advance: Callable[[int], object] = int
    ) -> list[Completion]:
        """Complete each request, in order. `advance` is told how many more have finished."""
        ...


def complete(ids: list[int], confidences: list[float], decoding: Decoding) -> Completion:
    """The completion of a sequence whose last drawn token ended it."""
    require(all(map(math.isfinite, confidences)), NOT_FINITE)
    if confidences[-1] < decoding.threshold:
        return Completion(ids[:-1], confidences[:-1], "threshold")
    return Completion(ids, confidences, "eos" if ids[-1] in decoding.stop_ids else "length")
