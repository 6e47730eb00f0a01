"""Tree attention from matrix products, a block of the row at a time.

This is the kernel for CPUs, where it beats SDPA's in bf16, and for fp32 on any device. The row is in depth-first
order, so a block's tokens see only each other and the ancestors of its first token, however many branches it holds.
Scores exist for one block only, and the backward pass computes them again. The kernel is a custom operator so that
`torch.compile` does not look inside.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 128


def plan_blocks(ends: np.ndarray, depths: np.ndarray, window: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A table of each block's runs of keys, and their additive masks, both flat. All layers of one window share them.

    Token j is an ancestor of token i if j <= i < ends[j]. Leading keys that the whole block sees need no mask.
    """
    size = len(ends)
    ends, depths = np.r_[ends, np.arange(size, size + _BLOCK) + 1], np.pad(depths, (0, _BLOCK))
    table, masks = [], []
    # oneDNN builds a kernel for each new shape. So the short block is the first, and the keys are rounded up.
    for start, stop in pairwise([0, *range(size % _BLOCK or _BLOCK, size + 1, _BLOCK)]):
        queries, ancestors = np.arange(start, stop), np.flatnonzero(ends[:start] > start)
        if window:
            ancestors = ancestors[depths[ancestors] > depths[queries].min() - window]
        width = len(ancestors) + len(queries)
        keys = np.r_[ancestors, start : stop + -width % (32 if width <= 512 else _BLOCK)]
        seen_by_all = ends[ancestors] > queries[-1]
        if window:
            seen_by_all &= depths[ancestors] > depths[queries].max() - window
        masked = keys[np.argmin(np.r_[seen_by_all, False]) :]
        visible = (masked <= queries[:, None]) & (queries[:, None] < ends[masked])
        if window:
            visible &= depths[masked] > depths[queries, None] - window
        masks.append(torch.from_numpy(visible).flatten())
        runs = np.split(keys, np.flatnonzero(np.diff(keys) > 1) + 1)
        table += [len(queries), len(masked), len(runs), *(int(x) for run in runs for x in (run[0], run[-1] + 1))]
    return torch.tensor(table), torch.cat(masks).to(dtype).log()


@dataclass
class _Block:
    rows: slice
    runs: list[slice]
    mask: Tensor  # (rows, 1, last columns)

    def queries(self, x: Tensor) -> Tensor:  # (H, T, G, D) -> (H, rows * G, D)
        return x[:, self.rows].contiguous().flatten(1, 2)

    def put(self, total: Tensor, part: Tensor) -> None:
        """The inverse of `queries`."""
        total[:, self.rows] = part.unflatten(1, (len(self.mask), -1))

    def keys(self, x: Tensor) -> Tensor:  # (H, T, D) -> (H, keys, D)
        return torch.cat([x[:, run] for run in self.runs], 1)

    def add_to(self, total: Tensor, part: Tensor) -> None:
        for run, piece in zip(self.runs, part.split([run.stop - run.start for run in self.runs], 1), strict=True):
            total[:, run].add_(piece)

    def weights(self, q: Tensor, k: Tensor, softcap: float) -> tuple[Tensor, Tensor | None]:
        """(H, rows * G, D), (H, keys, D) -> attention weights (H, rows * G, keys), and the soft-cap's slope."""
        scores, slope = torch.bmm(q, k.mT), None
        if softcap:
            squashed = (scores / softcap).tanh()
            scores, slope = squashed * softcap, 1 - squashed.square()
        scores.unflatten(1, (len(self.mask), -1))[..., -self.mask.shape[2] :].add_(self.mask)
        return scores.softmax(-1), slope


def _blocks(table: Tensor, masks: Tensor) -> list[_Block]:
    """Last to first: scores then shrink from block to block, and each fits into what the one before freed."""
    numbers, start, used, blocks = iter(table.tolist()), 0, 0, []
    for rows in numbers:
        columns, runs = next(numbers), [slice(next(numbers), next(numbers)) for _ in range(next(numbers))]
        mask = masks[used : used + rows * columns].view(rows, 1, columns)
        blocks.append(_Block(slice(start, start + rows), runs, mask))
        start, used = start + rows, used + rows * columns
    return blocks[::-1]


def _grouped(x: Tensor, heads: int) -> Tensor:  # (T, H * G, D) -> a view (H, T, G, D)
    return x.unflatten(1, (heads, -1)).transpose(0, 1)


def _by_head(x: Tensor) -> Tensor:  # (T, H, D) -> (H, T + a block of zeros, D)
    return F.pad(x.transpose(0, 1), (0, 0, 0, _BLOCK)).contiguous()


def _by_token(x: Tensor, like: Tensor) -> Tensor:
    return like.new_empty(like.shape).copy_(x[:, : len(like)].transpose(0, 1))


@torch.library.custom_op("cgpo::blocked_attention", mutates_args=())
def blocked_attention(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, masks: Tensor, scale: float, softcap: float
) -> Tensor:
    """(T, H * G, D), (T, H, D), (T, H, D) -> (T, H * G, D). A soft-cap of 0 is off."""
    out, keys, values = q.new_empty(*q.shape[:2], v.shape[2]), _by_head(k).mul_(scale), _by_head(v)
    queries, mixed = _grouped(q, len(keys)), _grouped(out, len(keys))
    for block in _blocks(table, masks):
        weights, _ = block.weights(block.queries(queries), block.keys(keys), softcap)
        block.put(mixed, torch.bmm(weights, block.keys(values)))
    return out


@torch.library.custom_op("cgpo::blocked_attention_backward", mutates_args=())
def _gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, table: Tensor, masks: Tensor, scale: float, softcap: float
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q, keys, values = q.new_empty(q.shape), _by_head(k).mul_(scale), _by_head(v)
    queries, grad, grad_queries = (_grouped(x, len(keys)) for x in (q, grad, grad_q))
    grad_k, grad_v = torch.zeros_like(keys, dtype=torch.float32), torch.zeros_like(values, dtype=torch.float32)
    for block in _blocks(table, masks):
        own, upstream, seen = block.queries(queries), block.queries(grad), block.keys(keys)
        weights, slope = block.weights(own, seen, softcap)
        grad_scores = torch._softmax_backward_data(torch.bmm(upstream, block.keys(values).mT), weights, -1, q.dtype)
        if slope is not None:
            grad_scores *= slope
        block.add_to(grad_v, torch.bmm(weights.mT, upstream))
        block.add_to(grad_k, torch.bmm(grad_scores.mT, own))
        block.put(grad_queries, torch.bmm(grad_scores, seen))
    return grad_q, _by_token(grad_k.mul_(scale), k), _by_token(grad_v, v)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


blocked_attention.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[2]))
_gradients.register_fake(lambda grad, q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v)))
blocked_attention.register_autograd(
    lambda ctx, grad: (*_gradients(grad, *ctx.saved_tensors, *ctx.options), *[None] * 4), setup_context=_remember
)
