"""The work of a round in tokens, as a recipe tells it to `cgpo plan`."""

from dataclasses import dataclass
from typing import Self

from cgpo_lightning.rewards.model import ModelReward


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """In tokens, and means unless they are named otherwise."""

    prompt: float
    template: float
    """The start that all prompts share, and that is computed once."""
    response: float
    longest_response: float
    fork: float = 0.5
    """How far into a response it is forked."""
    solved: float = 0.5
    """The share of samples that are right."""
    cut_off: float = 0.0
    with_solution: float = 0.0
    """The share of problems that come with a solution."""

    @classmethod
    def assumed(cls, prompt: float, template: float, limit: int) -> Self:
        """A limit above 4,096 is taken to mean a reasoning model."""
        response = limit / 4 if limit > 4096 else min(0.7 * limit, 200)
        return cls(prompt=prompt, template=template, response=response, longest_response=limit)

    @property
    def own_prompt(self) -> float:
        return self.prompt - self.template

    @property
    def before_fork(self) -> float:
        return self.own_prompt + self.fork * self.response

    @property
    def after_fork(self) -> float:
        return (1 - self.fork) * self.response


@dataclass(frozen=True)
class Decode:
    stage: str
    sequences: float
    length: float
    prefill: float
    """Each sequence's share of the tokens that come before it."""


@dataclass(frozen=True)
class Score:
    """A forward pass of a reward model, or else of the policy."""

    stage: str
    tokens: float
    reward: ModelReward | None = None


@dataclass(frozen=True)
class Train:
    examples: float
    tokens: float


Work = Decode | Score | Train
