"""Attention to pages that many rows share, as matrix products. It reads a shared page once, and not once a row."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

_LEAST_ROWS = 8
_LEAST_PIECES = 64  # for a batch of groups to be worth its own calls


@dataclass
class SharedPages:
    """S groups of M rows. The rows of a group have the same first N pages."""

    pages: Tensor  # (S * N,)
    rows: Tensor
    """(S, M) A smaller group is filled up with its first row."""
    real: Tensor
    """The places in the flattened `rows` that are not filling."""

    @property
    def length(self) -> int:
        return len(self.pages) // len(self.rows)

    @cached_property
    def members(self) -> Tensor:
        return self.rows.flatten()[self.real]

    def score(self, scores: Tensor, q: Tensor, keys: Tensor) -> None:  # (B, Hq, width), (B, Hq, D), (pages, H, D, page)
        """Fill in the members' scores for these pages."""
        own = self._times(q, self._gather(keys).permute(0, 2, 3, 1, 4).flatten(3))
        scores[..., : own.shape[2]].index_copy_(0, self.members, own)

    def add_values(self, out: Tensor, weights: Tensor, values: Tensor) -> None:  # values: (pages, H, page, D)
        stacked = self._gather(values).transpose(1, 2).flatten(2, 3)
        out.index_add_(0, self.members, self._times(weights[..., : stacked.shape[2]], stacked))

    def _gather(self, store: Tensor) -> Tensor:
        return store.index_select(0, self.pages).unflatten(0, (len(self.rows), -1))

    def _times(self, x: Tensor, matrices: Tensor) -> Tensor:  # (B, H * G, K), (S, H, K, L) -> (members, H * G, L)
        groups, heads = matrices.shape[:2]
        x = x.index_select(0, self.rows.flatten()).view(*self.rows.shape, heads, -1, x.shape[2]).transpose(1, 2)
        product = torch.bmm(x.reshape(groups * heads, -1, x.shape[-1]), matrices.flatten(0, 1))
        product = product.view(*x.shape[:-1], -1).transpose(1, 2).flatten(0, 1).flatten(1, 2)
        return product if len(self.real) == len(product) else product.index_select(0, self.real)


def find_shared_pages(table: Tensor) -> list[SharedPages]:
    """`table` has each row's pages, padded with 0. Groups of one length and of like size are batched."""
    paths = [[page for page in path if page] for path in table.tolist()]
    holders, groups = Counter(page for path in paths for page in path), defaultdict(list)
    for row, path in enumerate(paths):
        groups[tuple(page for page in path if holders[page] >= _LEAST_ROWS)].append(row)
    batches = defaultdict(list)
    for pages, rows in groups.items():
        if pages and len(rows) >= _LEAST_ROWS:
            batches[len(pages), (len(rows) - 1).bit_length() // 2].append((pages, rows))
    found = []
    for batch in batches.values():
        if sum(len(pages) * len(rows) for pages, rows in batch) < _LEAST_PIECES:
            continue
        most = max(len(rows) for _, rows in batch)
        numbers = (
            [page for pages, _ in batch for page in pages],
            [rows + rows[:1] * (most - len(rows)) for _, rows in batch],
            [group * most + n for group, (_, rows) in enumerate(batch) for n in range(len(rows))],
        )
        found.append(SharedPages(*map(table.new_tensor, numbers)))
    return found
