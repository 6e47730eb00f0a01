"""Sequences with common prefixes, laid in one row so that each shared token is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

Ids = Sequence[int] | np.ndarray


@dataclass
class Layout:
    """Who attends to whom, said in two ways. The row is in depth-first order."""

    ends: np.ndarray
    """For each token, where its subtree ends in the row."""
    key_index: Tensor
    """A segment is a run of the row, whose keys are its path from the root. These are all paths, end to end."""
    query_offsets: Tensor  # (segments + 1,) int32
    key_offsets: Tensor  # (segments + 1,) int32
    longest: int


@dataclass
class Packed:
    input_ids: Tensor  # (1, T) as a tree, or (B, T) padded on the right
    paths: list[np.ndarray]
    """For each sequence, where its tokens lie in the flattened `input_ids`."""
    position_ids: Tensor | None = None
    layout: Layout | None = None


def common_length(a: Ids, b: Ids) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(np.asarray(a[:length]) != np.asarray(b[:length]))
    return int(differing[0]) if len(differing) else length


def tree_order(sequences: Sequence[Ids]) -> list[int]:
    """An order in which each sequence shares as much with the one before it as with any earlier one."""
    return sorted(range(len(sequences)), key=lambda i: np.asarray(sequences[i], dtype=">u4").tobytes())


def pack_tree(sequences: Sequence[Ids], multiple: int = 1) -> Packed:
    """A few tokens that nothing reads fill the row up to a `multiple`."""
    paths: list[Any] = [None] * len(sequences)
    runs, depths, keys = [], [], []
    previous, path, size = np.empty(0, np.int64), np.empty(0, np.int64), 0
    for index in tree_order(sequences):
        ids = np.asarray(sequences[index], dtype=np.int64)
        shared = common_length(previous, ids)
        path = paths[index] = np.concatenate([path[:shared], np.arange(size, size + len(ids) - shared)])
        if shared < len(ids):
            runs.append(ids[shared:])
            depths.append(np.arange(shared, len(ids)))
            keys.append(path)
        previous, size = ids, size + len(ids) - shared
    if extra := -size % multiple:
        runs.append(np.zeros(extra, np.int64))
        depths.append(np.arange(extra))
        keys.append(size + np.arange(extra))
    ends = np.empty(size + extra, np.int64)
    for path in keys:
        ends[path] = path[-1] + 1
    layout = Layout(ends, joined(keys), offsets(runs), offsets(keys), longest=max(map(len, keys)))
    return Packed(joined(runs)[None], paths, joined(depths)[None], layout)


def pack_rows(sequences: Sequence[Ids]) -> Packed:
    """One sequence a row. A causal model needs no mask for padding on the right."""
    width = max(map(len, sequences))
    rows = np.stack([np.pad(np.asarray(ids, dtype=np.int64), (0, width - len(ids))) for ids in sequences])
    return Packed(torch.from_numpy(rows), [row * width + np.arange(len(ids)) for row, ids in enumerate(sequences)])


def joined(arrays: Sequence[Ids]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays, dtype=np.int64))


def offsets(arrays: Sequence[Ids]) -> Tensor:
    return torch.from_numpy(np.cumsum([0, *map(len, arrays)], dtype=np.int32))


def split_by_budget(
    groups: Sequence[Sequence[Ids]], budget: int, *, shared: bool = True, multiple: int = 1
) -> list[list[int]]:
    """Deal groups of sequences into batches of even size, with common prefixes together. Returns group indices.

    A batch packs into at most `budget` tokens, unless one group alone is larger. The number of batches is a multiple
    of `multiple`, with empty ones if need be. Without `shared`, sequences are counted as padded rows.
    """
    longest = [max(map(len, group)) for group in groups]
    if shared:
        order = tree_order([group[0] for group in groups])
        alone = [len(g[0]) + sum(len(ids) - common_length(g[0], ids) for ids in g[1:]) for g in groups]
        saved = [0] + [common_length(groups[a][0], groups[b][0]) for a, b in pairwise(order)]
        totals = [0, *accumulate(alone[index] - saved[place] for place, index in enumerate(order))]
    else:
        order = sorted(range(len(groups)), key=lambda i: -longest[i])
        totals = [0, *accumulate(len(groups[index]) for index in order)]

    def size(start: int, end: int) -> int:
        added = totals[end] - totals[start]
        return added + saved[start] if shared else added * longest[order[start]]

    def fill(limit: int) -> list[list[int]]:
        batches, start = [], 0
        while start < len(order):
            end = start + 1
            while end < len(order) and size(start, end + 1) <= limit:
                end += 1
            if shared and end < len(order):  # a cut repeats the prefix that it falls under, so look for a cheaper one
                cut = min(range(end, (start + end) // 2, -1), key=saved.__getitem__)
                end = cut if saved[end] - saved[cut] > limit // 8 else end
            batches.append(order[start:end])
            start = end
        return batches

    count = -(-len(fill(budget)) // multiple) * multiple
    low, high = 0, budget
    while high - low > max(1, budget // 64):  # the tightest limit that needs no more batches evens them out
        middle = (low + high) // 2
        low, high = (low, middle) if len(fill(middle)) <= count else (middle, high)
    batches = fill(high)
    return batches + [[] for _ in range(count - len(batches))]
