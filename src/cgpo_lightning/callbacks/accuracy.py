"""Accuracy on the validation problems: before training, at each validation, and at the end."""

from typing import Any

from lightning.pytorch import Callback

from cgpo_lightning.callbacks.metrics import record_metrics
from cgpo_lightning.training import accuracy
from cgpo_lightning.training.model import TrainableModel


class ValidationAccuracy(Callback):
    _measured: dict[str, int] | None = None
    """The checksums of the weights that were measured last."""

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        data, model = trainer.datamodule, pl_module.model
        if data.validation_problems and not model.ranks.first(data.run.results("before").exists()):
            before = self._measure(trainer, model.at_start(), "before")
            record_metrics(trainer, {"val/accuracy": before}, step=0, to_loggers=True)

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """Measured here, since WeightAveraging takes its weights out again when the validation ends."""
        if trainer.datamodule.validation_problems and not trainer.sanity_checking:
            name = f"step-{trainer.global_step}" if trainer.state.fn == "fit" else None
            value = self._measure(trainer, pl_module.model, name)
            pl_module.log("val/accuracy", value, prog_bar=True, batch_size=1, reduce_fx="max", sync_dist=True)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        data, model, name = trainer.datamodule, pl_module.model, f"step-{trainer.global_step}"
        if not data.validation_problems:
            return
        stale = not data.run.results(name).exists() or self._measured not in (None, model.checksums())
        if model.ranks.any(stale):
            record_metrics(trainer, {"val/accuracy": self._measure(trainer, model, name)}, to_loggers=True)
        if trainer.is_global_zero:
            accuracy.conclude(data.run, data.run.results(name))

    def _measure(self, trainer: Any, model: TrainableModel, name: str | None) -> float:
        data, self._measured = trainer.datamodule, model.checksums()
        model.zero_grad()  # the last step's gradients would take the memory that decoding needs
        responder, output = data.responder(model.placement), data.run.results(name) if name else None
        problems, limit = data.validation_problems, data.options.max_new_tokens
        return accuracy.measure(responder, problems, limit, model.ranks, output, model)
