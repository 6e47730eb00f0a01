"""When checkpoints are written: periodically, at the end, and when the job is told to stop."""

import os
import signal
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from cgpo_lightning.errors import require
from cgpo_lightning.log import log
from cgpo_lightning.stopping import exit_for, handle_signals
from cgpo_lightning.training.ranks import Ranks


class RunCheckpoint(Checkpoint):
    def __init__(self, every_n_steps: int | None = None, every_minutes: float = 30, keep: int = 2) -> None:
        """Saves into the run's folder. On Ctrl-C or SIGTERM it saves at the end of the step, and exits.

        Args:
            every_n_steps: Optimizer steps between checkpoints. By default, an epoch.
            every_minutes: Also save when this long has passed since the last checkpoint.
            keep: How many of the newest checkpoints stay.
        """
        for name, value in {"every_n_steps": every_n_steps, "every_minutes": every_minutes, "keep": keep}.items():
            require(value is None or value > 0, f"checkpoint.{name}={value} must be above 0.")
        self.every_n_steps, self.every_minutes, self.keep = every_n_steps, every_minutes, keep
        self._signal, self._saved_step, self._saved_at = 0, 0, 0.0
        self._due = self._stopping = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._signal, self._saved_step, self._saved_at = 0, trainer.global_step, time.monotonic()
        # Lightning's handlers run collectives from inside the signal, which hangs. It restores the earlier ones.
        handle_signals(self._note_signal)

    def _note_signal(self, number: int) -> None:
        if number == signal.SIGINT == self._signal:
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop without saving.\n")
        self._signal = number

    def on_train_batch_end(self, trainer: Any, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        ranks, step = Ranks.of(trainer), trainer.global_step
        overdue = ranks.any(time.monotonic() - self._saved_at > 60 * self.every_minutes)
        _, place = trainer.datamodule.round.position(step, trainer.num_training_batches)
        self._stopping = ranks.any(bool(self._signal))
        self._due = self._stopping or overdue or (step % self.every_n_steps if self.every_n_steps else place) == 0
        if not trainer.enable_validation:
            self._act(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stopping:  # the job may be killed before the validation ends. If it is not, this is saved again.
            self._save(trainer)
            self._saved_step = -1

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Only now is a step's validation over. A run that resumed from before it would skip it."""
        self._act(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._due, self._stopping = True, Ranks.of(trainer).any(bool(self._signal))
        self._act(trainer)

    def _act(self, trainer: Any) -> None:
        if self._due:
            self._save(trainer)
        stopping, self._due, self._stopping = self._stopping, False, False
        if stopping:
            ranks, step = Ranks.of(trainer), trainer.global_step
            log.warning("Stopped at step %d, which is saved. The same command with --ckpt_path=last goes on.", step)
            raise exit_for(max(ranks.gather(self._signal)), first_rank=ranks.rank == 0)

    def _save(self, trainer: Any) -> None:
        if trainer.global_step == self._saved_step:
            return
        run = trainer.datamodule.run
        path = run.checkpoint(trainer.global_step)
        trainer.save_checkpoint(path, weights_only=False)
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        if trainer.is_global_zero:
            steps = run.saved_checkpoints()
            for old in steps[: steps.index(path) + 1][: -self.keep]:
                trainer.strategy.remove_checkpoint(old)
