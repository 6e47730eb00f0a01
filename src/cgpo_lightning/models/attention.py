"""The attention that transformers calls for a packed row, and the kernels behind it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from cgpo_lightning.models.blocked import blocked_attention

IMPLEMENTATION = "cgpo"
FLASH_ATTN, TORCH_FLASH, BLOCKED = "flash-attn", "PyTorch flash", "blocked"


@dataclass
class Layer:
    """What one attention layer asks for. A window counts the query's own token; 0 means no window or soft-cap."""

    module: nn.Module
    scale: float
    window: int
    softcap: float


Attention = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]
"""(T, H * G, D), (T, H, D), (T, H, D) -> (T, H * G, D). Passed to a model's forward as `cgpo_attention`."""


def usable_kernels(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The best first."""
    if device.type != "cuda" or dtype == torch.float32 or torch.cuda.get_device_capability(device) < (8, 0):
        return [BLOCKED]
    try:
        _ = import_module("flash_attn").flash_attn_varlen_func
    except Exception:  # it is missing, or is flash-attn 4, or was built for another torch
        return [TORCH_FLASH, BLOCKED]
    return [FLASH_ATTN, TORCH_FLASH, BLOCKED]


def widened(module: Any, *tensors: Tensor) -> list[Tensor]:
    """For kernels that hold scores in their inputs' dtype. Biased keys, as in Qwen2, make them too large for bf16."""
    return [x.float() if module.cgpo_biased else x for x in tensors]


@dataclass
class BlockedTree:
    plans: dict[int, tuple[Tensor, Tensor]]
    """`plan_blocks` for each window."""

    def __call__(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        table, masks = self.plans[layer.window]
        q, k, v = widened(layer.module, q, k, v)
        return blocked_attention(q, k, v, table, masks.to(k.device), layer.scale, layer.softcap)


@dataclass
class FlashTree:
    """Gathers each segment's path, after which this is variable-length causal attention aligned to the lower right."""

    kernel: str
    key_index: Tensor
    query_offsets: Tensor
    key_offsets: Tensor
    longest: int

    def __call__(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # The device differs only where layers are spread over several.
        index, *bounds = (x.to(k.device) for x in (self.key_index, self.query_offsets, self.key_offsets))
        arguments = (q, k.index_select(0, index), v.index_select(0, index), *bounds, self.longest, self.longest)
        left, right = (layer.window - 1, 0) if layer.window else (-1, -1)
        if self.kernel == FLASH_ATTN:
            return sys.modules["flash_attn"].flash_attn_varlen_func(
                *arguments, softmax_scale=layer.scale, causal=True, window_size=(left, right), softcap=layer.softcap
            )
        windows = {"window_size_left": left, "window_size_right": right}
        return torch_flash(*arguments, causal=True, scale=layer.scale, **windows)[0]


def torch_flash(*arguments: Any, causal: bool, **options: Any) -> tuple[Tensor, Tensor]:
    """The output, and the (heads, queries) log-sum-exps of the scores.

    This is the operator behind `varlen_attn`, which itself may pick cuDNN and so lose grouped heads and windows.
    """
    return torch.ops.aten._flash_attention_forward(*arguments, 0.0, causal, False, **options)[:2]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    cgpo_attention: Attention,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    layer = Layer(module, scaling or query.shape[-1] ** -0.5, module.cgpo_window, softcap or 0.0)
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    out = cgpo_attention(layer, q, k, v).to(q.dtype)
    if attention_mask is not None or any(isinstance(x, Tensor) and x.is_floating_point() for x in others.values()):
        # A mask, a bias or sinks. Failing the probe by value lets sharded ranks finish the pass together.
        out = out * torch.nan
    return out.unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attend)
