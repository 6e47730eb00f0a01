"""What the plain path keeps for a backward pass. No formula covers all models, so it is counted on their skeletons."""

import copy
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cgpo_lightning.models.footprint import Shape
from cgpo_lightning.models.norms import fuse_norms
from cgpo_lightning.models.source import ModelSource

_LENGTH = 128


@dataclass(frozen=True)
class Kept:
    """Bytes, in all layers together."""

    per_token: float
    per_pair: float
    """For each two tokens of one row, where attention keeps its scores."""

    def bytes(self, tokens: int, row: int) -> float:
        return tokens * (self.per_token + self.per_pair * row)


@cache
def kept_on_plain_path(source: ModelSource, itemsize: int) -> Kept:
    """Where a forward pass needs the values of its tensors, this is a guess from the model's shape."""
    model = copy.deepcopy(source.skeleton).to(torch.bfloat16 if itemsize == 2 else torch.float32).eval()
    fuse_norms(model)
    try:
        short, long = (_kept(model, length) / length for length in (_LENGTH, 2 * _LENGTH))
    except RuntimeError, NotImplementedError:
        shape = Shape.of(source.config)
        return Kept(shape.layers * (8 * shape.width + 4 * shape.inner_width) * itemsize, 0)
    per_pair = max(0, long - short) / _LENGTH
    return Kept(long - 2 * _LENGTH * per_pair, per_pair)


class _Kernels(TorchFunctionMode):
    """Stand-ins that keep only their inputs, as a real device's kernels do."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is F.rms_norm:
            return arguments[0].square()
        if "grouped_mm" in getattr(function, "__name__", ""):  # of experts. On a skeleton, it takes only bf16.
            return arguments[0] @ arguments[1][0]
        if function is not F.scaled_dot_product_attention:
            return function(*arguments, **options or {})
        q, k, v = arguments[:3]
        return q.new_zeros(*q.shape[:-1], v.shape[-1]) + sum(x.square().sum() for x in (q, k, v))


def _kept(model: Any, length: int) -> int:
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        storages[id(storage)] = storage
        return tensor

    ids = torch.zeros(1, length, dtype=torch.int64, device="meta")
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), _Kernels():
        model.base_model(input_ids=ids, attention_mask=dict.fromkeys(_layer_kinds(model)) or None, use_cache=False)
    weights = {id(weight.untyped_storage()) for weight in model.parameters()}
    return sum(storage.nbytes() for key, storage in storages.items() if key not in weights)


def _layer_kinds(model: Any) -> list[str]:
    """Masks are made from values, so each kind of layer is given none."""
    return getattr(model.config.get_text_config(), "layer_types", None) or []
