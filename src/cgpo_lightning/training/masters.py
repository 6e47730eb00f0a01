"""fp32 master weights that take 2 bytes each, since the bf16 weight that computes is their upper half."""

from collections.abc import Iterable
from itertools import accumulate, groupby

import torch
from torch import Tensor, nn

_PIECE = 2**22  # about this many weights are in fp32 at once during an update


class GradientSum:
    """A weight's gradient over a step, in fp32. It holds no weight: a cycle through a hook is never freed."""

    def __init__(self, weight: Tensor) -> None:
        self.buffer = torch.empty_like(weight, dtype=torch.float32)  # made once, so that it cannot fragment the heap
        self.begun = False

    def total(self) -> Tensor:
        """The sum so far, to add to."""
        if not self.begun:
            self.buffer.zero_()
            self.begun = True
        return self.buffer

    def take(self, weight: Tensor) -> None:
        gradient, weight.grad = weight.grad, None
        if gradient is not None and gradient.is_sparse:
            self.total().add_(gradient.float())
        elif gradient is not None:
            for total, part in _slices(self.total(), gradient):
                total.add_(part)


class Master:
    def __init__(self, weight: nn.Parameter, precise: Tensor) -> None:
        """Completes the bf16 `weight`, whose value as stored is `precise`, and takes over its gradients."""
        self.weight, self.sum = weight, GradientSum(weight)
        self.remainder = torch.empty_like(weight, dtype=torch.int16)
        """The master's bits less the weight's."""
        self._no_value = torch.full((), torch.nan, device=weight.device).expand(weight.shape)
        self.stand_in = nn.Parameter(self._no_value)
        """What the optimizer is given. It has a value and a gradient only while it is being updated."""
        self.assign(precise)
        weight.register_post_accumulate_grad_hook(self.sum.take)
        weight.gradient_total = self.sum.total  # type: ignore[attr-defined]  # for the head

    @property
    def gradient(self) -> Tensor | None:
        return self.sum.buffer if self.sum.begun else None

    def drop_gradient(self) -> None:
        self.sum.begun, self.stand_in.grad, self.stand_in.data = False, None, self._no_value

    def value(self) -> Tensor:
        """Between steps this lies in the gradient's memory, so it holds only until the next backward pass."""
        value = torch.empty_like(self.sum.buffer) if self.sum.begun else self.sum.buffer
        for exact, rounded, remainder in _slices(value, self.weight.detach(), self.remainder):
            exact.copy_(rounded).view(torch.int32).add_(remainder)
        return value

    def assign(self, value: Tensor) -> None:
        for exact, rounded, remainder in _slices(value.detach(), self.weight.detach(), self.remainder):
            exact = exact.to(rounded.device, torch.float32)
            difference = exact.view(torch.int32) - rounded.copy_(exact).float().view(torch.int32)
            remainder.copy_(difference.clamp_(max=2**15 - 1))  # a tie that rounds down loses fp32's last bit


def update(masters: Iterable[Master], optimizer: torch.optim.Optimizer) -> None:
    """One optimizer step, taken a few weights at a time."""
    due = [master for master in masters if master.gradient is not None]
    ends = accumulate(master.weight.numel() for master in due)
    for _, group in groupby(due, key=lambda _: next(ends) // _PIECE):
        piece = list(group)
        for master in piece:
            master.stand_in.data, master.stand_in.grad = master.value(), master.gradient
        optimizer.step()
        for master in piece:
            master.assign(master.stand_in)
            master.drop_gradient()


def _slices(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """A CPU mixes dtypes through a temporary copy, which should stay in its caches."""
    count = 1 + tensors[-1].numel() // 2**20 if tensors[-1].is_cpu else 1
    return zip(*(tensor.chunk(count) for tensor in tensors), strict=True) if count > 1 else [tensors]
