"""FSDP2 through Lightning, and the precision that a Trainer asks for."""

from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch import Tensor
from torch.distributed.tensor import DTensor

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

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        for weight in trainer.lightning_module.parameters():
            if type(weight) is torch.nn.Parameter:  # a subclass's own parameters start alike on all ranks
                torch.distributed.broadcast(weight.detach(), 0)

    def post_backward(self, closure_loss: Tensor) -> None:
        """FSDP averages the gradients that it shards. Those of a subclass's own parameters are averaged here."""
        assert self.model
        for weight in self.model.parameters():
            if weight.grad is not None and not isinstance(weight, DTensor):
                torch.distributed.all_reduce(weight.grad.div_(self.world_size))

    # Checkpoints go through the CheckpointIO, in one format for all strategies.
    restore_checkpoint_after_setup = False  # type: ignore[assignment]
    lightning_restore_optimizer = True  # type: ignore[assignment]
    load_checkpoint = Strategy.load_checkpoint  # type: ignore[assignment]
    lightning_module_state_dict = Strategy.lightning_module_state_dict
    load_model_state_dict = Strategy.load_model_state_dict
    optimizer_state = Strategy.optimizer_state
    load_optimizer_state_dict = Strategy.load_optimizer_state_dict

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self.checkpoint_io.save_checkpoint(checkpoint, self.broadcast(filepath))


def compute_dtype(precision: object) -> torch.dtype:
    require(
        str(precision) in ("32", "32-true", "bf16", "bf16-mixed"),
        f"trainer.precision={precision} is not supported: use bf16-mixed or 32-true. For bf16 weights, use bf16-mixed "
        "with model.optimizer=adamw_8bit_stochastic, whose updates do not round away.",
    )
    return torch.bfloat16 if str(precision).startswith("bf16") else torch.float32
