"""RMSNorm in few passes over memory. On a CPU, PyTorch's own takes as many operations as transformers' does."""

from typing import Any

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _RMSNorm.apply(x, weight, epsilon) if torch.is_grad_enabled() else _scaled(x, weight, _scale(x, epsilon))


def _scale(x: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return torch.full_like(length, epsilon).addcmul_(length, length, value=1 / x.shape[-1]).rsqrt_()


def _scaled(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return x.to(torch.float32, copy=True).mul_(scale).to(x.dtype).mul_(weight)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight, scale := _scale(x, epsilon))
        return _scaled(x, weight, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        x, weight, scale = ctx.saved_tensors
        unit, upstream = (tensor.to(torch.float32, copy=True) for tensor in (x, grad))
        products, gain = upstream * unit.mul_(scale), weight.float()
        grad_x = upstream.mul_(gain).addcmul_(unit, (products @ gain)[..., None], value=-1 / len(gain)).mul_(scale)
        return grad_x.to(x.dtype), products.sum_to_size(gain.shape).to(weight.dtype), None
