"""The policy as it is trained: its parameters, its adapters, and what it was at the start.

Trainable parameters are fp32, and the optimizer updates them directly. Under bf16 the model computes with a copy that
is cast once a step, or that FSDP casts as it gathers. The two give the same numbers, and so does the export. Buffers
stay in fp32, and autocast is not used.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
lazy from peft import LoraConfig, get_peft_model
lazy from torch._dynamo.exc import BackendCompilerFailed
lazy from torch._inductor.exc import InductorError

from cgpo_lightning.errors import first_line, require
from cgpo_lightning.log import log
from cgpo_lightning.models.backbone import PLAIN, LanguageModel, ModelInput
from cgpo_lightning.models.footprint import Shape, WeightCounts
from cgpo_lightning.models.memory import free_memory
from cgpo_lightning.models.plain_memory import kept_on_plain_path
from cgpo_lightning.models.quantization import import_bitsandbytes
from cgpo_lightning.models.source import ModelSource, Placement
from cgpo_lightning.models.substitution import filled, parameter_places
from cgpo_lightning.training.memory_model import LEAST_BUDGET, MemoryModel
from cgpo_lightning.training.options import ModelOptions
from cgpo_lightning.training.ranks import Ranks, run_seed
from cgpo_lightning.training.sharding import local_shard, shard

_COMPILE: dict[str, Any] = {"triton.mix_order_reduction": False}  # that fusion compiles again at certain lengths


def add_lora(model: Any, rank: int, alpha: float | None) -> Any:
    """Put adapters into `model` and freeze the rest. Returns peft's wrapper, which only the export needs."""
    import_bitsandbytes()  # as peft would
    return get_peft_model(model, LoraConfig(r=rank, lora_alpha=alpha or 2 * rank, target_modules="all-linear"))


