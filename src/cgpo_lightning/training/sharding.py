"""FSDP2: sharding a model, reading its shards, and decoding with it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.memory import free_memory
from cgpo_lightning.training.ranks import Ranks


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard(model: LanguageModel, mesh: Any, load: Callable[[nn.Module], None]) -> None:
    """Each block is sharded as soon as `load` has put it on the device, so no rank ever holds the whole model."""
    precision = MixedPrecisionPolicy(model.placement.dtype, torch.float32, cast_forward_inputs=False)
    units: list[Any] = [*model.blocks, model]
    for unit in units:
        load(unit)
        fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
    # FSDP would guess the order from all forward passes since the last backward, which differ by rank after decoding.
    for unit, earlier in zip(units, [units[0], *units], strict=False):
        unit.set_modules_to_backward_prefetch([earlier])


def has_room_for(model: LanguageModel) -> bool:
    """Whether a whole copy in the compute dtype leaves as much again for decoding."""
    size = sum(weight.numel() for weight in model.parameters()) * model.placement.dtype.itemsize
    return 2 * size < free_memory(model.placement.device)


@contextmanager
def unsharded(model: LanguageModel, ranks: Ranks) -> Iterator[Callable[[], None]]:
    """Let ranks decode different lengths on a sharded model, whose every pass would otherwise wait for all of them.

    Where a whole copy does not fit, all ranks must run the same number of passes. This gives a function in which a
    rank runs empty ones until the others have called it too.
    """
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    lockstep = bool(units) and not ranks.all(has_room_for(model))
    gathered = units[:1] if lockstep else units  # the root always, since the sampler calls its parts
    if units and ranks.device.type == "cuda":
        torch.cuda.synchronize()  # only the root's own forward would wait for the optimizer
    for unit in gathered:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
    idle = False

    def wait() -> None:
        nonlocal idle
        idle = True
        while lockstep and ranks.any(False):
            model.states(model.pack([[0, 0]], [1]))
        idle = False

    with ExitStack() as stack:
        if lockstep:  # a rank says before each real pass that the others must follow
            stack.enter_context(
                model.hf.base_model.register_forward_pre_hook(lambda *_: None if idle else ranks.any(True) and None)
            )
        yield wait
        wait()
    for unit in gathered:
        unit.set_reshard_after_forward(True, recurse=False)
        unit.reshard()
