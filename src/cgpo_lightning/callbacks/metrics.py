"""The run's metrics.csv, and the figures of speed and memory."""

import math
import time
from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from cgpo_lightning.datamodule import state_of
from cgpo_lightning.errors import require
from cgpo_lightning.models.memory import peak_memory_gib
from cgpo_lightning.training.steps import Step


def record_metrics(trainer: Trainer, metrics: dict[str, float], step: int, to_loggers: bool = False) -> None:
    """Add a row to metrics.csv. `to_loggers` is for hooks in which the module's `log` is not allowed."""
    state = state_of(trainer)
    if trainer.is_global_zero and metrics:
        epoch, _ = state.position(max(state.steps.start, step - 1))
        state.run.append_metrics(metrics | {"step": step, "epoch": epoch})
    for logger in trainer.loggers if to_loggers and metrics else ():
        logger.log_metrics(metrics, step)


class Metrics(Callback):
    def __init__(self) -> None:
        self._of_validation: set[str] = set()
        """The names that were first logged in a validation. Lightning goes on showing their last values."""

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()
        self._rate = float(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Step, batch_idx: int
    ) -> None:
        metrics = _logged(trainer, trainer.callback_metrics.keys() - self._of_validation)
        require(
            math.isfinite(metrics.get("train/loss", 0) + metrics.get("train/grad_norm", 0)),
            f"The loss or gradient is not finite at step {trainer.global_step}. Lower model.learning_rate.",
        )
        seconds = time.perf_counter() - self._start
        added = {
            "train/learning_rate": self._rate,
            "train/pairs_per_second": len(batch.examples) / seconds,
            "train/tokens_per_second": metrics.pop("train/tokens", 0) / seconds,
            "train/peak_memory_gib": peak_memory_gib(trainer.strategy.root_device),
        }
        pl_module.log_dict(added)
        row = {name: value for name, value in (metrics | added).items() if not math.isnan(value)}
        record_metrics(trainer, row, trainer.global_step)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._of_training = trainer.callback_metrics.keys() - self._of_validation

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._of_validation |= trainer.callback_metrics.keys() - self._of_training
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            record_metrics(trainer, _logged(trainer, self._of_validation), trainer.global_step)


def _logged(trainer: Trainer, names: Iterable[str]) -> dict[str, float]:
    """Read from the device all at once, since each read makes the host wait for it."""
    device = trainer.strategy.root_device
    found = {name: value.to(device).reshape(()) for name, value in trainer.callback_metrics.items() if name in names}
    return dict(zip(found, torch.stack(list(found.values())).tolist(), strict=True)) if found else {}
