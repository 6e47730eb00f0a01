"""Filling the cache for the rows that have just been admitted."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cgpo_lightning.models.attention import Layer
from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.tree import Ids, joined, pack_tree
from cgpo_lightning.sampling.kv_cache import KVCache
from cgpo_lightning.sampling.pages import SPARE
from cgpo_lightning.sampling.scheduler import Admission


def fill(model: LanguageModel, cache: KVCache, admission: Admission) -> None:
    """A prompt's last token is left to the first decode step, so prompts that differ only there are run once."""
    contexts, cells, size = [], [], cache.page_size
    for row, shared in admission.prefills:
        contexts.append(row.context())
        positions = np.arange(shared, row.position)
        cells.append(np.array([page.number for page in row.pages])[positions // size] * size + positions % size)
    for batch in model.split([[ids] for ids in contexts], model.inference_budget) if contexts else ():
        _prefill(model, cache, [contexts[i] for i in batch], [cells[i] for i in batch])
    if not cache.stores:  # every prompt was one token long, and a step needs the stores to exist
        _prefill(model, cache, [[0]], [[SPARE]])
    if admission.copies:
        cache.copy(*model.to_device(torch.tensor([[page.number for page in pair] for pair in admission.copies])).T)


def _prefill(model: LanguageModel, cache: KVCache, contexts: Sequence[Ids], cells: Sequence[Ids]) -> None:
    """Run the contexts on one prefix tree, and store the last tokens of each in its cells."""
    packed = pack_tree(contexts, multiple=8)
    tree, targets = model.tree_attention(packed), model.to_device(joined(cells))
    sources = model.to_device(joined([path[-len(own) :] for path, own in zip(packed.paths, cells, strict=True)]))

    def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cache.write(layer.module, targets, *(x.index_select(0, sources.to(x.device)) for x in (k, v)))
        return tree(layer, q, k, v)

    model.hidden(packed, attend)
