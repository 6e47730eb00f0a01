"""Accuracy on the validation problems: before training, at each validation, and at the end."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from cgpo_lightning.callbacks.metrics import record_metrics
from cgpo_lightning.datamodule import data_of, state_of
from cgpo_lightning.runs import accuracy
from cgpo_lightning.runs.live import LiveResponder
from cgpo_lightning.storage.atomic import remove
from cgpo_lightning.training.model import TrainableModel


class ValidationAccuracy(Callback):
    _measured: dict[str, int] | None = None
    """The checksums of the weights that were measured last."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = state_of(trainer)
        if state.held_out.validation and not state.ranks.first(state.run.results("before").exists()):
            record_metrics(trainer, self._measure(trainer, state.model.at_start(), "before"), step=0, to_loggers=True)
        if trainer.ckpt_path and state.is_over(state.model.record["step"]) and not state.validating:
            self.on_train_end(trainer, pl_module)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Measured here, since WeightAveraging takes its weights out again when the validation ends."""
        state = state_of(trainer)
        if state.held_out.validation and not trainer.sanity_checking:
            name = f"step-{trainer.global_step}" if trainer.state.fn == "fit" else None
            for key, value in self._measure(trainer, state.model, name).items():
                pl_module.log(key, value, prog_bar=key == "val/accuracy", batch_size=1, reduce_fx="max", sync_dist=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = state_of(trainer)
        if not state.held_out.validation:
            return
        step = state.model.record["step"]
        results = state.run.results(f"step-{step}")
        if state.ranks.any(not results.exists() or self._measured not in (None, state.model.checksums())):
            record_metrics(trainer, self._measure(trainer, state.model, results.stem), step, to_loggers=True)
        if trainer.is_global_zero and results.exists() and not data_of(trainer).delivers:
            accuracy.write_outcome(
                state.run, accuracy.conclude(state.run, state.held_out.validation, results, step), step
            )

    def _measure(self, trainer: Trainer, model: TrainableModel, name: str | None) -> dict[str, float]:
        """It gives nothing if a signal cut it short."""
        state, responder = state_of(trainer), LiveResponder(state_of(trainer).corpus, model)
        self._measured = responder.checksums[state.ranks.rank]
        output = state.run.results(name) if name else None
        when = "before training" if name == "before" else f"at {name.replace('-', ' ')}" if name else "now"
        problems, limit = state.held_out.validation, state.settings.data.max_new_tokens
        metrics = accuracy.measure(responder, problems, limit, state.ranks, output, when)
        if metrics and name not in (None, "before"):
            _keep_if_best(trainer)
        return metrics


def monitored_checkpoint(trainer: Trainer) -> ModelCheckpoint | None:
    """The user's own callback that picks the best step, if there is one."""
    return next((c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint) and c.monitor), None)


def _keep_if_best(trainer: Trainer) -> None:
    state = state_of(trainer)
    run, step = state.run, state.model.record["step"]
    if not data_of(trainer).delivers or monitored_checkpoint(trainer):
        return
    if state.ranks.first(trainer.is_global_zero and accuracy.most_accurate_step(run) == step):
        earlier = [path for number, path in run.best_checkpoints().items() if number != step]
        trainer.save_checkpoint(run.best / run.checkpoint(step).name, weights_only=True)
        # A run that resumes from before this step still needs the one that was best then.
        for path in earlier[:-1] if trainer.is_global_zero else ():
            remove(path)
