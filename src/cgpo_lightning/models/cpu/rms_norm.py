"""RMSNorm in few passes over memory. On a CPU, PyTorch's own takes as many operations as transformers' does."""

from typing import Any

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _RMSNorm.apply(x, weight, epsilon) if torch.is_grad_enabled() else _normalized(x, weight, epsilon)[0]


def _normalized(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result, and each row's scale."""
    wide = x.to(torch.float32, copy=True)
    length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
    scale = torch.full_like(length, epsilon).addcmul_(length, length, value=1 / x.shape[-1]).rsqrt_()
    return wide.mul_(scale).to(x.dtype).mul_(weight), scale


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        result, scale = _normalized(x, weight, epsilon)
        ctx.save_for_backward(x, weight, scale)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        x, weight, scale = ctx.saved_tensors
        unit, upstream = (tensor.to(torch.float32, copy=True) for tensor in (x, grad))
        products, gain = upstream * unit.mul_(scale), weight.float()
        grad_x = upstream.mul_(gain).addcmul_(unit, (products @ gain)[..., None], value=-1 / len(gain)).mul_(scale)
        return grad_x.to(x.dtype), products.sum_to_size(gain.shape).to(weight.dtype), None
