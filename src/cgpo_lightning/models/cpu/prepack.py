"""Linear weights in oneDNN's layout, for decoding."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from cgpo_lightning.models.cpu.linear import onednn_linear


@contextmanager
def prepacked(model: nn.Module) -> Iterator[None]:
    """Reorder bf16 weights once. oneDNN would do it at each call, which takes longer than multiplying a few rows."""
    linears = [
        module
        for module in model.modules()
        if type(module) is nn.Linear
        and type(module.weight) is nn.Parameter
        and module.weight.is_cpu
        and module.weight.dtype == torch.bfloat16
        and "forward" not in vars(module)
        and torch.cpu.get_capabilities().get("avx512_bf16")
    ]
    try:
        for linear in linears:
            weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 64)
            linear.forward = partial(onednn_linear, weight=weight, bias=linear.bias)  # type: ignore[method-assign]
        yield
    finally:
        for linear in linears:
            vars(linear).pop("forward", None)
