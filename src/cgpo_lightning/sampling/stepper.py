"""The device's part of decoding: several steps on end, with one upload before them and one wait after them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cgpo_lightning.errors import first_line
from cgpo_lightning.log import log
from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.tree import Packed
from cgpo_lightning.sampling.draw import draw, runners_up
from cgpo_lightning.sampling.hardware import Graphs
from cgpo_lightning.sampling.interface import Decoding, Request
from cgpo_lightning.sampling.kv_cache import KVCache, Step
from cgpo_lightning.sampling.pages import SPARE
from cgpo_lightning.sampling.scheduler import Row

_LEAST_WIDTH = 64  # pages in a row of the table


class Stepper:
    def __init__(self, model: LanguageModel, cache: KVCache, *, graphs: bool) -> None:
        self.model, self.cache, self.graphs = model, cache, Graphs() if graphs else None
        self.trained = any(weight.requires_grad for weight in model.parameters())

    def run(self, rows: Sequence[Row], steps: int, decoding: Decoding) -> list[Tensor]:  # each is (B, steps, ...)
        """Each row's next tokens, their confidences, their runners-up, and the states that they were drawn from.

        A row that ends on the way computes along, inside its own pages. The caller ignores those tokens.
        """
        try:
            return self._run(rows, steps, decoding)
        except Exception as error:  # a step writes only what a repeat of it writes again
            if not self.graphs:
                raise
            log.warning("Capturing the decode step failed (%s), so decoding goes on without.", first_line(error))
        self.graphs = None
        return self._run(rows, steps, decoding)

    def _run(self, rows: Sequence[Row], steps: int, decoding: Decoding) -> list[Tensor]:
        step: Callable[..., Sequence[Tensor]] = partial(self.step, decoding)
        if self.graphs:
            key = decoding.temperature, decoding.top_p, decoding.confidences, decoding.alternatives
            step = partial(self.graphs.call, key, step)
        counters, table = self.inputs(rows)
        results = []
        for _ in range(steps):
            counters, *others = step(counters, table)
            results.append((counters[:, 0], *others))
        return [torch.stack(part, 1)[: len(rows)] for part in zip(*results, strict=True)]

    def forget_graphs(self) -> None:
        self.graphs = self.graphs and Graphs()

    def extend(self, remainders: Sequence[tuple[Row, int]], size: int) -> None:
        """Store the rest of each row's context. Each missing token is a row of its own, in steps of `size` rows."""
        rows = []
        for row, known in remainders:
            context = row.context()
            ends = range(known + 1, len(context) + 1)
            rows += [Row(None, Request(context[:end], 1, 0), pages=row.pages) for end in ends]
        for start in range(0, len(rows), size):
            self._states(*self.inputs(rows[start : start + size]))

    def inputs(self, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:  # -> (B, 5), (B, width)
        count, width = len(rows), max(len(row.pages) for row in rows)
        if self.graphs:  # pad to one of a few sizes, each with its graph
            count, width = _padded(count), max(_LEAST_WIDTH, 1 << (width - 1).bit_length())
        counters, table = np.zeros((count, 5), np.int64), np.full((count, width), SPARE)
        for index, row in enumerate(rows):
            token, position = row.ids[-1] if row.ids else row.request.prompt_ids[-1], row.position
            counters[index] = token, position, len(row.ids), row.request.seed, position + row.tokens_left - 1
            table[index, : len(row.pages)] = [page.number for page in row.pages]
        return self.model.to_device(torch.tensor(counters)), self.model.to_device(torch.tensor(table))

    def step(self, decoding: Decoding, counters: Tensor, table: Tensor) -> tuple[Tensor, ...]:
        """Draw one token for each row. This touches nothing on the host."""
        token, position, count, seed, last_position = counters.T.contiguous()
        states = self._states(counters, table)
        logits = self.model.head.logits(states).to(token.device)
        others = runners_up(logits, decoding.alternatives)
        token, confidence = draw(logits, seed, count, decoding)
        following = (token, (position + 1).minimum(last_position), count + 1, seed, last_position)
        return torch.stack(following, 1), confidence, others, states

    def _states(self, counters: Tensor, table: Tensor) -> Tensor:
        (token, position, *_), size = counters.T.contiguous(), self.cache.page_size
        cells = table.gather(1, position[:, None] // size)[:, 0] * size + position % size
        attention = self.cache.attention(Step(position, cells, table))
        return self.model.hidden(Packed(token[None], [], position[None]), attention).to(token.device)


def _padded(count: int) -> int:
    """At most a quarter more, above 32."""
    return count + -count % max(8, 2 ** (count.bit_length() - 3))
