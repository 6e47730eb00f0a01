"""Prompts are run ahead of need, many at a time on one prefix tree, and copied into slots as those come free."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from cgpo_lightning.models.attention import Layer
from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.tree import joined, pack_tree
from cgpo_lightning.sampling.interface import Request
from cgpo_lightning.sampling.kv_cache import KVCache


class Prefiller:
    """Leaves each prompt's last token to the first decode step, so prompts that differ only there are run once."""

    def __init__(self, model: LanguageModel, requests: Sequence[Request]) -> None:
        self.model = model
        # A prompt of one token is run whole, as a tree cannot be empty. The first step writes the same entry again.
        self.contexts = [request.prompt_ids[: max(1, len(request.prompt_ids) - 1)] for request in requests]
        self.batches = deque(model.split([[ids] for ids in self.contexts], model.inference_budget))
        self.ready: deque[tuple[int, np.ndarray]] = deque()
        self.states: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    @property
    def exhausted(self) -> bool:
        return not (self.ready or self.batches)

    def fill(self, cache: KVCache, free: Sequence[int]) -> list[int]:
        """Put waiting prompts into the leading `free` slots, and return their request indices."""
        admitted: list[int] = []
        while len(admitted) < len(free) and not self.exhausted:
            if not self.ready:
                self._run(self.batches.popleft())
            slots = free[len(admitted) :][: len(self.ready)]
            indices, paths = zip(*(self.ready.popleft() for _ in slots), strict=True)
            lengths = [len(path) for path in paths]
            source, owners, positions = (
                self.model.to_device(joined(parts))
                for parts in (paths, [np.repeat(slots, lengths)], [np.arange(length) for length in lengths])
            )
            for module, (k, v) in self.states.items():
                index = source.to(k.device)
                cache.write(module, owners, positions, k.index_select(0, index), v.index_select(0, index))
            admitted += indices
        return admitted

    def _run(self, batch: list[int]) -> None:
        packed = pack_tree([self.contexts[index] for index in batch], multiple=8)
        tree = self.model.tree_attention(packed)

        def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.states[layer.module] = k.contiguous(), v.contiguous()
            return tree(layer, q, k, v)

        self.model.hidden(packed, attend)
        self.ready.extend(zip(batch, packed.paths, strict=True))
