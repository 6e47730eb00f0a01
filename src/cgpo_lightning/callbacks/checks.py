"""Refusing, by name and before any work, what cannot be honoured."""

import os
from typing import TYPE_CHECKING

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from torch.optim.lr_scheduler import OneCycleLR

from cgpo_lightning.callbacks.checkpoint_io import FolderCheckpointIO
from cgpo_lightning.datamodule import CGPODataModule
from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.models.devices import host_memory, missing_compiler
from cgpo_lightning.models.memory import free_memory
from cgpo_lightning.runs.fitting import Fit, longest_pair, require_room_to_build
from cgpo_lightning.runs.loop import is_trial
from cgpo_lightning.runs.record import callbacks_of
from cgpo_lightning.runs.state import RunState
from cgpo_lightning.settings import Settings
from cgpo_lightning.training.optimizers import optimizer_package
from cgpo_lightning.training.options import ModelOptions
from cgpo_lightning.training.strategy import CGPOStrategy, compute_dtype

if TYPE_CHECKING:
    from cgpo_lightning.module import CGPOModule


def check_trainer(trainer: Trainer) -> None:
    """Refuse, by name, what cannot be honoured."""
    compute_dtype(trainer.precision)
    require(
        isinstance(trainer.strategy, CGPOStrategy | DDPStrategy | SingleDeviceStrategy)
        and "DeepSpeed" not in type(trainer.strategy).__name__,
        f"trainer.strategy={type(trainer.strategy).__name__} is not supported. To shard, use "
        "cgpo_lightning.CGPOStrategy (FSDP2; `fsdp` on the command line); else use ddp.",
    )
    require(
        trainer.strategy.root_device.type in ("cpu", "cuda"),
        f"trainer.accelerator={trainer.strategy.root_device.type} is not supported: use cuda or cpu.",
    )
    require(
        trainer.accumulate_grad_batches == 1,
        f"trainer.accumulate_grad_batches={trainer.accumulate_grad_batches} is not supported: set data.pairs_per_step, "
        "and a step is split into micro-batches that fit.",
    )
    cluster, wanted = getattr(trainer.strategy, "cluster_environment", None), trainer.num_devices * trainer.num_nodes
    require(
        not isinstance(cluster, SLURMEnvironment) or cluster.world_size() == wanted,
        f"SLURM started {os.environ.get('SLURM_NTASKS')} tasks for {wanted} devices. Start one task for each device, "
        "or set trainer.devices and trainer.num_nodes to match. `cgpo fit` can also run as one task on each node.",
    )
    require(not vars(trainer).get("overfit_batches"), "trainer.overfit_batches is not supported: give fewer problems.")
    require(
        is_trial(trainer) or (isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1),
        "trainer.limit_train_batches is not supported: use trainer.max_steps, or give fewer problems.",
    )
    require(
        not isinstance(trainer.strategy.launcher, _MultiProcessingLauncher),
        "trainer.strategy=ddp_notebook, ddp_fork and ddp_spawn are not supported, since the trained run would stay "
        "behind in their worker processes. In a notebook, use devices=1; for several devices, run a script with ddp.",
    )
    require(
        type(trainer.strategy.checkpoint_io) in (TorchCheckpointIO, FolderCheckpointIO),
        f"The plugin {type(trainer.strategy.checkpoint_io).__name__} is not supported: checkpoints are folders of "
        "shards, which this package writes itself. Leave the plugin out.",
    )
    for callback in callbacks_of(trainer):
        require(
            not isinstance(callback, GradientAccumulationScheduler | StochasticWeightAveraging),
            f"{type(callback).__name__} is not supported. For a step's size, set data.pairs_per_step; for averaging, "
            "use WeightAveraging.",
        )


def check_setup(trainer: Trainer, module: CGPOModule, data: CGPODataModule, settings: Settings) -> None:
    options, sharded = module.options, isinstance(trainer.strategy, CGPOStrategy)
    _require_compiler(trainer.strategy.root_device, options, optimizer_package(options, sharded=sharded))
    require(module.automatic_optimization, "automatic_optimization=False is not supported. Override training_step.")
    policies = {(s.name, s.requested, s.trust_remote_code) for s in (module.source, data.corpus.source)}
    require(len(policies) == 1, "Give CGPOModule and CGPODataModule the same policy, and the same trust_remote_code.")
    require(not data.corpus.options.spread, "data.spread is for `build`. Run that first, then fit with data.pairs.")
    require(
        not settings.data.test_problems or data.delivers or trainer.state.fn != "fit",
        "data.test_problems is measured on the export. Call cgpo_lightning.fit, which writes one.",
    )
    stored = module.source.stored_quantization
    remedy = f"Set model.quantization={stored} and model.lora_rank, or name" if stored in ("4bit", "8bit") else "Name"
    require(
        stored in (None, options.quantization),
        f"{module.source.name} is stored in {stored}. {remedy} the model that it was quantized from.",
    )
    require(not (sharded and options.quantization), "model.quantization cannot be sharded: use trainer.strategy=ddp.")
    require(
        not options.stochastic or compute_dtype(trainer.precision) == torch.bfloat16,
        f"model.optimizer={options.optimizer} needs trainer.precision=bf16-mixed.",
    )
    require(
        not any(isinstance(callback, WeightAveraging) for callback in callbacks_of(trainer))
        or not (sharded or options.quantization or options.stochastic),
        "WeightAveraging needs whole fp32 weights. It works with neither FSDP, quantization nor stochastic rounding.",
    )
    if settings.data.rounds > 1 and isinstance(trainer.val_check_interval, int):
        require(
            trainer.check_val_every_n_epoch in (None, 1),
            "trainer.val_check_interval counts steps across the rounds. Leave trainer.check_val_every_n_epoch unset.",
        )


def check_scheduler(trainer: Trainer, state: RunState) -> None:
    for config in trainer.lr_scheduler_configs if state.rounds > 1 else ():
        require(
            not isinstance(config.scheduler, OneCycleLR) or 0 < trainer.max_steps <= config.scheduler.total_steps,
            "The number of steps in a run of several rounds is not known ahead. For OneCycleLR, set "
            "trainer.max_steps, and give the scheduler total_steps=self.trainer.max_steps.",
        )


def check_memory(trainer: Trainer, state: RunState, *, builds: bool) -> None:
    """Refuse a job that cannot fit."""
    ranks, itemsize = state.ranks, compute_dtype(trainer.precision).itemsize
    on_gpu = ranks.device.type == "cuda"
    free = min(ranks.gather(free_memory(ranks.device) if on_gpu else host_memory() / trainer.num_devices))
    if trainer.state.fn == "fit":
        sharded = isinstance(trainer.strategy, CGPOStrategy)
        longest = int(state.store.sizes.max()) if state.is_open else longest_pair(state.corpus) if builds else 0
        Fit.of(state.corpus.source, state.settings.model, longest, itemsize, free, ranks.size, sharded).require()
    if builds:
        require_room_to_build(state.corpus, itemsize, free)


def _require_compiler(device: torch.device, options: ModelOptions, package: str) -> None:
    if (options.compiles_on(device.type) or package == "torchao") and (missing := missing_compiler(device)):
        require(
            package != "torchao", f"model.optimizer={options.optimizer} compiles its update, which needs {missing}."
        )
        raise CGPOError(f"Compiling the model needs {missing}. Or set model.compile=false.")
