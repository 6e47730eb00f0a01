"""What a model takes in memory, calculated from its config."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from torch import nn

from cgpo_lightning.models.source import ModelSource

GIB = 2**30
MOST_SLOTS = {"cpu": 256, "cuda": 512}
"""Sequences that are decoded at once. Past these, a step's time grows in proportion to its rows."""
PAGE_SIZE = 64
"""Tokens in a page of the KV cache."""


def usable(free: float) -> float:
    """The rest is left for gaps between allocations, and for the libraries' own buffers."""
    return 0.94 * free - min(GIB, free / 16)


@dataclass(frozen=True)
class WeightCounts:
    total: int
    in_blocks: int
    """All but the embeddings and the head."""
    in_linears: int
    """Those of the linear layers in the blocks, which are all that can be quantized."""
    linear_sides: int
    """The inputs plus the outputs of those layers and of experts. Adapters have this many weights for each rank."""
    stored_quantized: bool
    """Such a checkpoint is taken to have 4 bits a weight, so that it is never refused wrongly."""

    @classmethod
    def of(cls, source: ModelSource) -> Self:
        model = source.skeleton
        ends = [model.get_input_embeddings(), model.get_output_embeddings()]
        outside = {weight for end in ends if end for weight in end.parameters()}
        linears = [module for module in model.modules() if isinstance(module, nn.Linear) and module not in ends]
        total = sum(weight.numel() for weight in model.parameters())
        in_blocks = total - sum(weight.numel() for weight in outside)
        in_linears = sum(linear.weight.numel() for linear in linears)
        sides = sum(linear.in_features + linear.out_features for linear in linears)
        experts = (weight for name, weight in model.named_parameters() if "experts" in name and weight.ndim == 3)
        sides += sum(count * (rows + columns) for count, rows, columns in (weight.shape for weight in experts))
        return cls(total, in_blocks, in_linears, sides or 1, bool(source.stored_quantization))

    def bytes(self, itemsize: int, quantization: str | None) -> float:
        linear_itemsize = {None: itemsize, "8bit": 1.01, "4bit": 0.5625}[
            "4bit" if self.stored_quantized else quantization
        ]
        return (self.total - self.in_linears) * itemsize + self.in_linears * linear_itemsize


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    inner_width: int
    query_width: int
    key_width: int
    vocabulary: int

    @classmethod
    def of(cls, config: Any) -> Self:
        """Where the layers differ, each size is the largest."""
        config = config.get_text_config()
        layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]

        def size(name: str) -> int:
            return max(int(np.max(getattr(layer, name, None) or 0)) for layer in layers)

        width, heads = size("hidden_size"), size("num_attention_heads") or 1
        head_size, key_heads = size("head_dim") or width // heads, size("num_key_value_heads") or heads
        one_expert = size("moe_intermediate_size") or size("intermediate_size") or 4 * width
        inner_width = one_expert * (size("num_experts_per_tok") or 1) + size("shared_expert_intermediate_size")
        widths = width, inner_width, heads * head_size, key_heads * head_size
        return cls(config.num_hidden_layers, *widths, config.vocab_size)

    def cache_bytes(self, itemsize: int) -> int:
        """The keys and values of one token."""
        return 2 * self.layers * self.key_width * itemsize

    def cache_tokens(self, free: float, itemsize: int, slots: int) -> int:
        """How many tokens' keys and values fit in `free` bytes, beside the logits of a step and one prefill."""
        working = 24 * slots * self.vocabulary + 4096 * (6 * self.width + 3 * self.inner_width) * itemsize
        return int(max(0.85 * free - working, free / 2) / self.cache_bytes(itemsize))