class TrainableModel(LanguageModel):
    def __init__(
        self,
        source: ModelSource,
        options: ModelOptions,
        placement: Placement,
        ranks: Ranks,
        mesh: Any = None,
        *,
        frozen: bool = False,
    ) -> None:
        """With a `mesh` the model is sharded over it. A `frozen` one serves as the reference."""
        mapped = not options.quantization and (mesh is not None or placement.dtype != torch.float32)
        hf = source.load(None if mapped else placement, quantization=options.quantization)
        if frozen:
            hf.requires_grad_(False)
        elif options.lora_rank:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(run_seed())  # every rank must draw the same adapters
                add_lora(hf, options.lora_rank, options.lora_alpha)
        if hasattr(hf.config, "vision_config"):  # its tower gets no gradient, and weight decay must not shrink it
            language = {*hf.get_decoder().parameters(), *hf.get_output_embeddings().parameters()}
            for weight in set(hf.parameters()) - language:
                weight.requires_grad_(False)
        super().__init__(hf, placement)
        self.source, self.options, self.ranks, self.mesh = source, options, ranks, mesh
        self.loaded_dtype = placement.dtype
        self.record: dict[str, Any] = {}
        """What the weights were trained with, for the export. A Trainer or a checkpoint sets it."""
        self._budget: int | None = None
        self._room: float | None = None
        self._compiled_forms: dict[Callable[..., Any], Callable[..., Any]] = {}
        self.resident: list[TrainableModel] = []
        """The reference, where it is kept in memory. It is in a list so that it is neither trained nor saved."""

        def load(unit: nn.Module) -> None:
            for weight in unit.parameters():
                if type(weight) is nn.Parameter:  # the others are quantized, or sharded already
                    dtype = torch.float32 if weight.requires_grad and not options.stochastic else placement.dtype
                    weight.data = weight.data.to(placement.device, dtype, copy=mapped)

        load(self) if mesh is None else shard(self, mesh, load)
        for buffer in self.buffers():
            buffer.data = buffer.data.to(placement.device)
        self.choose_path(ranks.all)
        if mesh is not None:  # FSDP sets itself up in the root's first pass, and the sampler calls only its parts
            with torch.no_grad():
                self(self.continuations([[0, 0]], [[0]]))
        self.compiled = self.on_tree and options.compiles_on(placement.device.type)
        self._choose_budget()
        self._as_loaded, self.start_checksums = self.checksums(), dict[str, int]()

    def _compile(self, eager: Callable[..., Any]) -> Callable[..., Any]:
        if eager not in self._compiled_forms:
            self._compiled_forms[eager] = torch.compile(eager, dynamic=True, options=_COMPILE)

        def forward(*arguments: Any, **keywords: Any) -> Any:
            if self.compiled:
                try:
                    return self._compiled_forms[eager](*arguments, **keywords)
                except (BackendCompilerFailed, InductorError) as error:
                    log.warning("Compiling failed (%s), so training goes on without.", first_line(error))
                    self.compiled = False
            return eager(*arguments, **keywords)

        return forward

    def move(self, placement: Placement, ranks: Ranks, mesh: Any) -> None:
        """Serve a Trainer other than the one, if any, for which the weights were loaded."""
        require(
            (mesh is None) == (self.mesh is None) and (placement == self.placement or not self.options.quantization),
            "This module's weights were loaded for another strategy or precision. Make a new module, and give the "
            "checkpoint to the Trainer as ckpt_path.",
        )
        self.ranks = ranks
        if placement != self.placement:
            self.placement, self.kernel, self.resident = placement, PLAIN, []
            self.hf.set_attn_implementation(self._own_implementation)
            self.to(placement.device).choose_path(ranks.all)
            self._choose_budget()

    def forward(self, inputs: ModelInput) -> Tensor:
        """Blocks are compiled and checkpointed only in here, so a sampler finds them as transformers made them."""
        forwards = {block: self._compile(block.forward) if self.compiled else block.forward for block in self.blocks}
        if torch.is_grad_enabled() and self._needs_checkpointing(inputs):  # transformers' own is off in eval mode
            forwards = {block: partial(_checkpointed, block, forward) for block, forward in forwards.items()}
        with filled([(vars(block), "forward", forward) for block, forward in forwards.items()]):
            return super().forward(inputs)

    def _needs_checkpointing(self, inputs: ModelInput) -> bool:
        """A micro-batch whose activations would not fit, such as one very long pair, gets it without being asked."""
        if self._room is None or self.options.activation_checkpointing:
            return self.options.activation_checkpointing
        tokens, layout = inputs.packed.input_ids.numel(), inputs.packed.layout
        keys = len(layout.key_index) if layout else tokens
        return self._memory.activations(tokens, keys, checkpointing=False) > self._room

    def token_budget(self, *, by_problem: bool) -> int:
        """Tokens in a micro-batch. On a CPU, more than 1,024 help only to keep a problem's samples together."""
        if self._budget:
            return self._budget
        if self._room is None:
            return 2048 if by_problem else 1024
        return self._memory.token_budget(self._room, by_problem=by_problem)

    def halve_budget(self, *, by_problem: bool) -> bool:
        """After running out of memory. Returns whether there was anything left to halve."""
        budget = self.token_budget(by_problem=by_problem)
        self._budget, self._room = max(1, budget // 2), self._room and self._room / 2
        return budget >= LEAST_BUDGET

    @property
    def _memory(self) -> MemoryModel:
        sizes = self.placement.dtype.itemsize, self.ranks.size, self.mesh is not None
        plain = None if self.on_tree else kept_on_plain_path(self.source, self.placement.dtype.itemsize)
        return MemoryModel(Shape.of(self.hf.config), self._counts, self.options, *sizes, plain)

    def _choose_budget(self) -> None:
        """On a GPU, find the room for activations, beside what a step will add to the loaded weights."""
        self._budget, self._room = self.options.token_budget, None
        if self.placement.device.type == "cuda":
            self._counts = WeightCounts.of(self.source)
            loaded = self._memory.weights + self._memory.reference * bool(self.resident)
            self._room = min(self.ranks.gather(self._memory.room(free_memory(self.placement.device) + loaded)))

    # Whoever holds the module can change its weights in any way, so changes are found by content.

    def checksums(self) -> dict[str, int]:
        weights = self.hf.named_parameters()
        return {name: _checksum(weight) for name, weight in weights if type(weight) in (nn.Parameter, DTensor)}

    def mark_start(self, *, anew: bool = False) -> None:
        """The first call takes the present weights as the start of training, which is the reference."""
        if anew or not self.start_checksums:
            self.start_checksums = self.checksums()

    def trained(self) -> bool:
        return self.ranks.any(bool(self.start_checksums) and self.start_checksums != self.checksums())

    def starts_as_stored(self) -> bool:
        self.mark_start()
        return self.ranks.all(self.start_checksums == self._as_loaded)

    def own_weights(self) -> dict[str, nn.Parameter]:
        """The weights that cannot be read from the source again. If they are sharded, all ranks must call this."""
        changed = {name for name, value in self.checksums().items() if value != self._as_loaded.get(name)}
        changed = changed if self.mesh is None else changed.union(*self.ranks.gather(changed))
        return {name: w for name, w in self.hf.named_parameters() if w.requires_grad or name in changed}

    def frozen_start(self) -> TrainableModel:
        """A second model that holds the starting weights."""
        require(
            self.starts_as_stored(),
            "The starting weights were edited after loading, so they cannot be loaded again as the reference. Use "
            "model.reference=cached. To resume or validate, give the data module the run's folder as run_dir.",
        )
        frozen = TrainableModel(self.source, self.options, self.placement, self.ranks, self.mesh, frozen=True)
        frozen._budget, frozen._room = self._budget, self._room
        return frozen

    def keep_reference_resident(self) -> None:
        if not self.resident:
            self.resident = [self.frozen_start()]
            self._choose_budget()

    def at_start(self) -> TrainableModel:
        return self.frozen_start() if self.trained() else self


def _checksum(weight: Tensor) -> int:
    """Of the sums of the weight's bits along its rows and its columns, which the device adds up at memory speed."""
    values = torch.atleast_2d(local_shard(weight.detach())).flatten(0, -2)
    bits = values.view(torch.int32 if values.element_size() == 4 else torch.int16)
    return zlib.crc32(torch.cat([bits.sum(axis, dtype=bits.dtype) for axis in (0, 1)]).cpu().numpy().tobytes())


def _checkpointed(block: nn.Module, forward: Any, *arguments: Any, **keywords: Any) -> Any:
    weights = parameter_places(block)  # the second pass needs the same cast copies, even after their block has ended

    def run(*arguments: Any) -> Any:
        with filled(weights):
            return forward(*arguments, **keywords)

    return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False)
