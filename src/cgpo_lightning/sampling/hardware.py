"""How many tokens a device's cache can hold, and CUDA graphs for the decode step."""

from collections.abc import Callable, Hashable, Sequence

import psutil
import torch
from torch import Tensor

from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.footprint import Shape
from cgpo_lightning.models.memory import free_memory

_MOST_CACHE_TOKENS = 2**23


def cache_tokens(model: LanguageModel, slots: int) -> int:
    """On a CPU this goes by all the memory and not by what is free, so that like machines choose alike."""
    placement = model.placement
    if placement.device.type == "cuda":
        devices = {weight.device for weight in model.parameters() if weight.is_cuda}
        free = len(devices) * min(map(free_memory, devices))
    else:
        free = psutil.virtual_memory().total // 3
    return min(_MOST_CACHE_TOKENS, Shape.of(model.hf.config).cache_tokens(free, placement.dtype.itemsize, slots))


class Graphs:
    """Replays functions of tensors from CUDA graphs, one for each key and set of shapes."""

    def __init__(self) -> None:
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Sequence[Tensor]]] = {}
        self.pool = torch.cuda.graph_pool_handle()

    def call(self, key: Hashable, function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Sequence[Tensor]:
        if (key := (key, *(tensor.shape for tensor in inputs))) in self.graphs:
            graph, static_inputs, outputs = self.graphs[key]
            for static, tensor in zip(static_inputs, inputs, strict=True):
                static.copy_(tensor)
            graph.replay()
            return [tensor.clone() for tensor in outputs]  # the graphs share their memory
        results = function(*inputs)  # this call's own work, and the warm-up that a capture needs
        graph, static_inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
            self.graphs[key] = graph, static_inputs, function(*static_inputs)  # capturing executes nothing
        return results
