"""Loading the policy for training: its dtype, its master weights, its adapters and its shards.

The model always computes with all its weights in the run's dtype, with no autocast, and keeps its buffers in fp32.
Under FSDP the fp32 shards are cast as they are gathered. Otherwise the optimizer updates fp32 master copies, which
are cast once a step. The two give the same numbers, and so does the export.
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
from cgpo_lightning.models.source import ModelSource, Placement
from cgpo_lightning.training.options import ModelOptions
from cgpo_lightning.training.ranks import Ranks


@dataclass
class Weights:
    model: LanguageModel
    trainable: dict[str, nn.Parameter] = field(default_factory=dict)
    """What the optimizer updates and a checkpoint holds, by the Hugging Face model's names."""
    copies: list[tuple[nn.Parameter, nn.Parameter]] = field(default_factory=list)
    """Each (working copy, master)."""

    shards: dict[str, nn.Parameter] = field(default_factory=dict)
    """This rank's part of each sharded weight, where the optimizer needs plain tensors."""

    @property
    def gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.trainable.values() if weight.grad is not None]

    @torch.no_grad()
    def expose_shards(self) -> None:
        for name, shard in self.shards.items():
            weight = self.trainable[name]
            shard.data, shard.grad = local(weight), None if weight.grad is None else local(weight.grad)

    @torch.no_grad()
    def refresh(self) -> None:
        """After an update: drop the gradients, and cast the masters."""
        for weight in (*self.trainable.values(), *self.shards.values()):
            weight.grad = None
        for copy, master in self.copies:
            copy.copy_(master)

    def average_gradients(self, ranks: Ranks) -> None:
        """Data parallelism without shards: once a step, in fp32."""
        for weight in self.trainable.values():
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            weight.grad = ranks.sum(gradient.float()).div_(ranks.size).to(weight.dtype)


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
    weights, masters = Weights(model), dict[nn.Parameter, nn.Parameter]()
    needs_fp32 = placement.dtype != torch.float32 and not options.stochastic

    def place(parameters: Iterable[nn.Parameter]) -> None:
        for weight in parameters:
            if isinstance(weight, DTensor) or type(weight) is not nn.Parameter:  # sharded already, or quantized
                continue
            precise = needs_fp32 and weight.requires_grad
            if precise and mesh is None:
                master = masters[weight] = nn.Parameter(weight.detach().to(placement.device, torch.float32, copy=True))
                weight.register_post_accumulate_grad_hook(partial(_hand_over, master))
            dtype = torch.float32 if precise and mesh is not None else placement.dtype
            weight.data = weight.data.to(placement.device, dtype, copy=as_stored)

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
    weights.trainable = {name: masters.get(w, w) for name, w in network.named_parameters() if w.requires_grad}
    weights.copies = list(masters.items())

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
            block.forward = torch.compile(block.forward, dynamic=True)  # type: ignore[method-assign]
        if options.activation_checkpointing and not frozen:  # transformers' own does nothing in eval mode
            block.forward = partial(_checkpointed, block.forward)  # type: ignore[method-assign]
    return weights


def _hand_over(master: nn.Parameter, copy: Tensor) -> None:
    """Accumulate in fp32, and free the bf16 gradient as soon as it is complete."""
    assert copy.grad is not None
    master.grad = copy.grad.float() if master.grad is None else master.grad.add_(copy.grad)
    copy.grad = None


def _checkpointed(forward: Any, *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False, preserve_rng_state=False)
