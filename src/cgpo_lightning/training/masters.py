"""fp32 master weights that take 2 bytes each, since the bf16 weight that computes is their upper half."""

from collections.abc import Iterable
from itertools import accumulate, groupby

import torch
from torch import Tensor, nn

_PIECE = 2**22  # about this many weights are in fp32 at once during an update


class Master:
    """Takes over `weight`, whose value as stored is `precise`, and sums its gradients in fp32."""

    def __init__(self, weight: nn.Parameter, precise: Tensor) -> None:
        self.weight = weight
        self.remainder = torch.empty_like(weight, dtype=torch.int16)
        """The master's bits less the weight's."""
        self.gradient: Tensor | None = None
        self._buffer = torch.empty_like(weight, dtype=torch.float32)  # made once, so that it cannot fragment the heap
        self._no_value = torch.full((), torch.nan, device=weight.device).expand(weight.shape)
        self.stand_in = nn.Parameter(self._no_value)
        """What the optimizer is given. It has a value and a gradient only while it is being updated."""
        self.assign(precise)
        weight.register_post_accumulate_grad_hook(self._take_gradient)
        weight.gradient_total = self.total  # type: ignore[attr-defined]

    def value(self) -> Tensor:
        """Between steps this lies in the gradient's memory, so it holds only until the next backward pass."""
        value = self._buffer if self.gradient is None else torch.empty_like(self._buffer)
        for exact, rounded, remainder in _slices(value, self.weight.detach(), self.remainder):
            exact.copy_(rounded).view(torch.int32).add_(remainder)
        return value

    def assign(self, value: Tensor) -> None:
        for exact, rounded, remainder in _slices(value.detach(), self.weight.detach(), self.remainder):
            exact = exact.to(rounded.device, torch.float32)
            difference = exact.view(torch.int32) - rounded.copy_(exact).float().view(torch.int32)
            remainder.copy_(difference.clamp_(max=2**15 - 1))  # a tie that rounds down loses fp32's last bit

    def total(self) -> Tensor:
        """This step's gradient so far, to add to."""
        if self.gradient is None:
            self.gradient = self._buffer.zero_()
        return self.gradient

    def _take_gradient(self, weight: Tensor) -> None:
        gradient, weight.grad = weight.grad, None
        if gradient is not None and gradient.is_sparse:
            self.total().add_(gradient.float())
        elif gradient is not None:
            for total, part in _slices(self.total(), gradient):
                total.add_(part)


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
            master.gradient, master.stand_in.grad, master.stand_in.data = None, None, master._no_value


def _slices(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """A CPU mixes dtypes through a temporary copy, which should stay in its caches."""
    count = 1 + tensors[-1].numel() // 2**20 if tensors[-1].is_cpu else 1
    return zip(*(tensor.chunk(count) for tensor in tensors), strict=True) if count > 1 else [tensors]
