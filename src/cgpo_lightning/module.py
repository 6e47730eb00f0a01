"""The policy, its frozen reference, and the step that moves one away from the other."""

from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from cgpo_lightning import method
from cgpo_lightning.callbacks.accuracy import ValidationAccuracy
from cgpo_lightning.callbacks.checkpoint_io import read_state_dict
from cgpo_lightning.callbacks.metrics import Metrics
from cgpo_lightning.callbacks.run_folder import RunFolder
from cgpo_lightning.checkpoints import read_meta
from cgpo_lightning.datamodule import CGPODataModule, state_of
from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.export import model as export
from cgpo_lightning.log import log
from cgpo_lightning.models.memory import release_memory
from cgpo_lightning.models.source import ModelSource, Placement
from cgpo_lightning.runs.loop import given_epochs, is_trial, limit_epochs
from cgpo_lightning.runs.record import callbacks_of, chosen_by
from cgpo_lightning.settings import Settings, resolve
from cgpo_lightning.storage.tables import plain_value
from cgpo_lightning.training import gradients, optimizers
from cgpo_lightning.training.model import TrainableModel
from cgpo_lightning.training.options import ModelOptions
from cgpo_lightning.training.ranks import Ranks
from cgpo_lightning.training.scoring import run_step
from cgpo_lightning.training.steps import Step
from cgpo_lightning.training.strategy import compute_dtype


