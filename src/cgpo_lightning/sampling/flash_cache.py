"""Decode attention on CUDA, split along the keys.

Each piece goes to the flash kernel as a sequence of its own, and a row's pieces are merged by their log-sum-exps. So
a few long rows fill the GPU as many short ones do. The kernel needs no block table for this. All
shapes follow from the numbers of rows and pieces, so a step can be captured in a graph.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cgpo_lightning.models.attention import Attention, Layer, torch_flash
from cgpo_lightning.sampling.kv_cache import KVCache, Step

MOST_PIECES = 65_535  # the kernel's grid has room for no more sequences


class FlashCache(KVCache):
    def write(self, module: nn.Module, cells: Tensor, k: Tensor, v: Tensor) -> None:
        if module not in self.stores:
            self.stores[module] = tuple(self._zeros(x, self.page_size, *x.shape[1:]) for x in (k, v))
        _store(self.stores[module], cells, k, v)

    def attention(self, step: Step) -> Attention:
        last, spans, modules = step.positions[step.rows] - step.starts, {}, list[Any](self.stores)
        for window in {module.cgpo_window for module in modules}:
            first = (last + 1 - window).clamp(min=0) if window else torch.zeros_like(last)
            used = (last + 1).clamp(max=self.page_size) - first
            # With `seqused_k`, the key offsets only say where each piece starts. An ignored piece reads one key.
            offsets = F.pad(step.pages * self.page_size + first * (used > 0), (0, 1), value=self.pages * self.page_size)
            spans[window] = offsets.int(), used.clamp(min=1).int(), used <= 0
        return _PieceAttention(step.cells, step.rows, spans, self.page_size)


@dataclass
class _PieceAttention:
    """It finds a layer's store as `cgpo_store` on the layer's module, so that all layers share one compiled block."""

    cells: Tensor
    rows: Tensor
    spans: dict[int, tuple[Tensor, Tensor, Tensor]]
    page_size: int

    def __call__(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        stores: Any = layer.module.cgpo_store
        _store(stores, self.cells, k, v)
        rows, offsets, used, ignored = (x.to(k.device) for x in (self.rows, *self.spans[layer.window]))
        heads = k.shape[1]
        group = q.shape[1] // heads
        # Fold grouped query heads into the sequence axis, so that each KV head is read once.
        queries = q.unflatten(1, (heads, group)).transpose(1, 2).index_select(0, rows).flatten(0, 1).contiguous()
        keys, values = (store.flatten(0, 1) for store in stores)

        def attend(queries: Tensor, offsets: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
            if (count := used.shape[0]) > MOST_PIECES:
                half = count // 2
                first = attend(queries[: half * group], offsets[: half + 1], used[:half])
                second = attend(queries[half * group :], offsets[half:], used[half:])
                return torch.cat([first[0], second[0]]), torch.cat([first[1], second[1]], 1)
            query_offsets = torch.arange(0, (count + 1) * group, group, dtype=torch.int32, device=k.device)
            arguments = (queries, keys, values, query_offsets, offsets, group, self.page_size)
            return torch_flash(*arguments, causal=False, scale=layer.scale, seqused_k=used)

        out, totals = attend(queries, offsets, used)
        totals = totals.T.unflatten(0, (-1, group)).masked_fill(ignored[:, None, None], -torch.inf)
        merged = _merge(out.unflatten(0, (-1, group)), totals, rows, q.shape[0])
        return merged.transpose(1, 2).flatten(1, 2)


def _store(stores: tuple[Tensor, ...], cells: Tensor, *new: Tensor) -> None:
    cells, size = cells.to(new[0].device), stores[0].shape[1]
    for store, values in zip(stores, new, strict=True):
        store[cells // size, cells % size] = values


def _merge(out: Tensor, totals: Tensor, rows: Tensor, count: int) -> Tensor:  # (P, G, H, D), (P, G, H) -> (B, G, H, D)
    zeros = totals.new_zeros(count, *totals.shape[1:])
    peak = zeros.scatter_reduce(0, rows[:, None, None].expand_as(totals), totals, "amax", include_self=False)
    weights = (totals - peak[rows]).exp()
    weights = weights / zeros.index_add(0, rows, weights)[rows]
    return totals.new_zeros(count, *out.shape[1:]).index_add_(0, rows, out * weights[..., None])
