"""Part of what compiling does for a block, at no cost in start-up: fewer passes over memory, and fewer tensors kept."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def fuse_norms(model: nn.Module) -> None:
    """transformers writes RMSNorm as eight operations, and its backward pass keeps an fp32 copy of the input."""
    for module in model.modules():
        if hasattr(module, "variance_epsilon") and "forward" not in vars(module) and _is_rms_norm(type(module)):
            module.__class__ = RMSNorm


def _is_rms_norm(kind: Any) -> bool:
    """By what it computes: norms of this name also come with gates, groups, and weights that count from 1."""
    x, weight = torch.linspace(-1, 2, 24).view(3, 8), torch.linspace(1, 2, 8)
    try:
        found = kind.forward(SimpleNamespace(weight=weight, variance_epsilon=0.5), x)
    except (AttributeError, TypeError):
        return False
    expected = F.rms_norm(x, [8], weight, 0.5)
    return len(inspect.signature(kind.forward).parameters) == 2 and torch.allclose(found, expected)


class RMSNorm(nn.Module):
    weight: nn.Parameter
    variance_epsilon: float

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or torch.compiler.is_compiling():  # on a CPU, PyTorch's is no fewer operations
            return F.rms_norm(x, x.shape[-1:], self.weight.to(x.dtype), self.variance_epsilon)
        if torch.is_grad_enabled():
            return _RMSNorm.apply(x, self.weight, self.variance_epsilon)
        return _scaled(x, self.weight, _scale(x, self.variance_epsilon))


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


_RECIPES: dict[str, Callable[[Any], Tensor]] = {
    "_RMSNormBackward": lambda node: _scaled(*node.saved_tensors),
    "SiluBackward0": lambda node: F.silu(node._saved_self),
    "GeluBackward0": lambda node: F.gelu(node._saved_self, approximate=node._saved_approximate),
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
}
"""Cheap operations whose autograd node holds all their inputs, by the node's name."""


def keeping_less(forward: Any, *arguments: Any, **keywords: Any) -> Any:
    """Run `forward`, and leave the results of `_RECIPES` to be computed again by the backward pass."""
    latest: dict[int, Tensor] = {}  # by id, since holding the nodes would make a cycle that is never freed

    def again(node: Any) -> Tensor:
        if id(node) not in latest:
            latest[id(node)] = _RECIPES[node.name()](node)
        if len(latest) > 2:
            del latest[next(iter(latest))]
        return latest[id(node)]

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        node = (tensor if tensor._base is None else tensor._base).grad_fn
        name = node and node.name()
        # A product keeps a factor only for the other's gradient.
        if node and name in _RECIPES and (name != "MulBackward0" or all(source for source, _ in node.next_functions)):
            view = tensor.shape, tensor.stride(), tensor.storage_offset()
            return lambda: again(node).as_strided(*view)
        kept = tensor.detach()
        return lambda: kept

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed()):
        return forward(*arguments, **keywords)
