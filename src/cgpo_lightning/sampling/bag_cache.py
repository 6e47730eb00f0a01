"""Decode attention on a CPU, and in fp32 anywhere.

Both halves of attention are weighted sums of a ragged set of rows, which is what `embedding_bag` does at memory
speed. Keys are stored in transposed pages, so that a query's entries weight a page's D rows into its scores. Values
are stored plainly, and weighted by the softmax.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cgpo_lightning.models.attention import Attention, Layer, widened
from cgpo_lightning.sampling.kv_cache import KVCache, Step
from cgpo_lightning.sampling.shared_pages import SharedPages, find_shared_pages


@dataclass
class _Bags:
    """One step's indices, shared by all layers of one shape. A "line" is one query head of one row."""

    pages: Tensor  # where the live pages lie in the flattened (lines, width / page size)
    page_lines: Tensor
    mask: Tensor  # (B, 1, width), additive
    key_rows: Tensor
    key_offsets: Tensor
    value_rows: Tensor
    value_offsets: Tensor
    shared: list[SharedPages]
    """These pages are in no bag."""


class BagCache(KVCache):
    def write(self, module: nn.Module, cells: Tensor, k: Tensor, v: Tensor) -> None:
        k, v = widened(module, k, v)
        if module not in self.stores:
            heads, size = k.shape[1], self.page_size
            self.stores[module] = self._zeros(k, heads, k.shape[2], size), self._zeros(v, heads, size, v.shape[2])
        (keys, values), cells = self.stores[module], cells.to(k.device)
        pages, places = cells // self.page_size, cells % self.page_size
        keys[pages, :, :, places], values[pages, :, places] = k, v

    def attention(self, step: Step) -> Attention:
        plans: dict[object, _Bags] = {}

        def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.write(layer.module, step.cells, k, v)
            keys, values = self.stores[layer.module]
            q = q.to(keys.dtype) * layer.scale
            if (kind := (layer.window, q.shape, q.dtype, k.shape, k.device)) not in plans:
                plans[kind] = self._plan(step, layer.window, q, k.shape[1])
            bags = plans[kind]
            entries = q.flatten(0, 1).index_select(0, bags.page_lines).flatten()
            scores = _bag(keys, bags.key_rows, bags.key_offsets, entries).view(*q.shape[:2], -1)
            for shared in bags.shared:
                shared.score(scores, q, keys)
            if layer.softcap:
                scores = (scores / layer.softcap).tanh() * layer.softcap
            weights = scores.add_(bags.mask).softmax(-1)
            own = weights.view(-1, self.page_size).index_select(0, bags.pages).flatten()
            out = _bag(values, bags.value_rows, bags.value_offsets, own).unflatten(0, q.shape[:2])
            for shared in bags.shared:
                shared.add_values(out, weights, values)
            return out

        return attend

    def _plan(self, step: Step, window: int, q: Tensor, heads: int) -> _Bags:
        (_, query_heads, size), page, device = q.shape, self.page_size, q.device
        dtype = torch.int32 if self.capacity * heads * max(size, page) < 2**31 else torch.int64
        width = step.table.shape[1] * page
        age = step.positions.to(device)[:, None] - torch.arange(width, device=device)
        alive = (age >= 0) & (age < (window or width))
        table, live = step.table.to(device), alive.unflatten(1, (-1, page)).any(-1)
        groups = [] if 0 < window < width else find_shared_pages(table)
        for shared in groups:
            live[shared.members, : shared.length] = False
        live = live.repeat_interleave(query_heads, 0)
        page_lines, numbers = live.nonzero(as_tuple=True)
        head = page_lines % query_heads // (query_heads // heads)
        stored = (table[page_lines // query_heads, numbers] * heads + head).to(dtype)[:, None]
        key_rows, value_rows = (
            (stored * n + torch.arange(n, dtype=dtype, device=device)).flatten() for n in (size, page)
        )
        before = F.pad(live.flatten().cumsum(0), (1, 0)).to(dtype)
        pages, mask = page_lines * live.shape[1] + numbers, alive[:, None].to(q.dtype).log()
        return _Bags(
            pages, page_lines, mask, key_rows, before * size, value_rows, before[:: live.shape[1]] * page, groups
        )


def _bag(store: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    table = store.flatten(0, 2)
    return F.embedding_bag(rows, table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True)
