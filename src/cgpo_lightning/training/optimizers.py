"""AdamW in its three sizes, gradient clipping, and the token budget that the rest of the memory allows."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from cgpo_lightning.errors import require_package
from cgpo_lightning.models.memory import free_memory
from cgpo_lightning.training.options import ModelOptions
from cgpo_lightning.training.weights import Weights, local, whole


def optimizer_package(options: ModelOptions, *, sharded: bool) -> str:
    """bitsandbytes can neither update shards nor round at random."""
    if options.optimizer == "adamw":
        return "torch"
    package = "torchao" if sharded or options.stochastic else "bitsandbytes"
    require_package(package, extra="small", purpose=f"model.optimizer={options.optimizer}")
    return package


def make_optimizer(weights: Weights, options: ModelOptions, package: str) -> torch.optim.Optimizer:
    if package == "torchao" and any(isinstance(weight, DTensor) for weight in weights.trainable.values()):
        # Its 8-bit state cannot be converted from bf16 inside a DTensor, so it updates the local shards.
        weights.shards = {name: nn.Parameter(local(weight.detach())) for name, weight in weights.trainable.items()}
    trainable = weights.optimized.values()
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in trainable if weight.ndim > 1], "weight_decay": options.weight_decay},
        {"params": [weight for weight in trainable if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if package == "torchao":
        from torchao.optim import AdamW8bit

        return AdamW8bit(groups, lr=options.learning_rate, bf16_stochastic_round=options.stochastic)
    if package == "bitsandbytes":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(groups, lr=options.learning_rate)
    return torch.optim.AdamW(groups, lr=options.learning_rate, fused=True)


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate  # torchao's is a tensor


def clip_gradients(weights: Weights, limit: float | None, *, by_value: bool) -> Tensor:
    """Returns the norm before clipping, over all shards."""
    gradients = weights.gradients.values()
    norm, shards = whole(torch.nn.utils.get_total_norm(gradients)), [local(gradient) for gradient in gradients]
    if limit and by_value:
        torch._foreach_clamp_min_(shards, -limit)
        torch._foreach_clamp_max_(shards, limit)
    elif limit:
        torch._foreach_mul_(shards, (limit / (norm + 1e-6)).clamp(max=1))
    return norm


def default_token_budget(weights: Weights, options: ModelOptions, *, grouped: bool) -> int:
    """On a GPU, the most tokens whose activations fit beside the gradients and the optimizer's state."""
    model = weights.model
    if model.placement.device.type != "cuda":
        return 2048 if grouped else 1024  # on a CPU, more helps only to keep a problem's samples together
    shards = [local(w) for w in weights.trainable.values()]
    state = 8 if options.optimizer == "adamw" else 2.1
    to_come = sum(w.numel() * (state + (0 if weights.masters else w.element_size())) for w in shards)
    room = 0.8 * (free_memory(model.placement.device) - to_come) - 2**31
    config = model.model.config.get_text_config()
    size, layers = config.hidden_size, config.num_hidden_layers
    block = 14 * size + 4 * (getattr(config, "intermediate_size", None) or 4 * size)
    kept = layers * size + 2 * block if options.activation_checkpointing else layers * block
    token_bytes = kept * model.placement.dtype.itemsize + (0 if model.on_tree else 12 * config.vocab_size)
    return min(16384, max(256, int(room / token_bytes) // 256 * 256))
