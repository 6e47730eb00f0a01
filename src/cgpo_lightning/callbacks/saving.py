"""When checkpoints are written: periodically, at the end, and when the job is told to stop."""

import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, WeightAveraging

from cgpo_lightning.datamodule import state_of
from cgpo_lightning.errors import require
from cgpo_lightning.log import log
from cgpo_lightning.runs.record import callbacks_of
from cgpo_lightning.stopping import exit_for, listen, signals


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
        self._saved_step = 0
        self._saved_at = 0.0
        self._due = self._stopping = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        if state_of(trainer).validating:  # the step may be saved again, once that is made up
            self._saved_step = -1
        # Lightning's handlers run collectives from inside the signal, which hangs. It restores the earlier ones.
        listen()
        signals.deferred = True

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Only now is the last step's validation over. A run that resumed from before it would skip it."""
        signals.deferred = True
        self._act(trainer, self._stopping)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        state, step = state_of(trainer), trainer.global_step
        overdue = state.ranks.any(time.monotonic() - self._saved_at > 60 * self.every_minutes)
        self._stopping = _signalled(trainer)
        self._due = overdue or (step % self.every_n_steps if self.every_n_steps else state.position(step)[1]) == 0

    def on_validation_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        """A signal cuts the accuracy's measurement short. The checkpoint says that this validation is still to do."""
        state = state_of(trainer)
        if trainer.state.fn == "fit" and signals.deferred and _signalled(trainer):
            for callback in callbacks_of(trainer):
                if isinstance(callback, WeightAveraging):  # it has put the average in the place of the weights
                    callback.on_validation_epoch_end(trainer, pl_module)
            state.validating, self._saved_step = True, -1
            self._act(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A round's end is always saved, so that a signal can stop the growing of the next one at once."""
        state = state_of(trainer)
        grows = trainer.global_step >= state.steps.stop and not (
            state.is_over(trainer.global_step) or trainer.should_stop
        )
        self._due |= grows
        self._act(trainer)
        signals.deferred = not grows

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._due = True
        self._act(trainer)
        signals.deferred = False

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        signals.reset()

    def _act(self, trainer: Trainer, stopping: bool | None = None) -> None:
        """Save if that is due. Then, if `stopping` or else if a signal has come by now, save and exit."""
        state = state_of(trainer)
        if self._due:
            self._save(trainer)
        self._due = self._stopping = False
        if _signalled(trainer) if stopping is None else stopping:
            self._save(trainer)
            state.validating = False
            step = trainer.global_step
            log.warning("Stopped at step %d, which is saved. The same command with --ckpt_path=last goes on.", step)
            raise exit_for(max(state.ranks.gather(signals.received)), first_rank=trainer.is_global_zero)

    def _save(self, trainer: Trainer) -> None:
        if trainer.global_step == self._saved_step:
            return
        run = state_of(trainer).run
        path = run.checkpoint(trainer.global_step)
        trainer.save_checkpoint(path, weights_only=False)
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        if trainer.is_global_zero:
            steps = run.saved_checkpoints()
            for old in steps[: steps.index(path) + 1][: -self.keep]:
                trainer.strategy.remove_checkpoint(old)


def _signalled(trainer: Trainer) -> bool:
    return state_of(trainer).ranks.any(bool(signals.received))
