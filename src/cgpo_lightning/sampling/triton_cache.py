"""The cache on a GPU. All shapes in a step follow from that of its table of pages, so a graph can capture it."""

from dataclasses import dataclass
from typing import Any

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
        _store(self.stores[module], cells, k, v)

    def attention(self, step: Step) -> Attention:
        return _PagedAttention(step)


@dataclass
class _PagedAttention:
    """It finds a layer's store as `cgpo_store` on the layer's module, so that all layers share one compiled block."""

    step: Step

    def __call__(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        stores: Any = layer.module.cgpo_store
        indices = (x.to(k.device) for x in (self.step.cells, self.step.table, self.step.positions))
        return _attend(q, k, v, *stores, *indices, layer.scale, layer.window, layer.softcap)


@torch.library.custom_op("cgpo::paged_attention", mutates_args=("keys", "values"))
def _attend(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, cells: Tensor, table: Tensor, positions: Tensor,
    scale: float, window: int, softcap: float,
) -> Tensor:  # fmt: skip
    _store((keys, values), cells, k, v)
    with torch.cuda.device_of(q):
        return paged_attention(q, keys, values, table, positions, scale, window, softcap)


_attend.register_fake(lambda q, *_: q.new_empty(q.shape))


def _store(stores: tuple[Tensor, ...], cells: Tensor, *new: Tensor) -> None:
    for store, values in zip(stores, new, strict=True):
        store.flatten(0, 1).index_put_((cells.to(store.device),), values)
