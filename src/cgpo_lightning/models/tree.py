"""Sequences with common prefixes, laid in one row so that each shared token is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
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
