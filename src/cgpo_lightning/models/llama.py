"""Recognising a block of Llama's design, for which sampling has leaner forward passes."""

from typing import Any

_BLOCKS = {
    f"transformers.models.{family.lower()}.modeling_{family.lower()}.{family}DecoderLayer"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3")
}


def is_llama_block(block: Any) -> bool:
    """As transformers builds it: with no hook or other change that a lean block would pass over."""
    return (
        f"{type(block).__module__}.{type(block).__name__}" in _BLOCKS
        and block.mlp.config.hidden_act == "silu"
        and all(type(part).__module__ == type(block).__module__ for part in (block.self_attn, block.mlp))
        and not any(
            part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part)
            for child in block.children()
            for part in child.modules()
        )
        and "forward" not in vars(block)
    )
