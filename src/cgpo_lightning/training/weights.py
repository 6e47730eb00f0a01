"""Loading the policy for training: its dtype, its master weights, its adapters and its shards.

The model always computes with all its weights in the run's dtype, with no autocast, and keeps its buffers in fp32.
Under FSDP the fp32 shards are cast as they are gathered. Otherwise the optimizer updates fp32 masters, which are
cast once a step. The two give the same numbers, and so does the export.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.lean import keeping_less
from cgpo_lightning.models.source import ModelSource, Placement
from cgpo_lightning.training.masters import Master, update
from cgpo_lightning.training.options import ModelOptions
from cgpo_lightning.training.ranks import Ranks

_COMPILE: dict[str, Any] = {"triton.mix_order_reduction": False}  # that fusion compiles again at certain lengths


@dataclass
class Weights:
    model: LanguageModel
    trainable: dict[str, nn.Parameter] = field(default_factory=dict)
    """By the Hugging Face model's names, as are the others."""
    masters: dict[str, Master] = field(default_factory=dict)
    """One for each trainable weight, or none."""
    shards: dict[str, nn.Parameter] = field(default_factory=dict)
    """This rank's part of each sharded weight, where the optimizer needs plain tensors."""

    @property
    def optimized(self) -> dict[str, nn.Parameter]:
        """What the optimizer is given."""
        return {name: master.stand_in for name, master in self.masters.items()} or self.shards or self.trainable

    @property
    def gradients(self) -> dict[str, Tensor]:
        found = {n: self.masters[n].gradient if self.masters else w.grad for n, w in self.trainable.items()}
        return {name: gradient for name, gradient in found.items() if gradient is not None}

    def values(self) -> dict[str, Tensor]:
        """The trainable weights at their full precision, which is what a checkpoint holds."""
        return {n: self.masters[n].value() if self.masters else w.detach() for n, w in self.trainable.items()}

    def zero_gradients(self, names: Iterable[str]) -> None:
        for name in names:
            if self.masters:
                self.masters[name].sum.total().zero_()
            else:
                self.trainable[name].grad = torch.zeros_like(self.trainable[name])

    def average_gradients(self, ranks: Ranks) -> None:
        """Data parallelism without shards: once a step, in fp32."""
        self.zero_gradients(self.trainable.keys() - self.gradients.keys())
        for gradient in self.gradients.values():
            gradient.copy_(ranks.sum(gradient.float()).div_(ranks.size))

    @torch.no_grad()
    def finish_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Follows `optimizer.step`, which finds no gradients on masters or shards. Updates those, and drops all."""
        update(self.masters.values(), optimizer)
        for name, shard in self.shards.items():
            weight = self.trainable[name]
            shard.data, shard.grad = local(weight), None if weight.grad is None else local(weight.grad)
        if self.shards:
            optimizer.step()
        self.drop_gradients()

    def drop_gradients(self) -> None:
        for master in self.masters.values():
            master.drop_gradient()
        for weight in (*self.trainable.values(), *self.shards.values()):
            weight.grad = None


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def add_lora(model: Any, rank: int, alpha: float | None) -> Any:
    """Put adapters into `model` and freeze the rest. Returns peft's wrapper, which only the export needs."""
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=rank, lora_alpha=alpha or 2 * rank, target_modules="all-linear"))


def load_weights(
    source: ModelSource,
    options: ModelOptions,
    placement: Placement,
    ranks: Ranks,
    mesh: Any,
    *,
    frozen: bool,
    seed: int,
) -> Weights:
    """With a `mesh`, blocks are read from the mapped file and sharded one by one, so no rank holds a whole copy."""
    as_stored = not options.quantization and (mesh is not None or placement.dtype != torch.float32)
    network = source.load(None if as_stored else placement, quantization=options.quantization)
    if frozen:
        network.requires_grad_(False)
    elif options.lora_rank:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)  # every rank must draw the same adapters
            add_lora(network, options.lora_rank, options.lora_alpha)
    model = LanguageModel(network, placement)
    weights, masters = Weights(model), dict[nn.Parameter, Master]()
    needs_fp32 = placement.dtype != torch.float32 and not options.stochastic

    def place(parameters: Iterable[nn.Parameter]) -> None:
        for weight in parameters:
            if isinstance(weight, DTensor) or type(weight) is not nn.Parameter:  # sharded already, or quantized
                continue
            stored, precise = weight.data, needs_fp32 and weight.requires_grad
            dtype = torch.float32 if precise and mesh is not None else placement.dtype
            weight.data = stored.to(placement.device, dtype, copy=as_stored)
            if precise and mesh is None:
                masters[weight] = Master(weight, stored)

    precision = MixedPrecisionPolicy(placement.dtype, torch.float32, cast_forward_inputs=False)
    for unit in [model] if mesh is None else [*model.blocks, model]:
        place(unit.parameters())
        if mesh is not None:
            fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
    if mesh is not None:
        # FSDP's own guess goes by all forward passes since the last backward, which differ by rank after decoding.
        units: list[Any] = [*model.blocks, model]
        for unit, earlier in zip(units, [units[0], *units], strict=False):
            unit.set_modules_to_backward_prefetch([earlier])
    for buffer in model.buffers():
        buffer.data = buffer.data.to(placement.device)
    weights.trainable = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    weights.masters = {name: masters[weight] for name, weight in weights.trainable.items() if masters}
    if (embedding := network.get_input_embeddings()).weight in masters and placement.device.type == "cpu":
        embedding.sparse = True  # else each micro-batch fills and adds a gradient for the whole vocabulary

    model.choose_path(ranks.all)
    if mesh is not None:  # FSDP sets itself up in the root's first pass, and the sampler calls only the root's parts
        with torch.no_grad():
            model(model.continuations([[0, 0]], [[0]]))
    compiled = (
        placement.device.type == "cuda" and not options.quantization if options.compile is None else options.compile
    )
    model.compiled = compiled and model.on_tree
    for block in model.blocks:
        if model.compiled:
            block.forward = torch.compile(block.forward, dynamic=True, options=_COMPILE)  # type: ignore[method-assign]
        if options.activation_checkpointing and not frozen:  # transformers' own does nothing in eval mode
            block.forward = partial(_checkpointed, block.forward)  # type: ignore[method-assign]
        elif not model.compiled and not frozen:
            block.forward = partial(keeping_less, block.forward)  # type: ignore[method-assign]
    return weights


def _checkpointed(forward: Any, *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False, preserve_rng_state=False)
