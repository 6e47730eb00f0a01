"""Refusing, by name and before any work, what cannot be honoured."""

import os
from typing import Any

import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher

from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.models.devices import host_memory, missing_compiler
from cgpo_lightning.models.memory import free_memory
from cgpo_lightning.training.checkpoint_io import FolderCheckpointIO
from cgpo_lightning.training.fitting import Fit, require_room_to_build
from cgpo_lightning.training.optimizers import optimizer_package
from cgpo_lightning.training.options import ModelOptions
from cgpo_lightning.training.ranks import Ranks
from cgpo_lightning.training.strategy import CGPOStrategy, compute_dtype


def check_trainer(trainer: Any) -> None:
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
    require(not trainer.overfit_batches, "trainer.overfit_batches is not supported: give fewer problems.")
    require(
        trainer.fast_dev_run or (isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1),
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
    for callback in trainer.callbacks:
        require(
            not isinstance(callback, GradientAccumulationScheduler | StochasticWeightAveraging),
            f"{type(callback).__name__} is not supported. For a step's size, set data.pairs_per_step; for averaging, "
            "use WeightAveraging.",
        )


def check_setup(trainer: Any, module: Any, data: Any) -> None:
    check_trainer(trainer)
    options, sharded = module.options, isinstance(trainer.strategy, CGPOStrategy)
    _require_compiler(trainer.strategy.root_device, options, optimizer_package(options, sharded=sharded))
    require(hasattr(type(data), "store"), "CGPOModule needs datamodule=CGPODataModule(...).")
    require(module.automatic_optimization, "automatic_optimization=False is not supported. Override training_step.")
    policies = {(source.name, source.requested, source.trust_remote_code) for source in (module.source, data.source)}
    require(len(policies) == 1, "Give CGPOModule and CGPODataModule the same policy, and the same trust_remote_code.")
    require(not data.options.spread, "data.spread is for `build`. Run that first, then fit with data.pairs.")
    require(not (sharded and options.quantization), "model.quantization cannot be sharded: use trainer.strategy=ddp.")
    require(
        not options.stochastic or compute_dtype(trainer.precision) == torch.bfloat16,
        f"model.optimizer={options.optimizer} needs trainer.precision=bf16-mixed.",
    )
    require(
        not any(isinstance(callback, WeightAveraging) for callback in trainer.callbacks)
        or not (sharded or options.quantization or options.stochastic),
        "WeightAveraging needs whole fp32 weights. It works with neither FSDP, quantization nor stochastic rounding.",
    )
    if trainer.state.fn == "fit":
        require(
            trainer.max_steps > 0 or trainer.max_epochs > 0,
            "The schedule needs an end: set trainer.max_epochs or trainer.max_steps above 0.",
        )
        require(
            not (data.would_sample and hasattr(module, "model") and module.model.trained()),
            "This module has been trained, but a new data module samples from the untrained weights. To sample from "
            "the trained ones, call module.export(FOLDER) and make a new module and data module on FOLDER.",
        )


def check_memory(trainer: Any, module: Any, data: Any) -> None:
    """Refuse a job that cannot fit. This is skipped once the weights are loaded, since they take what was free."""
    if hasattr(module, "model"):
        return
    ranks, itemsize = Ranks.of(trainer), compute_dtype(trainer.precision).itemsize
    on_gpu = ranks.device.type == "cuda"
    free = min(ranks.gather(free_memory(ranks.device) if on_gpu else host_memory() / trainer.num_devices))
    if trainer.state.fn == "fit":
        sharded = isinstance(trainer.strategy, CGPOStrategy)
        Fit.of(module, data, itemsize, free, ranks=ranks.size, sharded=sharded).require()
    if data.would_sample:
        require_room_to_build(data, itemsize, free)


def _require_compiler(device: torch.device, options: ModelOptions, package: str) -> None:
    if (options.compiles_on(device.type) or package == "torchao") and (missing := missing_compiler(device)):
        require(
            package != "torchao", f"model.optimizer={options.optimizer} compiles its update, which needs {missing}."
        )
        raise CGPOError(f"Compiling the model needs {missing}. Or set model.compile=false.")
