"""The rules of the method, as pure functions."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np


def least_confident(confidences: Sequence[float]) -> int:
    """Eq. 4: the fork, the earliest on a tie."""
    return int(np.argmin(confidences))


def best_and_worst(rewards: Sequence[float]) -> tuple[int, int] | None:
    """Candidates come most probable first, so the first on a tie is the more probable. None if all are equal."""
    best, worst = int(np.argmax(rewards)), int(np.argmin(rewards))
    return None if best == worst else (best, worst)


def step_length(confidences: Sequence[float], threshold: float) -> int:
    """Eq. 3: the tokens before the first one under the threshold. The first token is exempt."""
    return next((i for i, value in enumerate(confidences) if i and value < threshold), len(confidences))


def quantile(chunks: Callable[[], Iterable[np.ndarray]], share: float) -> float:
    """The linearly interpolated quantile of non-negative fp32 values, exactly and in flat memory.

    Such floats order as their bits do. One pass over `chunks()` counts the upper 16 bits, and one more the lower 16.
    """
    upper = sum(np.bincount(chunk.view(np.uint32) >> 16, minlength=2**16) for chunk in chunks())
    ends = np.cumsum(upper)
    place = share * (ends[-1] - 1)

    def value_at(rank: int) -> float:
        bucket = int(np.searchsorted(ends, rank, side="right"))
        inside = (bits[bits >> 16 == bucket] for bits in (chunk.view(np.uint32) for chunk in chunks()))
        lower = np.cumsum(sum(np.bincount(bits & 0xFFFF, minlength=2**16) for bits in inside))
        rest = int(np.searchsorted(lower, rank - (ends[bucket] - lower[-1]), side="right"))
        return float(np.uint32(bucket << 16 | rest).view(np.float32))

    below, above = value_at(math.floor(place)), value_at(math.ceil(place))
    return float(below + (above - below) * (place - math.floor(place)))
