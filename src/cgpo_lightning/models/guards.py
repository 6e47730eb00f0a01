"""The first guard: what a model's config says about running it on the prefix tree."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cgpo_lightning.models.attention import BLOCKED, TORCH_FLASH

_PROBE_WINDOW = 5


def rope_depends_on_length(config: Any) -> bool:
    parameters = getattr(config, "rope_parameters", None) or {}
    groups = [parameters, *(value for value in parameters.values() if isinstance(value, dict))]
    return any(group.get("rope_type") in ("dynamic", "longrope") for group in groups)


def obstacle(model: Any, kernel: str = BLOCKED) -> str | None:
    """Why the tree cannot serve this model with this kernel, or None. The blocked kernel takes the most."""
    config = model.config.get_text_config()
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(other))} layers"
    if getattr(model, "_is_stateful", False):
        return "it has recurrent layers"
    if not model._supports_attention_backend:
        return "it takes no custom attention"
    if rope_depends_on_length(config):
        return "its RoPE depends on the sequence's length"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention is scaled by the place in the row"
    if getattr(config, "attn_logit_softcapping", None) and kernel == TORCH_FLASH:
        return "PyTorch's flash kernel has no soft-cap (flash-attn has)"
    if any(hasattr(module, "sinks") for module in model.modules()):
        return "its attention has sinks"
    sizes = {size for module in model.modules() if isinstance(size := getattr(module, "head_dim", None), int)}
    unequal = getattr(config, "v_head_dim", None) not in (None, getattr(config, "qk_head_dim", None), *sizes)
    if kernel != BLOCKED and (unequal or any(size > 256 or size % 8 for size in sizes)):
        return "a flash kernel cannot take the size of its heads"
    return None


def layer_windows(model: Any) -> list[int]:
    """From the config, since some models keep their window only in the mask, which the tree does not use."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [(getattr(config, "sliding_window", None) or 0) if kind == "sliding_attention" else 0 for kind in kinds]


def mark_layers(model: Any) -> None:
    windows = dict(enumerate(layer_windows(model)))
    for module in model.modules():
        if isinstance(index := getattr(module, "layer_idx", None), int):
            module.cgpo_window = windows.get(index, 0)
            module.cgpo_biased = getattr(getattr(module, "k_proj", None), "bias", None) is not None


@contextmanager
def short_windows(model: Any) -> Iterator[None]:
    """Shrink the window until a short probe reaches it, which shows whether the model applies it where we do."""
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    if window:
        config.sliding_window = min(window, _PROBE_WINDOW)
    mark_layers(model)
    try:
        yield
    finally:
        if window:
            config.sliding_window = window
        mark_layers(model)
