"""The cache on a GPU. All shapes in a step follow from that of its table of pages, so a graph can capture it."""

import torch
from torch import Tensor, nn

from cgpo_lightning.models.attention import BLOCKED, Attention, Layer
from cgpo_lightning.models.backbone import Backbone
from cgpo_lightning.models.devices import missing_compiler
from cgpo_lightning.sampling.kv_cache import KVCache, Step
lazy from cgpo_lightning.models.cuda.paged_attention import paged_attention


def decodes_with_triton(model: Backbone) -> bool:
    """Triton needs a C compiler. Without one, a GPU decodes as a CPU does."""
    return model.kernel != BLOCKED and not missing_compiler(model.placement.device)


class TritonCache(KVCache):
    def write(self, module: nn.Module, cells: Tensor, k: Tensor, v: Tensor) -> None:
        if module not in self.stores:
            self.stores[module] = tuple(self._zeros(x, self.page_size, *x.shape[1:]) for x in (k, v))
        for store, values in zip(self.stores[module], (k, v), strict=True):
            store.flatten(0, 1).index_put_((cells.to(store.device),), values)

    def attention(self, step: Step) -> Attention:
        def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.write(layer.module, step.cells, k, v)
            keys, values = self.stores[layer.module]
            table, positions = step.table.to(q.device), step.positions.to(q.device)
            with torch.cuda.device_of(q):
                return paged_attention(q, keys, values, table, positions, layer.scale, layer.window, layer.softcap)

        return attend
