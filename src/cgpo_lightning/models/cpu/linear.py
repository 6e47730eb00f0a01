"""fp32 linear layers through oneDNN.

PyTorch gives fp32 products to MKL. On an AMD processor oneDNN is a seventh faster with AVX2, and twice as fast with
AVX-512. bf16 products go to oneDNN in any case.
"""

import platform
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ON_AMD = platform.system() == "Linux" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    plain = torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or not x.numel()
    if _ON_AMD and x.is_cpu and x.dtype == weight.dtype == torch.float32 and not plain:
        product = _Product.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
        return product if bias is None else product + bias
    return F.linear(x, weight, bias)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def use_onednn(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_linear(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:  # type: ignore[override]
        (x, weight), (for_x, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
        return onednn_linear(grad, weight.T) if for_x else None, onednn_linear(grad.T, x.T) if for_weight else None
