"""A faster exponential."""

import math

from torch import Tensor


def exp_(x: Tensor) -> Tensor:
    """PyTorch's `exp` goes through MKL, which on AMD processors takes three times as long as this."""
    return x.mul_(1 / math.log(2)).exp2_() if x.is_cpu else x.exp_()
