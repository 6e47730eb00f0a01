"""A whole run, for the command line and for Python: build, reference, fit, export, accuracy and report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from cgpo_lightning.datamodule import CGPODataModule
from cgpo_lightning.errors import require
from cgpo_lightning.log import log
from cgpo_lightning.models.memory import free_memory, release_memory
from cgpo_lightning.models.source import ModelSource, Placement
from cgpo_lightning.module import CGPOModule
from cgpo_lightning.report.page import report
from cgpo_lightning.run import Run
from cgpo_lightning.training import accuracy
from cgpo_lightning.training.checkpoints import read_meta
from cgpo_lightning.training.checks import check_trainer
from cgpo_lightning.training.export import add_outcome_to_card
from cgpo_lightning.training.ranks import Ranks
from cgpo_lightning.training.record import newest_checkpoint, require_same_options, run_of, training_options


@dataclass(frozen=True)
class Result:
    run: Run
    """`run.model` is the export, and `run.report` the page."""
    outcome: dict[str, Any] | None
    """As in outcome.json. It is None without validation problems, and on every rank but the first."""


def fit(module: CGPOModule, data: CGPODataModule, trainer: Trainer, ckpt_path: str | Path | None = None) -> Result:
    """Do all that `cgpo fit` does. `ckpt_path` is a checkpoint, or "last" for the newest one with these options."""
    check_trainer(trainer)
    checkpoint = find_checkpoint(module, data, trainer, ckpt_path, training=True)
    trainer.fit(module, datamodule=data, ckpt_path=checkpoint)  # this builds the pairs and scores the reference first
    module.export(data.run.model, replace=True)
    if not trainer.is_global_zero:
        return Result(data.run, None)
    outcome = _outcome_of_export(module, data, trainer) if data.validation_problems else None
    log.info("\nModel: %s", data.run.model)
    report(str(data.run.folder))
    if outcome:
        add_outcome_to_card(data.run.model, outcome["text"])
    return Result(data.run, outcome)


def find_checkpoint(
    module: CGPOModule, data: CGPODataModule, trainer: Trainer, ckpt_path: str | Path | None, *, training: bool
) -> Path | None:
    """Find the checkpoint, point the data module at its run, and refuse a changed option before anything is loaded."""
    module.trainer = trainer  # which settles the number of epochs
    path = Path(ckpt_path).expanduser() if ckpt_path else None
    if ckpt_path == "last":
        root = Path(trainer.default_root_dir)
        path = newest_checkpoint(root, training_options(trainer, module, data), module.source.name)
        if not path:
            missing = f"No run under {root} has this config and a checkpoint"
            require(training, f"{missing}. Name a checkpoint's folder as --ckpt_path.")
            log.info("%s: starting afresh.", missing)
    if path:
        record, name = read_meta(path)["cgpo"], module.source.name
        # A hub model may have had commits since, so the run's own is taken.
        module.source = data.source = ModelSource(
            name, revision=record["revision"] if name == record["policy"] else None
        )
        require_same_options(record["options"], training_options(trainer, module, data), path, training=training)
        data.run_dir = str(run_of(path, record))
        log.info("Going on from %s." if training else "Validating %s.", path)
    return path


def _outcome_of_export(module: CGPOModule, data: CGPODataModule, trainer: Trainer) -> dict[str, Any]:
    """The last accuracy of training is the export's too, unless adapters were merged into it."""
    run, device = data.run, trainer.strategy.root_device
    final = run.results(f"step-{trainer.global_step}")
    if module.options.lora_rank or not final.exists():
        trainer.strategy.optimizers = []
        release_memory()
        size = sum(file.stat().st_size for file in run.model.glob("*.safetensors"))
        fits = 1.2 * size < free_memory(device)
        if fits or not final.exists():
            final, source = run.results("after"), ModelSource(str(run.model))
            responder = data.responder(Placement(device, source.config.dtype, spread=not fits), source)
            accuracy.measure(responder, data.validation_problems, data.options.max_new_tokens, Ranks(device), final)
        else:
            log.info("The merged model does not fit this device, so the final accuracy is that of the adapters.")
    return accuracy.conclude(run, final)
