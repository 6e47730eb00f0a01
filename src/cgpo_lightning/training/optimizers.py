"""AdamW in its three sizes, and the learning rate's schedule."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LambdaLR
lazy from bitsandbytes.optim import AdamW8bit

from cgpo_lightning.errors import require_package
from cgpo_lightning.models.quantization import import_bitsandbytes
from cgpo_lightning.training.options import ModelOptions
lazy from cgpo_lightning.training.torchao_adamw import ShardwiseAdamW8bit


def optimizer_package(options: ModelOptions, *, sharded: bool) -> str:
    """bitsandbytes can neither update shards nor round at random, so torchao does those."""
    if options.optimizer == "adamw":
        return "torch"
    package = "torchao" if sharded or options.stochastic else "bitsandbytes"
    require_package(package, extra="small", purpose=f"model.optimizer={options.optimizer}")
    return package


def make_optimizer(weights: Iterable[Tensor], options: ModelOptions) -> torch.optim.Optimizer:
    kinds: dict[tuple[bool, bool], list[Tensor]] = {}
    for weight in weights:
        if weight.requires_grad:  # one fused update cannot mix sharded weights with plain ones
            kinds.setdefault((weight.ndim > 1, isinstance(weight, DTensor)), []).append(weight)
    groups: list[dict[str, Any]] = [
        {"params": members, "weight_decay": options.weight_decay if matrix else 0.0}
        for (matrix, _), members in kinds.items()
    ]
    package = optimizer_package(options, sharded=any(sharded for _, sharded in kinds))
    if package == "torchao":
        return ShardwiseAdamW8bit(groups, lr=options.learning_rate, bf16_stochastic_round=options.stochastic)
    if package == "bitsandbytes":
        import_bitsandbytes()
        return AdamW8bit(groups, lr=options.learning_rate)
    return torch.optim.AdamW(groups, lr=options.learning_rate, fused=True)


def learning_rate(step: int, total_steps: int, options: ModelOptions) -> float:
    """The rate of the step that follows `step` finished ones."""
    warmup = min(math.ceil(round(options.warmup_ratio * total_steps, 6)), total_steps - 1)
    if step < warmup:
        return options.learning_rate * step / warmup
    if options.schedule == "constant":
        return options.learning_rate
    return options.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (total_steps - warmup))) / 2


def make_scheduler(optimizer: torch.optim.Optimizer, rate: Callable[[int], float], finished: int) -> LambdaLR:
    """It starts after the `finished` steps."""
    peak = optimizer.defaults["lr"]
    for group in optimizer.param_groups:
        group["initial_lr"] = peak
    return LambdaLR(optimizer, lambda step: rate(step) / peak, finished - 1)
