"""A block of Llama's design for sampling on a GPU, where rotation and gating are one kernel each.

It calls the block's own linear layers, so it holds no copy of a weight, and serves adapters and quantized layers too.
"""
# mypy: allow-untyped-defs

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cgpo_lightning.models.attention import Attention, Layer
from cgpo_lightning.models.backbone import Backbone
from cgpo_lightning.models.llama import is_llama_block

_GATE_BLOCK = 2048


def lean_blocks(model: Backbone) -> list[tuple[dict[str, Any], str, Callable[..., Tensor]]]:
    """Faster `forward` methods for the blocks that can have one, to be put in place by `filled`."""
    return [(vars(block), "forward", partial(_forward, block)) for block in model.blocks if is_llama_block(block)]


def _forward(
    block: Any, states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], cgpo_attention: Attention, **_: Any
) -> Tensor:  # (1, T, E) -> the same
    own, mlp, x = block.self_attn, block.mlp, states[0]
    with torch.cuda.device_of(x):
        normed = block.input_layernorm(x)
        q, k, v = (linear(normed).view(len(x), -1, own.head_dim) for linear in (own.q_proj, own.k_proj, own.v_proj))
        if hasattr(own, "q_norm"):
            q, k = own.q_norm(q), own.k_norm(k)
        rotate_(q, k, *(angles[0].contiguous() for angles in position_embeddings))
        mixed = cgpo_attention(Layer(own, own.scaling, own.cgpo_window, 0.0), q, k, v)
        x = own.o_proj(mixed.flatten(1)).add_(x)
        normed = block.post_attention_layernorm(x)
        return mlp.down_proj(gate_(mlp.gate_proj(normed), mlp.up_proj(normed))).add_(x)[None]


def rotate_(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:  # (T, H * G, D), (T, H, D), (T, D), (T, D)
    (tokens, heads, size), power = q.shape, triton.next_power_of_2
    _rotate[(tokens,)](q, k, cos, sin, heads, k.shape[1], size // 2, power(heads), power(size // 2))


def gate_(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, written over `gate`."""
    _gate[(triton.cdiv(gate.numel(), _GATE_BLOCK),)](gate, up, gate.numel(), _GATE_BLOCK)
    return gate


@triton.jit
def _rotate(
    q, k, cos, sin, Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr, TALL: tl.constexpr,
    WIDE: tl.constexpr,
):  # fmt: skip
    """A program takes one token. TALL and WIDE are Q_HEADS and HALF, padded to powers of two."""
    token, heads, entries = tl.program_id(0).to(tl.int64), tl.arange(0, TALL)[:, None], tl.arange(0, WIDE)[None, :]
    c = tl.load(cos + token * 2 * HALF + entries, entries < HALF).to(tl.float32)
    s = tl.load(sin + token * 2 * HALF + entries, entries < HALF).to(tl.float32)
    _turn(q + (token * Q_HEADS + heads) * 2 * HALF + entries, (heads < Q_HEADS) & (entries < HALF), c, s, HALF)
    _turn(k + (token * K_HEADS + heads) * 2 * HALF + entries, (heads < K_HEADS) & (entries < HALF), c, s, HALF)


@triton.jit
def _turn(at, real, c, s, HALF: tl.constexpr):
    first, second = tl.load(at, real).to(tl.float32), tl.load(at + HALF, real).to(tl.float32)
    tl.store(at, first * c - second * s, real)
    tl.store(at + HALF, second * c + first * s, real)


@triton.jit
def _gate(gate, up, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(gate + at, at < count).to(tl.float32)
    tl.store(gate + at, x * tl.sigmoid(x) * tl.load(up + at, at < count), at < count)
