"""Keys and values of the sequences being decoded, one slot a sequence. Attention reads only what is live."""

import mmap
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cgpo_lightning.models.attention import Attention, Layer, torch_flash, widened

PAGE = 64


class KVCache(ABC):
    """Each layer's store is made at its first write, on that layer's device and in its shape."""

    def __init__(self, slots: int, length: int) -> None:
        self.slots, self.length = slots, length + -length % PAGE
        self.layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    @abstractmethod
    def write(self, module: nn.Module, slots: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> None:
        """Store (T, H, D) keys and values at (T,) slots and positions."""

    @abstractmethod
    def step(self, slots: Tensor, positions: Tensor) -> Attention:
        """Attention for one new token in each of these slots. It stores that token's key and value first."""


class FlashCache(KVCache):
    """For CUDA. Every shape is fixed by the number of rows, so a step can be captured in a graph."""

    def write(self, module: nn.Module, slots: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> None:
        if module not in self.layers:
            size = self.slots * self.length
            self.layers[module] = k.new_zeros(size, *k.shape[1:]), v.new_zeros(size, *v.shape[1:])
        index = (slots * self.length + positions).to(k.device)
        for store, new in zip(self.layers[module], (k, v), strict=True):
            store.index_copy_(0, index, new)

    def step(self, slots: Tensor, positions: Tensor) -> Attention:
        bounds: dict[tuple[int, int, torch.device], list[Tensor]] = {}

        def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.write(layer.module, slots, positions, k, v)
            heads = k.shape[1]
            group = q.shape[1] // heads
            if (kind := (layer.window, group, k.device)) not in bounds:
                used = (positions + 1).clamp(max=layer.window or self.length)
                # With `seqused_k`, the key offsets only say where each row's keys start.
                starts = F.pad(slots * self.length + positions + 1 - used, (0, 1), value=self.slots * self.length)
                rows = torch.arange(len(q) + 1, device=k.device) * group
                bounds[kind] = [x.to(k.device, torch.int32) for x in (rows, starts, used)]
            rows, starts, used = bounds[kind]
            # Fold grouped query heads into the sequence axis, so that each KV head is read once.
            queries = q.unflatten(1, (heads, group)).transpose(1, 2).flatten(0, 1).contiguous()
            arguments = (queries, *self.layers[layer.module], rows, starts, group, self.length)
            out = torch_flash(*arguments, causal=False, scale=layer.scale, seqused_k=used)
            return out.unflatten(0, (-1, group)).transpose(1, 2).flatten(1, 2)

        return attend


@dataclass
class _Bags:
    """One step's indices, shared by all layers of one shape. A "line" is one query head of one row."""

    pages: Tensor  # where the live pages lie in the flattened (lines, width / PAGE)
    page_lines: Tensor
    mask: Tensor  # (B, 1, width), additive
    key_rows: Tensor
    key_offsets: Tensor
    value_rows: Tensor
    value_offsets: Tensor


class BagCache(KVCache):
    """For CPUs, and for fp32 anywhere. Both halves of attention are weighted sums of a ragged set of rows.

    That is what `embedding_bag` does, at memory speed. Keys are stored in transposed pages, so that a query's entries
    weight a page's D rows into its PAGE scores. Values are stored plainly, and weighted by the softmax.
    """

    def write(self, module: nn.Module, slots: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> None:
        self._store(module, slots.to(k.device), positions.to(k.device), k, v, {})

    def _store(
        self,
        module: nn.Module,
        slots: Tensor,
        positions: Tensor,
        k: Tensor,
        v: Tensor,
        places: dict[object, list[Tensor]],
    ) -> None:
        """`places` remembers the flat indices, which layers of one shape share."""
        (k, v), (_, heads, size) = widened(module, k, v), k.shape
        if module not in self.layers:
            self.layers[module] = (
                _zeros(k, self.slots * heads * self.length // PAGE * size, PAGE),
                _zeros(v, self.slots * heads * self.length, v.shape[2]),
            )
        if (kind := (k.shape, k.device)) not in places:
            rows = (
                (slots[:, None] * heads + torch.arange(heads, device=k.device)) * self.length + positions[:, None]
            ).flatten()
            cells = (rows // PAGE * size * PAGE + rows % PAGE)[:, None] + torch.arange(size, device=k.device) * PAGE
            places[kind] = [cells, rows]
        (keys, values), (cells, rows) = self.layers[module], places[kind]
        keys.put_(cells, k)
        values.index_copy_(0, rows, v.flatten(0, 1))

    def step(self, slots: Tensor, positions: Tensor) -> Attention:
        plans: dict[object, _Bags] = {}
        places: dict[object, list[Tensor]] = {}

        def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            where = slots.to(k.device), positions.to(k.device)
            self._store(layer.module, *where, k, v, places)
            keys, values = self.layers[layer.module]
            q = q.to(keys.dtype)
            if (kind := (layer.window, q.shape, q.dtype, k.shape, k.device)) not in plans:
                plans[kind] = self._plan(*where, layer.window, q, k.shape[1])
            bags = plans[kind]
            entries = (q * layer.scale).flatten(0, 1).index_select(0, bags.page_lines).flatten()
            scores = _bag(keys, bags.key_rows, bags.key_offsets, entries).view(*q.shape[:2], -1)
            if layer.softcap:
                scores = (scores / layer.softcap).tanh() * layer.softcap
            weights = scores.add_(bags.mask).softmax(-1).view(-1, PAGE).index_select(0, bags.pages).flatten()
            return _bag(values, bags.value_rows, bags.value_offsets, weights).unflatten(0, q.shape[:2])

        return attend

    def _plan(self, slots: Tensor, positions: Tensor, window: int, q: Tensor, heads: int) -> _Bags:
        _, query_heads, size = q.shape
        dtype = torch.int32 if self.slots * heads * self.length * max(1, size // PAGE + 1) < 2**31 else torch.int64
        width = (int(positions.max()) // PAGE + 1) * PAGE
        age = positions[:, None] - torch.arange(width, device=q.device)
        alive = (age >= 0) & (age < (window or width))
        head_of = torch.arange(query_heads, device=q.device) // (query_heads // heads)
        owners = (slots[:, None] * heads + head_of).flatten()  # each line's (slot, key head)

        live = alive.unflatten(1, (-1, PAGE)).any(-1).repeat_interleave(query_heads, 0)
        page_lines, numbers = live.nonzero(as_tuple=True)
        stored = (owners[page_lines] * (self.length // PAGE) + numbers).to(dtype)[:, None]
        key_rows, value_rows = (
            (stored * n + torch.arange(n, dtype=dtype, device=q.device)).flatten() for n in (size, PAGE)
        )
        before = F.pad(live.flatten().cumsum(0), (1, 0)).to(dtype)
        pages, mask = page_lines * live.shape[1] + numbers, alive[:, None].to(q.dtype).log()
        return _Bags(pages, page_lines, mask, key_rows, before * size, value_rows, before[:: live.shape[1]] * PAGE)


def _zeros(like: Tensor, rows: int, columns: int) -> Tensor:
    """Whole pages are read, so they must be finite. The system's zero pages take no memory until they are written."""
    if not like.is_cpu:
        return like.new_zeros(rows, columns)
    memory = mmap.mmap(-1, rows * columns * like.element_size(), access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=like.dtype).view(rows, columns)


def _bag(table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(rows, table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True)
