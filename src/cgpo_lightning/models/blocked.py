"""Variable-length causal attention from matrix products, a block of queries at a time.

This is the kernel for CPUs, where it beats SDPA's in bf16, and for fp32 on any device. Scores exist for one block
only, and the backward pass computes them again. It is a custom operator so that `torch.compile` does not look inside.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

_BLOCK = 128


@dataclass
class _Block:
    """Sizes are rounded up, since oneDNN builds a kernel for each new shape. What lies past the end is masked."""

    start: int
    count: int
    rows: slice
    keys: slice
    diagonal: int
    """The column of the first query's own key."""


def _blocks(query_offsets: Tensor, key_offsets: Tensor, window: int) -> Iterator[_Block]:
    segments = zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True)
    for (first_query, query_end), (first_key, key_end) in segments:
        for start in range(first_query, query_end, _BLOCK):
            count, own = min(_BLOCK, query_end - start), key_end - (query_end - start)
            left = max(first_key, own - window + 1) if window else first_key
            width = own + count - left
            rows, columns = count + -count % 32, width + -width % (32 if width <= 512 else _BLOCK)
            yield _Block(start, count, slice(start, start + rows), slice(left, left + columns), own - left)


@cache
def _future(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((_BLOCK, 2 * _BLOCK), -torch.inf, dtype=dtype, device=device).triu(1)[:, None]


def _by_head(x: Tensor, heads: int) -> Tensor:  # (T, H * G, D) -> (H, T + block, G, D)
    padded = x.new_empty(heads, len(x) + _BLOCK, x.shape[1] // heads, x.shape[2])
    padded[:, : len(x)] = x.unflatten(1, (heads, -1)).transpose(0, 1)
    padded[:, len(x) :] = 0
    return padded


def _probabilities(q: Tensor, k: Tensor, block: _Block, window: int, softcap: float) -> tuple[Tensor, Tensor | None]:
    """(H, rows * G, D), (H, keys, D) -> attention weights (H, rows * G, keys), and the soft-cap's slope."""
    scores, slope = q @ k.mT, None
    if softcap:
        squashed = (scores / softcap).tanh()
        scores, slope = squashed * softcap, 1 - squashed.square()
    rows = block.rows.stop - block.start
    grid = scores.unflatten(1, (rows, -1))
    grid[..., block.diagonal :].add_(_future(q.dtype, q.device)[:rows, :, : k.shape[1] - block.diagonal])
    if window and block.diagonal + block.count > window:
        past = torch.ones(block.count, k.shape[1], dtype=torch.bool, device=q.device).tril(block.diagonal - window)
        grid[:, : block.count].masked_fill_(past[:, None], -torch.inf)
    return scores.softmax(-1), slope


@torch.library.custom_op("cgpo::blocked_attention", mutates_args=())
def blocked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    """(T, H * G, D), (K, H, D), (K, H, D) -> (T, H * G, D). A window or soft-cap of 0 is off."""
    heads = k.shape[1]
    out = q.new_empty(*q.shape[:2], v.shape[2])
    out_by_head = out.unflatten(1, (heads, -1)).transpose(0, 1)
    q, k, v = _by_head(q, heads).mul_(scale), _by_head(k, heads)[:, :, 0], _by_head(v, heads)[:, :, 0]
    for block in _blocks(query_offsets, key_offsets, window):
        weights, _ = _probabilities(q[:, block.rows].flatten(1, 2), k[:, block.keys], block, window, softcap)
        mixed = (weights @ v[:, block.keys]).unflatten(1, (-1, q.shape[2]))
        out_by_head[:, block.start : block.start + block.count] = mixed[:, : block.count]
    return out


@torch.library.custom_op("cgpo::blocked_attention_backward", mutates_args=())
def _gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    scale: float,
    window: int,
    softcap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    keys, heads = k.shape[:2]
    grad_q = q.new_empty(q.shape)
    grad_q_by_head = grad_q.unflatten(1, (heads, -1)).transpose(0, 1)
    q, k, v = _by_head(q, heads).mul_(scale), _by_head(k, heads)[:, :, 0], _by_head(v, heads)[:, :, 0]
    grad, group = _by_head(grad, heads), q.shape[2]
    grad_k, grad_v = torch.zeros_like(k, dtype=torch.float32), torch.zeros_like(v, dtype=torch.float32)
    for block in _blocks(query_offsets, key_offsets, window):
        queries, upstream = q[:, block.rows].flatten(1, 2).contiguous(), grad[:, block.rows].flatten(1, 2).contiguous()
        block_keys = k[:, block.keys].contiguous()
        weights, slope = _probabilities(queries, block_keys, block, window, softcap)
        weights[:, block.count * group :] = 0
        grad_scores = torch._softmax_backward_data(upstream @ v[:, block.keys].mT, weights, -1, weights.dtype)
        if slope is not None:
            grad_scores *= slope
        grad_v[:, block.keys].add_(weights.mT @ upstream)
        grad_k[:, block.keys].add_(grad_scores.mT @ queries)
        mixed = (grad_scores @ block_keys).unflatten(1, (-1, group))
        grad_q_by_head[:, block.start : block.start + block.count] = mixed[:, : block.count]
    grad_k, grad_v = (x[:, :keys].transpose(0, 1).to(k.dtype).contiguous() for x in (grad_k, grad_v))
    return grad_q.mul_(scale), grad_k, grad_v


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


blocked_attention.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[2]))
_gradients.register_fake(lambda grad, q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v)))
blocked_attention.register_autograd(
    lambda ctx, grad: (*_gradients(grad, *ctx.saved_tensors, *ctx.options), *[None] * 5), setup_context=_remember
)
