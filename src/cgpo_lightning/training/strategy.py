"""FSDP2 through Lightning, and the check of everything else that a Trainer can be told."""

from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy, Strategy

from cgpo_lightning.errors import require

TIMEOUT = timedelta(hours=2)  # ranks can finish a long accuracy measurement far apart


class CGPOStrategy(ModelParallelStrategy):
    def __init__(self, timeout: timedelta = TIMEOUT, process_group_backend: str | None = None) -> None:
        """Shards weights, gradients and optimizer state over all devices, with FSDP2. It runs on CPU ranks too.

        Args:
            timeout: How long a rank waits for the others in a collective.
            process_group_backend: By default NCCL on CUDA, and Gloo on CPUs.
        """
        super().__init__(tensor_parallel_size=1, process_group_backend=process_group_backend, timeout=timeout)

    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes  # the default would shard over nodes only
        super().setup_environment()

    # The module makes and restores the checkpoint's content, in one format for all strategies.
    restore_checkpoint_after_setup = False  # type: ignore[assignment]
    load_checkpoint = Strategy.load_checkpoint  # type: ignore[assignment]

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self.checkpoint_io.save_checkpoint(checkpoint, self.broadcast(filepath))


def compute_dtype(precision: object) -> torch.dtype:
    require(
        str(precision) in ("32", "32-true", "bf16", "bf16-mixed"),
        f"trainer.precision={precision} is not supported: use bf16-mixed or 32-true. For bf16 weights, use bf16-mixed "
        "with model.optimizer=adamw_8bit_stochastic, whose updates do not round away.",
    )
    return torch.bfloat16 if str(precision).startswith("bf16") else torch.float32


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
    require(not trainer.overfit_batches, "trainer.overfit_batches is not supported: give fewer problems.")
    require(
        trainer.fast_dev_run or (isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1),
        "trainer.limit_train_batches is not supported: use trainer.max_steps, or give fewer problems.",
    )