class CGPOModule(LightningModule):
    model: TrainableModel

    def __init__(self, policy: str, **options: Any) -> None:
        """Trains a Hugging Face model on a CGPODataModule's pairs.

        Args:
            policy: The model to train: a hub id or a folder.
        """
        super().__init__()
        self.save_hyperparameters(logger=False)  # a subclass's arguments too. A callback logs what is safe to share.
        ModelOptions(**options)
        unset = {field.name: field.default for field in fields(ModelOptions)}
        for name, value in {**self.hparams, "policy": str(policy), **unset, **options}.items():
            self.hparams.pop(name, None)
            with suppress(CGPOError):  # an object, such as a network, must be given again to load_from_checkpoint
                self.hparams[name] = plain_value(value, name)
        self.save_hyperparameters(dict(self.hparams), logger=False)
        self.source = ModelSource(str(policy), trust_remote_code=self.options.trust_remote_code)
        self.strict_loading = not self.options.quantization  # quantized weights are read from the source alone
        self._placement = Placement(torch.device("cpu"), torch.float32)

    @property
    def options(self) -> ModelOptions:
        """Read from `hparams`, which is where Lightning's Tuner changes them."""
        return ModelOptions(**{field.name: self.hparams[field.name] for field in fields(ModelOptions)})

    @property
    def schedule_steps(self) -> range:
        """The optimizer steps of the present round. Without rounds, all steps."""
        steps, limit = state_of(self.trainer).steps, self.trainer.max_steps
        return steps[: limit - steps.start] if limit > 0 else steps

    def resolve(self, data: CGPODataModule, trainer: Trainer, resumed: dict[str, Any] | None = None) -> Settings:
        """The settings of a run on this data. `resumed` is the record of a checkpoint to go on from."""
        resumed = resumed or data.resumed
        return resolve(
            data.corpus,
            self.hparams,
            max_epochs=given_epochs(trainer),
            max_steps=trainer.max_steps,
            one_round=is_trial(trainer),
            earlier=resumed and chosen_by(resumed),
        )

    def adopt(self, settings: Settings) -> None:
        self.hparams.update(asdict(settings.model))
        self.save_hyperparameters({}, logger=False)  # a callback logs them, less what is private

    def is_stock(self, method: str) -> bool:
        return getattr(type(self), method) is getattr(CGPOModule, method)

    def reads_reference(self, compared: bool) -> bool:
        """Whether `loss` reads the reference for a prefix that has, or lacks, both a chosen and a rejected branch."""
        return compared or not self.is_stock("loss")

    def loss(self, branches: method.Branches) -> Tensor:
        """The loss of each prefix in a micro-batch. Override this for another objective."""
        options = self.options
        preference = method.preference_loss(branches, beta=options.beta, label_smoothing=options.label_smoothing)
        return preference + options.nll_weight * method.likelihood_loss(branches)

    def training_step(self, step: Step, batch_idx: int = 0) -> Tensor:
        """The mean loss of a whole optimizer step, with the gradients of all its micro-batches."""
        several = self.model.ranks.size > 1
        while True:
            try:
                return gradients.as_one_loss(self, lambda: self._run(step, "train"), every_weight=several)
            except torch.OutOfMemoryError:  # other ranks would be left waiting, so only a single device tries again
                if several or not self.model.halve_budget(by_problem=step.by_problem):
                    raise
            release_memory()
            budget = self.model.token_budget(by_problem=step.by_problem)
            log.warning("Out of memory. The step is repeated with micro-batches of %d tokens.", budget)

    def validation_step(self, step: Step, batch_idx: int = 0) -> Tensor | None:
        return self._run(step, "val") if step.examples else None

    def _run(self, step: Step, stage: str) -> Tensor:
        metrics = run_step(step, self.model, self.loss, self.options.beta)
        for name, (mean, count) in metrics.items() if self._trainer else ():
            # A training metric is logged even with no values, or it would repeat its last one.
            if stage == "train" or (count and name != "tokens"):
                self.log(f"{stage}/{name}", mean, prog_bar=name == "loss", batch_size=count, sync_dist=stage == "val")
        return metrics["loss"][0]

    def configure_model(self) -> None:
        placement, ranks, mesh = self._placement, Ranks(self._placement.device), None
        if self._trainer:
            ranks, mesh = Ranks.of(self.trainer), self.device_mesh and self.device_mesh["data_parallel"]
            placement = Placement(ranks.device, compute_dtype(self.trainer.precision))
        if hasattr(self, "model"):
            self.model.move(placement, ranks, mesh)
        else:
            self.model = TrainableModel(self.source, self.options, placement, ranks, mesh)

    def configure_optimizers(self) -> Any:
        optimizer = optimizers.make_optimizer(self.parameters(), self.options)
        state = state_of(self.trainer)
        scheduler = optimizers.make_scheduler(
            optimizer, lambda n: state.learning_rate(n, self.options), self.global_step
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        weights, by_value = (w for g in optimizer.param_groups for w in g["params"]), gradient_clip_algorithm == "value"
        self.log("train/grad_norm", gradients.clip_gradients(weights, gradient_clip_val, by_value=by_value))

    def configure_callbacks(self) -> list[Callback]:
        return [RunFolder(self), Metrics(), ValidationAccuracy()]

    def setup(self, stage: str) -> None:
        require(
            any(isinstance(callback, RunFolder) for callback in callbacks_of(self.trainer)),
            "configure_callbacks must keep the callbacks of super().configure_callbacks(), and add to them.",
        )

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        """Lightning turns an unset `max_epochs` into 1,000 before it calls any hook, and the recipe must choose it."""
        if trainer and trainer.max_epochs is None:
            limit_epochs(trainer, -1)
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: str | torch.device = "cpu", **changes: Any
    ) -> Self:
        """A module with the checkpoint's options, less any `changes`, and its weights."""
        path = Path(checkpoint_path).expanduser()
        meta = read_meta(path)
        record = meta["cgpo"]
        module = cls(**meta["hyper_parameters"] | {"policy": record["policy"]} | changes)
        module.source = export.source_of(record, path, module.hparams["policy"])
        module._placement = Placement(torch.device(map_location), getattr(torch, record["dtype"]))
        module.configure_model()
        module.model.record = record
        checkpoint = meta | {"state_dict": read_state_dict(path, module, module.model)}
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict=bool(module.strict_loading))
        return module.to(map_location)

    def export(self, folder: str | Path, *, replace: bool = False) -> None:
        """Write the policy as a Hugging Face model, into a new folder. With several ranks, all must call it."""
        require(hasattr(self, "model") and self.model.record, "There is nothing to export yet: call fit first.")
        if not replace:
            export.require_free(Path(folder).expanduser())
        export.export_model(self.model, Path(folder).expanduser())
