"""The run's metrics.csv, and the figures of speed and memory."""

import math
import time
from typing import Any

import torch
from lightning.pytorch import Callback

from cgpo_lightning.errors import require
from cgpo_lightning.models.memory import peak_memory_gib
from cgpo_lightning.run import METRIC_COLUMNS


def record_metrics(trainer: Any, metrics: dict[str, float], step: int | None = None, to_loggers: bool = False) -> None:
    """Add a row to metrics.csv. `to_loggers` is for hooks in which the module's `log` is not allowed."""
    data, step = trainer.datamodule, trainer.global_step if step is None else step
    if trainer.is_global_zero:
        epoch, _ = data.round.position(max(0, step - 1), data.order.steps_per_epoch)
        data.run.append_metrics({"step": step, "epoch": epoch, **metrics})
    for logger in trainer.loggers if to_loggers else ():
        logger.log_metrics(metrics, step)


class Metrics(Callback):
    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._start, self._rate = time.perf_counter(), float(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        metrics = _logged(trainer, [*METRIC_COLUMNS, "train/tokens"], "train/")
        require(
            math.isfinite(metrics.get("train/loss", 0) + metrics.get("train/grad_norm", 0)),
            f"The loss or gradient is not finite at step {trainer.global_step}. Lower model.learning_rate.",
        )
        seconds = time.perf_counter() - self._start
        added = {
            "train/learning_rate": self._rate,
            "train/pairs_per_second": len(batch.examples) / seconds,
            "train/tokens_per_second": metrics.get("train/tokens", 0) / seconds,
            "train/peak_memory_gib": peak_memory_gib(trainer.strategy.root_device),
        }
        pl_module.log_dict(added)
        record_metrics(trainer, {name: value for name, value in (metrics | added).items() if not math.isnan(value)})

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            record_metrics(trainer, _logged(trainer, METRIC_COLUMNS, "val/"))


def _logged(trainer: Any, names: list[str], prefix: str) -> dict[str, float]:
    """Read from the device all at once, since each read makes the host wait for it."""
    found = {
        name: value for name, value in trainer.callback_metrics.items() if name in names and name.startswith(prefix)
    }
    return dict(zip(found, torch.stack(list(found.values())).tolist(), strict=True)) if found else {}
