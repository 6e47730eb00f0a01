"""Forward passes for sampling, with linear weights in oneDNN's layout.

oneDNN would reorder a weight at each call, which takes longer than multiplying a few rows by it. A block of Llama's
design also gets one product for q, k and v, and its activation and residual sums are done inside the products.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cgpo_lightning.models.attention import Attention, Layer
from cgpo_lightning.models.backbone import Backbone
from cgpo_lightning.models.cpu.linear import Linear
from cgpo_lightning.models.llama import is_llama_block

PACKED_DTYPES = {torch.bfloat16} if torch.cpu.get_capabilities().get("avx512_bf16") else set()


def prepacked(model: Backbone) -> list[tuple[dict[str, Any], str, Callable[..., Tensor]]]:
    """Faster `forward` methods for some of the modules, to be put in place by `filled`. They hold copies of weights."""
    forwards: dict[nn.Module, Any] = {block: _LeanBlock(block) for block in model.blocks if _can_be_lean(block)}
    inside = {module for block in forwards for module in block.modules()}
    forwards |= {module: _Product(module) for module in model.modules() if module not in inside and _packs(module)}
    return [(vars(module), "forward", forward) for module, forward in forwards.items()]


def _packs(module: nn.Module) -> bool:
    if type(module) not in (nn.Linear, Linear) or "forward" in vars(module):
        return False
    return type(module.weight) is nn.Parameter and module.weight.is_cpu and module.weight.dtype in PACKED_DTYPES


def _can_be_lean(block: nn.Module) -> bool:
    return is_llama_block(block) and all(_packs(part) for name, part in block.named_modules() if name.endswith("_proj"))


class _Product:
    """The outputs of linear layers that have one input, side by side."""

    def __init__(self, *linears: Any) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(torch.cat([one.weight.detach() for one in linears]), 64)
        self.bias = None if linears[0].bias is None else torch.cat([one.bias.detach() for one in linears])

    def __call__(self, x: Tensor, activation: str = "none") -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, self.weight, self.bias, activation, [], "")

    def then(self, operation: str, other: Tensor, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.binary(x, other, self.weight, self.bias, operation)


class _LeanBlock:
    def __init__(self, block: Any) -> None:
        attention, mlp = block.self_attn, block.mlp
        self.norms = block.input_layernorm.forward, block.post_attention_layernorm.forward
        self.qkv, self.out = _Product(attention.q_proj, attention.k_proj, attention.v_proj), _Product(attention.o_proj)
        self.gate, self.up, self.down = map(_Product, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        self.head_norms = [getattr(attention, name) for name in ("q_norm", "k_norm") if hasattr(attention, name)]
        self.size, self.layer = attention.head_dim, Layer(attention, attention.scaling, attention.cgpo_window, 0.0)
        self.heads = [projection.out_features // self.size for projection in (attention.q_proj, attention.k_proj)]

    def __call__(
        self, states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], cgpo_attention: Attention, **_: Any
    ) -> Tensor:  # (1, T, E) -> the same
        x, (cos, sin), half = states[0], position_embeddings, self.size // 2
        qkv = self.qkv(self.norms[0](x)).view(len(x), -1, self.size)
        qk, v = qkv.split_with_sizes([sum(self.heads), self.heads[1]], 1)
        if self.head_norms:
            qk = torch.cat([norm(part) for norm, part in zip(self.head_norms, qk.split(self.heads, 1), strict=True)], 1)
        turned = qk.roll(half, 2)
        turned[..., :half].neg_()
        q, k = turned.mul_(sin.transpose(0, 1)).addcmul_(qk, cos.transpose(0, 1)).split_with_sizes(self.heads, 1)
        x = self.out.then("add", x, cgpo_attention(self.layer, q, k, v).flatten(1).to(x.dtype))
        normed = self.norms[1](x)
        return self.down.then("add", x, self.up.then("mul", self.gate(normed, "swish"), normed))[None]
