"""What a plan rests on: the lengths of the text, and the device's speed. Both are assumed unless it probes."""

from dataclasses import dataclass
from typing import Self

from cgpo_lightning.models.footprint import Shape, WeightCounts
from cgpo_lightning.planning.cards import Card

MATRIX_SHARE, MEMORY_SHARE = 0.55, 0.7
"""Of a card's peak rates, what a job is assumed to reach."""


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

    @property
    def rescued(self) -> float:
        """The share of unsolved problems that forks solve. This rule fits SmolLM2-135M on arithmetic."""
        return 0.55 * self.solved

    @classmethod
    def assumed(cls, prompt: float, template: float, limit: int) -> Self:
        """A limit above 4,096 is taken to mean a reasoning model."""
        response = limit / 4 if limit > 4096 else min(0.7 * limit, 200)
        return cls(prompt=prompt, template=template, response=response, longest_response=limit)

    @property
    def branch(self) -> float:
        return min(55, self.response * (1 - self.fork))


@dataclass(frozen=True, kw_only=True)
class Speed:
    """In seconds, on one device."""

    forward: float
    """For a token of a forward pass."""
    decode_step: float
    """For a decode step, however few its rows."""
    decode_token: float
    """For each row of that step."""
    train: float
    """For a token of a forward and a backward pass."""
    update: float
    """For an optimizer step."""
    load: float
    """To read the weights, or to write them."""

    @classmethod
    def assumed(cls, card: Card, shape: Shape, counts: WeightCounts, itemsize: int, context: float) -> Self:
        flops = card.tflops * 1e12 * MATRIX_SHARE * (1 if itemsize == 2 else 0.5 if card.is_cpu else 0.1)
        bandwidth, size = card.gb_per_second * 1e9 * MEMORY_SHARE, counts.bytes(itemsize, None)
        products = 2 * (counts.in_blocks + shape.vocabulary * shape.width) / flops
        forward = products + 2 * shape.layers * shape.query_width * context / flops
        return cls(
            forward=forward,
            decode_step=size / bandwidth + shape.layers * (4e-4 if card.is_cpu else 6e-5),
            decode_token=products + context * shape.cache_bytes(itemsize) / bandwidth,
            train=3 * forward,
            update=40 * counts.total / bandwidth,
            load=2 + size / 2e9,
        )
