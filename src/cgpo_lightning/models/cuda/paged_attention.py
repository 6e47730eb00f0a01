"""Attention of one new token in each row over a paged cache.

A program takes one KV head of one row, with all the query heads that share it, so each key is read once. When the rows
are too few to fill the GPU, their keys are split into parts, whose results are merged by their log-sum-exps.
"""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS, _MOST_PARTS = 1024, 16
_TUNING = {"BLOCK": 64, "num_warps": 4, "num_stages": 2}


def paged_attention(
    q: Tensor, keys: Tensor, values: Tensor, table: Tensor, positions: Tensor, scale: float, window: int, softcap: float
) -> Tensor:
    """(B, H * G, D), two stores of (pages, page size, H, D), (B, width), (B,) -> (B, H * G, D)."""
    (rows, query_heads, size), (_, page, heads, _) = q.shape, keys.shape
    group, parts = query_heads // heads, min(_MOST_PARTS, triton.cdiv(_PROGRAMS, rows * heads))
    out, totals = (
        q.new_empty(rows, query_heads, parts, size),
        q.new_empty(rows, query_heads, parts, dtype=torch.float32),
    )
    sizes = {"SIZE": size, "WIDE": max(16, triton.next_power_of_2(size))}
    shape = {"HEADS": heads, "GROUP": group, "TALL": max(16, triton.next_power_of_2(group)), "PAGE": page}
    tensors = q, keys, values, table, positions, out, totals
    _attend[rows * heads, parts](
        *tensors, *q.stride(), table.stride(0), scale, window or 2**30, softcap, **sizes, **shape, **_TUNING
    )
    if parts == 1:
        return out[:, :, 0]
    merged = q.new_empty(q.shape)
    _merge[(rows * query_heads,)](out, totals, merged, parts, **sizes, MOST=_MOST_PARTS, num_warps=1)
    return merged


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    q, keys, values, table, positions, out, totals, row_stride, head_stride, entry_stride, table_stride, scale, window,
    SOFTCAP: tl.constexpr, SIZE: tl.constexpr, WIDE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    TALL: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """WIDE and TALL are SIZE and GROUP, padded to what a matrix instruction needs."""
    row, head, part, parts = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.program_id(1), tl.num_programs(1)
    length = tl.load(positions + row).to(tl.int32) + 1
    first = tl.maximum(length - window, 0)
    share = tl.cdiv(length - first, parts * BLOCK) * BLOCK
    start = first + part * share
    end = tl.minimum(start + share, length)

    members, entries = tl.arange(0, TALL), tl.arange(0, WIDE)[None, :]
    query_heads, real = head * GROUP + members, (members < GROUP)[:, None] & (entries < SIZE)
    queries = tl.load(q + row * row_stride + query_heads[:, None] * head_stride + entries * entry_stride, real, 0.0)
    peak, total = tl.full([TALL], -1e30, tl.float32), tl.zeros([TALL], tl.float32)
    mixed = tl.zeros([TALL, WIDE], tl.float32)
    for offset in range(start, end, BLOCK):
        places = offset + tl.arange(0, BLOCK)
        cells = tl.load(table + row * table_stride + places // PAGE, places < end, 0) * PAGE + places % PAGE
        at, seen = (cells[:, None] * HEADS + head) * SIZE + entries, (places < end)[:, None] & (entries < SIZE)
        scores = tl.dot(queries, tl.trans(tl.load(keys + at, seen, 0.0)), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
        scores = tl.where((places < end)[None, :], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        peak, total = higher, total * fade + tl.sum(weights, 1)
        block = tl.load(values + at, seen, 0.0)
        mixed = tl.dot(weights.to(block.dtype), block, mixed * fade[:, None], input_precision="ieee")

    total = tl.maximum(total, 1.0)  # it is less only for a part that has no keys
    lines = (row * HEADS * GROUP + query_heads) * parts + part
    tl.store(out + lines[:, None] * SIZE + entries, mixed / total[:, None], real)
    tl.store(totals + lines, peak + tl.log(total), members < GROUP)


@triton.jit(do_not_specialize=["parts"])
def _merge(out, totals, merged, parts, SIZE: tl.constexpr, WIDE: tl.constexpr, MOST: tl.constexpr):
    numbers, entries = tl.arange(0, MOST), tl.arange(0, WIDE)
    lines = tl.program_id(0) * parts + numbers
    found = tl.load(totals + lines, numbers < parts, -float("inf"))
    weights = tl.exp(found - tl.max(found, 0))
    real = (numbers < parts)[:, None] & (entries < SIZE)[None, :]
    mixed = tl.sum(tl.load(out + lines[:, None] * SIZE + entries[None, :], real, 0.0) * weights[:, None], 0)
    tl.store(merged + tl.program_id(0) * SIZE + entries, mixed / tl.sum(weights, 0), entries < SIZE)
