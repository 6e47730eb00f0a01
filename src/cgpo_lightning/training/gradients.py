"""One loss for a step of many micro-batches.

A step's activations do not fit in memory together, so each micro-batch runs its backward pass at once. The summed
gradients are kept aside, and handed to autograd when the step's loss is differentiated. To Lightning, to DDP and to a
subclass that scales the loss or adds to it, that loss is an ordinary one.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from cgpo_lightning.errors import require
from cgpo_lightning.models.substitution import substituted
from cgpo_lightning.training.sharding import full_tensor, local_shard


def as_one_loss(module: nn.Module, run: Callable[[], Tensor], *, every_weight: bool) -> Tensor:
    """`run` does the backward passes and returns their total loss. The result has that value and those gradients.

    With `every_weight`, weights that `run` did not use get a zero gradient, since ranks must all reduce the same ones.
    """
    module.zero_grad()  # Lightning does this only after `training_step`, which would hold two steps' gradients at once
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    # The passes run on aliases, so that hooks on the real parameters see only the step's whole gradient.
    aliases = {weight: nn.Parameter(weight.detach()) for weight in weights if type(weight) is nn.Parameter}
    with substituted(module, lambda weight: aliases.get(weight, weight)):  # type: ignore[call-overload]
        loss = run()
    gradients = {}
    for weight in weights:
        parts = [
            part for part in (weight.grad, aliases[weight].grad if weight in aliases else None) if part is not None
        ]
        weight.grad = None
        if parts or every_weight:
            gradients[weight] = sum(parts[1:], parts[0]) if parts else torch.zeros_like(weight)
    return _KnownGradients.apply(loss, list(gradients.values()), *gradients)


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gradients, ctx.gradients = ctx.gradients, None  # given away, so that they become `.grad` without a copy
        require(gradients is not None, "The loss of a training step can be differentiated only once.")
        for gradient in gradients:
            local_shard(gradient).mul_(scale)
        return None, None, *gradients


def clip_gradients(weights: Iterable[Tensor], limit: float | None, *, by_value: bool) -> Tensor:
    """Returns the norm before clipping. Unlike Lightning's clipping, this takes a mix of sharded and plain weights."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    kinds = ([g for g in gradients if isinstance(g, DTensor) == sharded] for sharded in (True, False))
    norm = torch.stack([full_tensor(torch.nn.utils.get_total_norm(kind)).float() for kind in kinds if kind]).norm()
    shards = [local_shard(gradient) for gradient in gradients]
    if limit and by_value:
        torch._foreach_clamp_min_(shards, -limit)
        torch._foreach_clamp_max_(shards, limit)
    elif limit:
        torch._foreach_mul_(shards, (limit / (norm + 1e-6)).clamp(max=1))
    return norm
