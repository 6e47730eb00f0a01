"""τ, the confidence under which a new step begins: a quantile over every sampled token of the data set."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from cgpo_lightning.storage.shards import Stage


def stage_threshold(stage: Stage, share: float) -> float:
    return quantile(lambda: (t[0].combine_chunks().flatten().to_numpy() for t in stage.tables(["confidences"])), share)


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
