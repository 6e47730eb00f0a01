"""The device's speed, which a plan assumes unless it probes."""

from dataclasses import dataclass
from typing import Self

from cgpo_lightning.models.footprint import Shape, WeightCounts
from cgpo_lightning.planning.cards import Card

MATRIX_SHARE, MEMORY_SHARE = 0.55, 0.7
"""Of a card's peak rates, what a job is assumed to reach."""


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
