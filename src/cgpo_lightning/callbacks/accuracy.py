"""Accuracy on the validation problems: before training, at each validation, and at the end."""

from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from cgpo_lightning.callbacks.metrics import record_metrics
from cgpo_lightning.storage.atomic import remove
from cgpo_lightning.training import accuracy
from cgpo_lightning.training.model import TrainableModel


class ValidationAccuracy(Callback):
    _measured: dict[str, int] | None = None
    """The checksums of the weights that were measured last."""

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        data, model = trainer.datamodule, pl_module.model
        if data.validation_problems and not model.ranks.first(data.run.results("before").exists()):
            before = self._measure(trainer, model.at_start(), "before")
            record_metrics(trainer, before, step=0, to_loggers=True)

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """Measured here, since WeightAveraging takes its weights out again when the validation ends."""
        if trainer.datamodule.validation_problems and not trainer.sanity_checking:
            name = f"step-{trainer.global_step}" if trainer.state.fn == "fit" else None
            for key, value in self._measure(trainer, pl_module.model, name).items():
                pl_module.log(key, value, prog_bar=key == "val/accuracy", batch_size=1, reduce_fx="max", sync_dist=True)
            if name:
                _keep_if_best(trainer, pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        data, model, name = trainer.datamodule, pl_module.model, f"step-{trainer.global_step}"
        if not data.validation_problems or not (data.round.is_last or trainer.should_stop):
            return
        stale = not data.run.results(name).exists() or self._measured not in (None, model.checksums())
        if model.ranks.any(stale):
            record_metrics(trainer, self._measure(trainer, model, name), to_loggers=True)
            _keep_if_best(trainer, pl_module)
        if trainer.is_global_zero:
            accuracy.conclude(data.run, data.run.results(name), trainer.global_step)

    def _measure(self, trainer: Any, model: TrainableModel, name: str | None) -> dict[str, float]:
        data, self._measured = trainer.datamodule, model.checksums()
        model.zero_grad()  # the last step's gradients would take the memory that decoding needs
        responder, output = data.responder(model.placement), data.run.results(name) if name else None
        problems, limit = data.validation_problems, data.options.max_new_tokens
        when = "before training" if name == "before" else f"at step {trainer.global_step}" if name else "now"
        return accuracy.measure(responder, problems, limit, model.ranks, output, when, model)


def monitored_checkpoint(trainer: Any) -> ModelCheckpoint | None:
    """The user's own callback that picks the best step, if there is one."""
    return next((c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint) and c.monitor), None)


def _keep_if_best(trainer: Any, module: Any) -> None:
    data, step = trainer.datamodule, trainer.global_step
    if not module.in_pipeline or monitored_checkpoint(trainer):
        return
    if module.model.ranks.first(trainer.is_global_zero and accuracy.most_accurate_step(data.run) == step):
        earlier = {number: path for number, path in data.run.best_checkpoints().items() if number != step}
        trainer.save_checkpoint(data.run.best / data.run.checkpoint(step).name, weights_only=True)
        # A run that resumes from before this step still needs the one that was best then.
        for number in list(earlier)[:-1] if trainer.is_global_zero else ():
            remove(earlier[number])
