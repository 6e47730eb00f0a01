"""What a model takes in memory, calculated from its config."""

from dataclasses import dataclass
from typing import Any, Self

MOST_SLOTS = {"cpu": 256, "cuda": 512}
"""Sequences that are decoded at once. Past these, a step's time grows in proportion to its rows."""
PAGE_SIZE = {"cpu": 64, "cuda": 256}
"""Tokens in a page of the KV cache."""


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
        config = config.get_text_config()
        width, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or width // heads
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        inner_width = getattr(config, "intermediate_size", None) or 4 * width
        layers = config.num_hidden_layers
        return cls(layers, width, inner_width, heads * head_size, key_heads * head_size, config.vocab_size)

    def cache_bytes(self, itemsize: int) -> int:
        """The keys and values of one token."""
        return 2 * self.layers * self.key_width * itemsize

    def cache_tokens(self, free: float, itemsize: int, slots: int) -> int:
        """How many tokens' keys and values fit in `free` bytes, beside the logits of a step and one prefill."""
        working = 24 * slots * self.vocabulary + 4096 * (6 * self.width + 3 * self.inner_width) * itemsize
        return int(max(0.85 * free - working, free / 2) / self.cache_bytes(itemsize))
