"""From hidden states to fp32 log-probabilities, without ever holding tokens × vocabulary."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cgpo_lightning.models.cpu.exp import exp_
from cgpo_lightning.models.cpu.linear import linear

_CHUNK_ELEMENTS = {"cpu": 2**20, "cuda": 2**27}  # a CPU's chunk should stay in its caches


def _capped(logits: Tensor, softcap: float) -> Tensor:
    return (logits / softcap).tanh() * softcap if softcap else logits


@dataclass
class Head:
    linear: nn.Linear | None
    """None where the states are already the model's own logits."""
    softcap: float = 0.0

    def logits(self, states: Tensor) -> Tensor:  # (N, E) -> (N, V) fp32
        return _capped((self.linear(states) if self.linear else states).float(), self.softcap)

    def logits_of(self, states: Tensor, ids: list[int]) -> Tensor:  # (N, E) -> (N, len(ids))
        """A few logits, multiplied in fp32: bf16 ones are too coarse to rank by."""
        if self.linear is None:
            return states[:, ids].float()
        weight, bias = self.linear.weight[ids].float(), self.linear.bias
        logits = F.linear(states.to(weight), weight, None if bias is None else bias[ids].float())
        return _capped(logits, self.softcap)

    def logprobs(self, states: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:  # (N, E), (N,) -> (N,)
        if self.linear is None:
            return -F.cross_entropy(states.float() / temperature, targets.to(states.device), reduction="none")
        weight, count = self.linear.weight, len(states)
        extra = -count % 16  # pad to a multiple of 16, so that kernels are reused
        states, targets = F.pad(states.to(weight), (0, 0, 0, extra)), F.pad(targets.to(weight.device), (0, extra))
        return _ChunkedLogprobs.apply(states, weight, self.linear.bias, targets, self.softcap, temperature)[:count]


def _chunks(
    states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, softcap: float, temperature: float
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Slices of the vocabulary, each with its logits, each target's column, and whether the target is in it.

    Cutting the vocabulary, and not the tokens, writes each part of the weight's gradient once.
    """
    width = max(512, _CHUNK_ELEMENTS[states.device.type] >> (len(states) - 1).bit_length())
    for start in range(0, len(weight), width):
        part = slice(start, start + width)
        logits = _capped(linear(states, weight[part], None if bias is None else bias[part]).float(), softcap)
        column = (targets - start).clamp(0, logits.shape[1] - 1)
        yield part, logits if temperature == 1 else logits.div_(temperature), column[:, None], column + start == targets


class _ChunkedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *options: float
    ) -> Tensor:
        picked = states.new_zeros(len(states), dtype=torch.float32)
        totals = []
        for _, logits, column, inside in _chunks(states, weight, bias, targets, *options):
            picked = torch.where(inside, logits.gather(1, column)[:, 0], picked)
            peak = logits.amax(1, keepdim=True)
            totals.append(exp_(logits.sub_(peak)).sum(1).log_() + peak[:, 0])
        total = torch.stack(totals).logsumexp(0)
        ctx.save_for_backward(states, weight, bias, targets, total)
        ctx.options = options
        return picked - total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        states, weight, bias, targets, total = ctx.saved_tensors
        softcap, temperature = ctx.options
        grad_states = torch.zeros_like(states, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for part, logits, column, inside in _chunks(states, weight, bias, targets, softcap, temperature):
            factor = -grad[:, None] / temperature
            if softcap:
                factor = factor * (1 - (logits * (temperature / softcap)).square())
            error = exp_(logits.sub_(total[:, None])).scatter_add_(1, column, -inside[:, None].float())
            grad_logits = error.mul_(factor).to(states.dtype)
            grad_states += linear(grad_logits, weight[part].T)
            if grad_weight is not None:
                torch.mm(grad_logits.T, states, out=grad_weight[part])
            if grad_bias is not None:
                grad_bias[part] = error.sum(0)
        return grad_states.to(states.dtype), grad_weight, grad_bias, None, None, None
