"""Replacing a model's RMSNorm layers with a fused one."""

import inspect
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cgpo_lightning.models.cpu.rms_norm import rms_norm


def fuse_norms(model: nn.Module) -> None:
    """transformers writes RMSNorm as eight operations, and its backward pass keeps an fp32 copy of the input."""
    for module in model.modules():
        if hasattr(module, "variance_epsilon") and "forward" not in vars(module) and _is_rms_norm(type(module)):
            module.__class__ = RMSNorm


def _is_rms_norm(kind: Any) -> bool:
    """Test what the class computes, since some norms of this name have gates, groups, or weights offset by 1."""
    x, weight = torch.linspace(-1, 2, 24).view(3, 8), torch.linspace(1, 2, 8)
    try:
        found = kind.forward(SimpleNamespace(weight=weight, variance_epsilon=0.5), x)
    except AttributeError, TypeError:
        return False
    expected = F.rms_norm(x, [8], weight, 0.5)
    return len(inspect.signature(kind.forward).parameters) == 2 and torch.allclose(found, expected)


class RMSNorm(nn.Module):
    weight: nn.Parameter
    variance_epsilon: float

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and not torch.compiler.is_compiling():
            return rms_norm(x, self.weight, self.variance_epsilon)
        return F.rms_norm(x, x.shape[-1:], self.weight.to(x.dtype), self.variance_epsilon)
