"""An export's weights: the source's own tensors, with the trained ones in their places."""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from cgpo_lightning.errors import require
from cgpo_lightning.models.source import ModelSource
from cgpo_lightning.sharing import HIDDEN
from cgpo_lightning.storage.cache import derive_seed
from cgpo_lightning.training.model import TrainableModel, add_lora

_CHUNK = 2**22


def rounds_at_random(options: dict[str, Any]) -> bool:
    """Not after likelihood training at a high rate, which makes up for its own rounding as it goes.

    There the nearest values, which it computed with, are the trained model. Adding what they lack would overshoot.
    """
    self_correcting = options["model.nll_weight"] and options["model.learning_rate"] >= 2e-6
    in_bf16_already = options["model.optimizer"] == "adamw_8bit_stochastic"
    return bool(options["model.lora_rank"]) or not (self_correcting or in_bf16_already)


def rounded(start: Tensor, trained: Tensor, dtype: torch.dtype, seed: int | None) -> Tensor:
    """With a `seed`, each update is rounded to bf16 at random, up or down, so that it is kept on average.

    An update at the paper's rate is far less than the gap between bf16 values, so plain rounding undoes it.
    """
    if dtype == torch.float32 or seed is None:
        return trained.to(dtype)
    result, generator = torch.empty(trained.shape, dtype=dtype), torch.Generator().manual_seed(seed)
    for out, before, after in zip(*(x.flatten().split(_CHUNK) for x in (result, start, trained)), strict=True):
        # Training computed from the rounded start, so a weight that it did not move comes out as that.
        bits = (after + (before.to(dtype).float() - before.float())).view(torch.int32)
        noise = torch.randint(2**16, bits.shape, dtype=torch.int32, generator=generator)
        out.copy_(((bits + noise) & -(2**16)).view(torch.float32))
    return result


@torch.no_grad()
def write_weights(
    folder: Path,
    source: ModelSource,
    trained: Iterable[tuple[str, Tensor]],
    record: dict[str, Any],
    dtype: torch.dtype,
) -> None:
    """`trained` is in fp32. The model is read afresh, so nothing that was set up for training is carried over."""
    options, model = record["options"], source.load()
    if source.stored_quantization:
        model = model.dequantize(torch.float32)

    def final(name: str, start: Tensor, value: Tensor) -> Tensor:
        seed = derive_seed(options["seed_everything"], name) if rounds_at_random(options) else None
        return rounded(start, value, dtype, seed)

    adapted = options["model.lora_rank"] and add_lora(model, options["model.lora_rank"], options["model.lora_alpha"])
    _put_in(model, source, trained, final)
    if adapted:
        adapted.peft_config["default"].base_model_name_or_path = HIDDEN if source.local else source.name
        adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
        (folder / "adapter" / "README.md").unlink(missing_ok=True)
        model = adapted.unload()
    model = _in_the_sources_class(model, source)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    model.generation_config = transformers.GenerationConfig()  # the source's own file takes the place of this one
    model.save_pretrained(folder, state_dict=model.state_dict() | _unloaded(source))


@torch.no_grad()
def require_exportable(model: TrainableModel) -> None:
    """Try the export's mapping on the source's skeleton, so that it cannot fail once training has been paid for."""
    skeleton, options = copy.deepcopy(model.source.skeleton), model.options
    trained = (
        (name, torch.empty(w.shape, device="meta")) for name, w in model.hf.named_parameters() if w.requires_grad
    )
    if options.lora_rank:
        with torch.random.fork_rng(devices=[]):
            add_lora(skeleton, options.lora_rank, options.lora_alpha)
    _put_in(skeleton, model.source, trained, lambda name, start, value: value)


def _put_in(
    model: Any,
    source: ModelSource,
    trained: Iterable[tuple[str, Tensor]],
    final: Callable[[str, Tensor, Tensor], Tensor],
) -> None:
    """Put the trained weights in their places, and add each adapter to the weight that it adapts."""
    weights = dict(model.named_parameters())
    for name, value in trained:
        require(
            name in weights and weights[name].shape == value.shape,
            f"{source.name} has no weight {name} of shape {tuple(value.shape)}, so an export cannot hold it. Save "
            "the changed model with `save_pretrained` first, and train from that folder.",
        )
        weights[name].data = value if "lora_" in name else final(name, weights[name], value)
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A"):  # of a linear layer, or of one of a layer's parameters, as with fused experts
            weight = getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))
            weight.data = weight.data.float()
            weight.data = final(name, weight, weight + layer.get_delta_weight("default").float())


def _in_the_sources_class(model: Any, source: ModelSource) -> Any:
    """Some models with a vision tower are trained as their language model alone. This puts that back inside."""
    if model.config.model_type == source.config.model_type:
        return model
    outer = source.load(model_class=getattr(transformers, source.config.architectures[0]))
    places = {_without_wrappers(name): weight for name, weight in outer.named_parameters(remove_duplicate=False)}
    for name, weight in model.named_parameters():
        places[_without_wrappers(name)].data = weight.data
    return outer


def _without_wrappers(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in ("model", "language_model"))


def _unloaded(source: ModelSource) -> dict[str, Tensor]:
    """Multi-token prediction layers, which transformers skips and other servers use."""
    index, tensors = source.json("model.safetensors.index.json").get("weight_map"), dict[str, Tensor]()
    names = {file for key, file in index.items() if key.startswith("mtp.")} if index else {"model.safetensors"}
    for path in filter(None, map(source.file, names)):
        with safe_open(path, "pt") as file:
            tensors |= {key: file.get_tensor(key) for key in file.keys() if key.startswith("mtp.")}  # noqa: SIM118
    return tensors
