"""When checkpoints are written: periodically, at the end, and when the job is told to stop."""

import os
import signal
import subprocess
import threading
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from cgpo_lightning.errors import require
from cgpo_lightning.log import log
from cgpo_lightning.training.ranks import Ranks


class RunCheckpoint(Checkpoint):
    def __init__(self, every_n_steps: int | None = None, every_minutes: float = 30, keep: int = 2) -> None:
        """Saves into the run's folder. On SIGTERM it saves at the next step boundary, and exits with code 143.

        Args:
            every_n_steps: Optimizer steps between checkpoints. By default, an epoch.
            every_minutes: Also save when this long has passed since the last checkpoint.
            keep: How many of the newest checkpoints stay.
        """
        for name, value in {"every_n_steps": every_n_steps, "every_minutes": every_minutes, "keep": keep}.items():
            require(value is None or value > 0, f"checkpoint.{name}={value} must be above 0.")
        self.every_n_steps, self.every_minutes, self.keep = every_n_steps, every_minutes, keep
        self._signal, self._saved_step, self._saved_at = 0, 0, 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        if threading.current_thread() is threading.main_thread():
            # Lightning's handlers run collectives from inside the signal, which hangs. It restores the earlier ones.
            for number in (signal.SIGTERM, signal.SIGUSR1):
                signal.signal(number, lambda received, _: setattr(self, "_signal", received))

    def on_train_batch_end(self, trainer: Any, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        ranks, step = Ranks.of(trainer), trainer.global_step
        stop = ranks.any(bool(self._signal))
        overdue = ranks.any(time.monotonic() - self._saved_at > 60 * self.every_minutes)
        _, place = trainer.datamodule.round.position(step, trainer.num_training_batches)
        if stop or overdue or (step % self.every_n_steps if self.every_n_steps else place) == 0:
            self._save(trainer)
        if stop:
            log.warning("Stopped at step %d, which is saved. The same command with --ckpt_path=last goes on.", step)
            if self._signal == signal.SIGUSR1 and trainer.is_global_zero and "SLURM_JOB_ID" in os.environ:
                subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=False)
            raise SystemExit(128 + signal.SIGTERM)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step != self._saved_step:
            self._save(trainer)

    def _save(self, trainer: Any) -> None:
        run = trainer.datamodule.run
        path = run.checkpoint(trainer.global_step)
        trainer.save_checkpoint(path, weights_only=False)
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        if trainer.is_global_zero:
            steps = run.saved_checkpoints()
            for old in steps[: steps.index(path) + 1][: -self.keep]:
                trainer.strategy.remove_checkpoint(old)
