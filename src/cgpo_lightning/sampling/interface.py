"""What a sampler is asked, and what it answers."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from cgpo_lightning.errors import require
from cgpo_lightning.models.backbone import NOT_FINITE
from cgpo_lightning.models.tree import Ids

STEPS_PER_STOP_CHECK, STOP_WINDOW = 8, 64
Key = TypeVar("Key")
Finish = Literal["eos", "length", "threshold", "stop"]
Alternatives = dict[int, float]
"""The most probable tokens at a position, each with the log-probability that it gives up against the favourite."""


@dataclass(frozen=True)
class Request:
    prompt_ids: Ids
    max_new_tokens: int
    """At least 1."""
    seed: int
    """With the model and the prompt, this alone decides the result: not the batch, and not the order."""
    begun: int = 0
    """How many of the prompt's last tokens are part of the response, so that a stop string can begin in them."""


Requests = Iterable[tuple[Key, Request] | None]
"""None says that no request is ready now. The sampler asks again later, or ends if it has nothing under way."""


@dataclass(frozen=True, kw_only=True)
class Decoding:
    stop_ids: frozenset[int]
    temperature: float
    """0 is greedy."""
    top_p: float = 1.0
    threshold: float = 0.0
    """Stop at the first token whose confidence is under this, and leave that token out."""
    stops: tuple[str, ...] = ()
    has_stop: Callable[[list[int]], bool] | None = None
    """Whether these last tokens hold one of `stops`. A sampler asks now and then, so it may go on a little."""
    top_tokens: int = 0
    """How many of the most probable tokens to report for the position of the lowest confidence."""
    alternatives: int = 0
    """How many of the most probable tokens to report for every position."""
    confidences: bool = True
    """Whether the caller reads them. If not, a sampler may give 1 for each."""


@dataclass
class Completion:
    ids: list[int]
    confidences: list[float]
    """Each token's probability under the full fp32 softmax at the temperature (at 1 if greedy)."""
    finish: Finish
    top_ids: list[int] = field(default_factory=list)
    top_probabilities: list[float] = field(default_factory=list)
    given: int = 0
    """How many of the first ids were given and not generated, as a fork's candidate is."""
    alternatives: list[Alternatives] = field(default_factory=list)
    """For each generated token, if they were asked for."""


class Sampler(ABC):
    slots: int
    """The most sequences that it decodes at once."""

    @abstractmethod
    def stream(self, requests: Requests[Key], decoding: Decoding) -> Iterator[tuple[Key, Completion]]:
        """Yield each completion when it ends, with its request's key. Requests are read only as there is room."""

    def sample(self, requests: Iterable[Request], decoding: Decoding) -> list[Completion]:
        """The completions in the order of the requests."""
        completions = dict(self.stream(enumerate(requests), decoding))
        return [completions[index] for index in range(len(completions))]


def complete(
    ids: list[int], confidences: list[float], decoding: Decoding, alternatives: Sequence[Alternatives] = ()
) -> Completion:
    """The completion of a sequence whose last drawn token ended it."""
    require(all(map(math.isfinite, confidences)), NOT_FINITE)
    if confidences[-1] < decoding.threshold:
        return Completion(ids[:-1], confidences[:-1], "threshold", alternatives=list(alternatives[:-1]))
    finish: Finish = "eos" if ids[-1] in decoding.stop_ids else "length"
    return Completion(ids, confidences, finish, alternatives=list(alternatives))


def usage_of(completions: Iterable[Completion | None]) -> Counter[str]:
    """The `sequences` and `tokens` that were generated, and how many of those sequences were `cut_off`."""
    made = [completion for completion in completions if completion and len(completion.ids) > completion.given]
    cut_off = sum(completion.finish == "length" for completion in made)
    return Counter(sequences=len(made), tokens=sum(len(c.ids) - c.given for c in made), cut_off=cut_off)
