"""A whole run, for the command line and for Python: build, reference, fit, export, accuracy and report."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from cgpo_lightning.datamodule import CGPODataModule
from cgpo_lightning.errors import require
from cgpo_lightning.log import log
from cgpo_lightning.models.memory import free_memory, release_memory
from cgpo_lightning.models.source import ModelSource, Placement
from cgpo_lightning.module import CGPOModule
from cgpo_lightning.report.page import report
from cgpo_lightning.run import Round, Run
from cgpo_lightning.storage.atomic import remove
from cgpo_lightning.training import accuracy
from cgpo_lightning.training.checkpoint_io import read_state_dict
from cgpo_lightning.training.checkpoints import read_meta
from cgpo_lightning.training.checks import check_trainer
from cgpo_lightning.training.defaults import settle_defaults
from cgpo_lightning.training.export import add_outcome_to_card, export_model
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
    savers = trainer.checkpoint_callbacks
    monitored = next((saver for saver in savers if isinstance(saver, ModelCheckpoint) and saver.monitor), None)
    module.keeps_best = not monitored
    while True:
        if data.round.count > 1:
            log.info("Round %d of %d", data.round.number + 1, data.round.count)
            trainer.fit_loop.max_epochs = (data.round.number + 1) * data.round.epochs
        trainer.fit(
            module, datamodule=data, ckpt_path=checkpoint
        )  # this builds the pairs and scores the reference first
        if data.round.is_last or trainer.should_stop:
            break
        checkpoint = None
        _start_next_round(module, data, trainer)
    _restore_best(module, data, monitored)
    module.export(data.run.model, replace=True)
    if not trainer.is_global_zero:
        return Result(data.run, None)
    by_accuracy = not monitored or (monitored.monitor, monitored.mode) == ("val/accuracy", "max")
    outcome = _outcome_of_export(module, data, trainer, by_accuracy) if data.validation_problems else None
    if outcome and not outcome["beats_start"]:
        log.info(
            "\nNo step beat the starting model on the validation problems, so this run gives no better model. "
            "The weights of step %d are in %s, for inspection.",
            outcome["step"],
            data.run.model,
        )
    else:
        log.info("\nModel: %s", data.run.model)
    report(str(data.run.folder))
    if outcome:
        add_outcome_to_card(data.run.model, outcome["text"])
    return Result(data.run, outcome)


def _start_next_round(module: CGPOModule, data: CGPODataModule, trainer: Trainer) -> None:
    """The trained weights sample the next round's pairs, and are its reference. Its optimizer starts afresh."""
    trainer.strategy.optimizers, trainer.strategy.lr_scheduler_configs = [], []
    sampler, ranks = data.run.folder / ".sampler", module.model.ranks
    export_model(module.model, module.record, sampler)
    release_memory()
    data.start_round(
        replace(data.round, number=data.round.number + 1, first_step=trainer.global_step), ModelSource(str(sampler))
    )
    _ = data.store
    ranks.gather(None)
    if ranks.rank == 0:
        remove(sampler)
    module.model.mark_start(anew=True)


def _restore_best(module: CGPOModule, data: CGPODataModule, monitored: ModelCheckpoint | None) -> None:
    """Put the best step's weights into the module: by the user's ModelCheckpoint, or else by accuracy."""
    path = None
    if monitored:
        path = Path(monitored.best_model_path) if monitored.best_model_path else None
    elif data.run.step_results():
        path = data.run.best_checkpoints().get(accuracy.most_accurate_step(data.run))
    if path := module.model.ranks.first(path):
        module.load_state_dict(read_state_dict(path, module), strict=bool(module.strict_loading))
        module.record["step"] = read_meta(path)["cgpo"]["step"]
        log.info("Exporting the weights of step %d, which was the best.", module.record["step"])


def find_checkpoint(
    module: CGPOModule, data: CGPODataModule, trainer: Trainer, ckpt_path: str | Path | None, *, training: bool
) -> Path | None:
    """Find the checkpoint, point the data module at its run, and refuse a changed option before anything is loaded."""
    module.trainer = trainer
    settle_defaults(trainer, module, data, rounds=True)
    if data.options.rounds > data.round.count:
        data.start_round(Round(count=data.options.rounds, epochs=trainer.max_epochs or 0))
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
        data.start_round(Round(**record["round"]))
        log.info("Going on from %s." if training else "Validating %s.", path)
    return path


def _outcome_of_export(module: CGPOModule, data: CGPODataModule, trainer: Trainer, by_accuracy: bool) -> dict[str, Any]:
    """A step's accuracy in training is the export's too, unless adapters were merged into it."""
    run, device = data.run, trainer.strategy.root_device
    final = run.results(f"step-{module.record['step']}")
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
    return accuracy.conclude(run, final, module.record["step"], chosen_by_accuracy=by_accuracy)
