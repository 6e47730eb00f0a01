"""Drawing tokens. The randomness is a hash of (seed, step), so it needs no generator and no trip to the host."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from cgpo_lightning.sampling.interface import Alternatives, Completion, Decoding


def softmax(logits: Tensor, temperature: float) -> Tensor:
    """Eq. 1, in fp32. Overwrites `logits`."""
    return logits.div_(temperature or 1.0).softmax(-1)


def draw(logits: Tensor, seeds: Tensor, steps: Tensor, decoding: Decoding) -> tuple[Tensor, Tensor]:
    """(B, V) fp32, (B,), (B,) -> each row's token and its confidence. Overwrites `logits`."""
    if decoding.temperature == 0:
        best, tokens = (found[:, 0] for found in _largest(logits, 1))
        if not decoding.confidences:
            return tokens, best * 0 + 1  # 1, or NaN where the logits are not finite
        probabilities = softmax(logits, 1.0)
    else:
        probabilities = softmax(logits, decoding.temperature)
        tokens = _race(_nucleus(probabilities, decoding.top_p), seeds, steps)
    return tokens, probabilities.gather(1, tokens[:, None])[:, 0]


def top_tokens(probabilities: Tensor, count: int) -> list[tuple[list[int], list[float]]]:
    """Each row's most probable tokens and their probabilities. Of equal probabilities, the lower id comes first."""
    size = probabilities.shape[1]
    # Non-negative floats order as their bits do, which leaves the low bits of an int64 to break ties.
    keys = (probabilities.view(torch.int32).long() << 24) - torch.arange(size, device=probabilities.device)
    ids = keys.topk(min(count, size)).indices
    return list(zip(ids.tolist(), probabilities.gather(1, ids).tolist(), strict=True))


def runners_up(logits: Tensor, count: int) -> Tensor:  # (B, V) -> (B, 2, count)
    """Each row's likeliest tokens, and how far each one's logit lies under the first. fp32 holds any id exactly."""
    values, ids = _largest(logits, count)
    return torch.stack([ids.float(), values[:, :1] - values], 1)


def _largest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `topk`, but it looks into only the best blocks. A CPU finds a block's maximum far faster than its place."""

    def top(values: Tensor) -> tuple[Tensor, Tensor]:
        return values.max(1, keepdim=True) if count == 1 else values.topk(count)  # of equals, `max` takes the first

    width = math.gcd(logits.shape[1], 128)
    if not (logits.is_cpu and 0 < count <= logits.shape[1] // width):
        return top(logits)
    starts = top(logits.unflatten(1, (-1, width)).amax(2))[1] * width
    ids = (starts[..., None] + torch.arange(width)).flatten(1)
    values, places = top(logits.gather(1, ids))
    return values, ids.gather(1, places)


def as_alternatives(found: list[list[float]]) -> Alternatives:
    """From one row of `runners_up`."""
    ids, costs = found
    return dict(zip(map(int, ids), costs, strict=True))


def attach_top_tokens(completions: list[Completion], logits: Tensor, decoding: Decoding) -> None:
    tops = top_tokens(softmax(logits, decoding.temperature), decoding.top_tokens)
    for completion, top in zip(completions, tops, strict=True):
        completion.top_ids, completion.top_probabilities = top


def _nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    if top_p >= 1:
        return probabilities
    ranked, order = probabilities.sort(descending=True, stable=True)
    return torch.zeros_like(probabilities).scatter_(1, order, ranked * (ranked.cumsum(-1) - ranked < top_p))


def _race(weights: Tensor, seeds: Tensor, steps: Tensor) -> Tensor:
    """An exponential race among blocks of the vocabulary, then within the winning block.

    This is exact, and takes 2√V random numbers. Unlike an inverse CDF, where rounding in one probability moves all
    later boundaries, it almost never changes a token because another batch shape rounded differently.
    """
    width = 2 ** math.ceil(math.log2(weights.shape[1]) / 2)
    if weights.shape[1] % width:
        weights = F.pad(weights, (0, -weights.shape[1] % width))
    blocks = weights.unflatten(1, (-1, width))
    times = _exponentials(seeds, steps, width + blocks.shape[1])
    block = (blocks.sum(-1) / times[:, width:]).argmax(-1)
    inside = blocks[torch.arange(len(block), device=block.device), block]
    return block * width + (inside / times[:, :width]).argmax(-1)


def _exponentials(seeds: Tensor, steps: Tensor, count: int) -> Tensor:
    """SplitMix64 from each seed, at counters that no other step uses."""
    x = (
        seeds[:, None]
        + (steps[:, None] * count + torch.arange(1, count + 1, device=seeds.device)) * -0x61C8864680B583EB
    )
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15)):
        x = (x ^ ((x >> shift) & ((1 << 64 - shift) - 1))) * factor
    uniform = (((x >> 12) & (2**52 - 1)).double() + 0.5) * 2.0**-52
    return -uniform.log().float()
