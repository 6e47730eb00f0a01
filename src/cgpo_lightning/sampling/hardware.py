"""How many sequences a device can decode at once, and CUDA graphs for the decode step."""

from collections.abc import Callable

import psutil
import torch
from torch import Tensor

from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.memory import free_memory

_MOST_SLOTS = {"cpu": 256, "cuda": 512}  # past these, a step's time grows in proportion to its rows


def default_slots(model: LanguageModel, length: int) -> int:
    """How many sequences of `length` tokens to decode at once. Rounded, so that like machines choose alike."""
    config, placement = model.hf.config.get_text_config(), model.placement
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    token_bytes = 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * head_size
    slot_bytes = length * token_bytes * placement.dtype.itemsize + 16 * config.vocab_size
    if placement.device.type == "cuda":
        devices = {weight.device for weight in model.parameters() if weight.is_cuda}
        free = 0.75 * len(devices) * min(map(free_memory, devices))
    else:
        free = 0.25 * psutil.virtual_memory().total
    free -= model.inference_budget * (token_bytes + 24 * config.hidden_size) * placement.dtype.itemsize  # a prefill
    slots = max(1, min(_MOST_SLOTS[placement.device.type], int(free / slot_bytes) - 1))  # less the spare one
    grain = 2 ** max(0, slots.bit_length() - 3)
    return slots // grain * grain


class Graphed:
    """Replays `step(rows)` from a CUDA graph, one for each number of rows."""

    def __init__(self, step: Callable[[Tensor], None]) -> None:
        self.step = step
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self.pool = torch.cuda.graph_pool_handle()

    def __call__(self, rows: Tensor) -> None:
        if len(rows) in self.graphs:
            graph, static_rows = self.graphs[len(rows)]
            static_rows.copy_(rows)
            graph.replay()
            return
        self.step(rows)  # this call's own work, and the warm-up that a capture needs; capturing executes nothing
        graph, static_rows = self.graphs[len(rows)] = torch.cuda.CUDAGraph(), rows.clone()
        with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
            self.step(static_rows)
