"""Dealing groups of sequences into batches that fit a budget of tokens."""

import heapq
from collections.abc import Sequence
from itertools import accumulate, pairwise

from cgpo_lightning.models.tree import Ids, common_length, tree_order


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
        common = min(saved[1:], default=0)
        if common < budget and sum(saved) - common * (len(groups) - 1) < totals[-1] / 32:  # they share only a template
            return _level([max(1, size - common) for size in alone], budget - common, multiple)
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


def _level(sizes: list[int], capacity: int, multiple: int) -> list[list[int]]:
    """Largest first, each into the emptiest batch. This fills batches far better than any fixed order can."""
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    count = -(-sum(min(size, capacity) for size in sizes) // capacity)
    while True:
        count = -(-count // multiple) * multiple
        loads, batches = [(0, place) for place in range(count)], [list[int]() for _ in range(count)]
        for index in order:
            load, place = loads[0]
            if batches[place] and load + sizes[index] > capacity:
                break
            batches[place].append(index)
            heapq.heapreplace(loads, (load + sizes[index], place))
        else:
            return batches
        count = min(count + 1 + count // 32, len(sizes))
