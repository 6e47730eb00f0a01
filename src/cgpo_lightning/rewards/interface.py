"""What a reward is given, and what it returns."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import MemberDescriptorType
from typing import Any

from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.cache import digest

Scores = Sequence[float] | None
"""A score for each candidate, higher being better. None drops a fork that the reward cannot score."""


@dataclass(frozen=True, kw_only=True)
class Fork:
    """A response up to its least confident token, and the tokens that could stand there, most probable first."""

    problem: Problem
    prompt_ids: list[int]
    response_ids: list[int]
    candidate_ids: list[int]
    candidate_probabilities: list[float]
    responder: Responder
    temperature: float
    tokens_left: int
    """How many tokens may follow a candidate."""
    seed: int

    @cached_property
    def texts(self) -> list[str]:
        """The response so far with each candidate. A candidate that ends the response adds no text."""
        return [self.responder.continuation_text(self.prompt_ids, [*self.response_ids, i]) for i in self.candidate_ids]


class Reward(ABC):
    uses_policy = False
    """Whether `score` runs the policy. If not, its weights are freed first."""

    @abstractmethod
    def score(self, forks: Sequence[Fork]) -> Sequence[Scores]:
        """Score every candidate of every fork."""

    def check(self, problems: Sequence[Problem]) -> None:  # noqa: B027
        """Refuse what cannot be scored. Called before any weights load."""

    def release(self) -> None:  # noqa: B027
        """Free whatever `score` loaded."""

    def description(self) -> dict[str, Any]:
        """The class and its plain arguments, for loggers and for finding the run to resume."""
        return describe_instance(self)

    def identity(self, cache: Path) -> Any:
        """All that the scores depend on. By default that is the attributes and the code, with the helpers it calls."""
        sources = [_source(kind) for kind in type(self).__mro__ if is_built_in(kind) and kind not in Reward.__mro__]
        if is_built_in(type(self)):
            return type(self).__qualname__, digest(self.attributes()), sources
        return type(self), self.attributes(), sources

    def attributes(self) -> dict[str, Any]:
        """Those of the instance, less what a `cached_property` derived from the others."""
        kinds = type(self).__mro__
        names = {
            *vars(self),
            *(name for kind in kinds for name, v in vars(kind).items() if isinstance(v, MemberDescriptorType)),
        }
        return {
            n: getattr(self, n, None)
            for n in sorted(names)
            if not isinstance(getattr(type(self), n, None), cached_property)
        }


def describe_instance(instance: object) -> dict[str, Any]:
    names = inspect.signature(type(instance)).parameters
    plain = {name: value for name in names if isinstance(value := getattr(instance, name, None), int | float | str)}
    return {"class": type(instance).__name__} | plain


def is_built_in(definition: Any) -> bool:
    return definition.__module__.startswith("cgpo_lightning.")


def _source(kind: type) -> str:
    return digest(Path(inspect.getfile(kind)).read_bytes())
