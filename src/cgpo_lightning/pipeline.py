"""A whole run, for the command line and for Python: build, reference, fit, export, accuracy and report."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer

from cgpo_lightning.callbacks.accuracy import monitored_checkpoint
from cgpo_lightning.datamodule import CGPODataModule
from cgpo_lightning.errors import require
from cgpo_lightning.log import log
from cgpo_lightning.models.memory import free_memory, release_memory
from cgpo_lightning.models.source import RECIPE_FILE, ModelSource, Placement
from cgpo_lightning.module import CGPOModule
from cgpo_lightning.pairs.files import NoPairs
from cgpo_lightning.progress import set_outline
from cgpo_lightning.report.page import report
from cgpo_lightning.run import Round, Run
from cgpo_lightning.storage.atomic import remove
from cgpo_lightning.training import accuracy
from cgpo_lightning.training.card import add_outcome_to_card
from cgpo_lightning.training.checkpoint_io import read_state_dict
from cgpo_lightning.training.checkpoints import read_meta, require_intact
from cgpo_lightning.training.checks import check_trainer
from cgpo_lightning.training.defaults import settle_defaults
from cgpo_lightning.training.export import export_model
from cgpo_lightning.training.export_weights import rounds_at_random
from cgpo_lightning.training.ranks import Ranks
from cgpo_lightning.training.record import newest_checkpoint, require_same_options, run_of, training_options


@dataclass(frozen=True)
class Result:
    run: Run
    """`run.model` is the export, and `run.report` the page."""
    outcome: dict[str, Any] | None
    """As in outcome.json. It is None without validation problems, and on every rank but the first."""
    finished_before: bool = False
    """Whether `ckpt_path` named a finished run, so that nothing was loaded or written."""


def fit(module: CGPOModule, data: CGPODataModule, trainer: Trainer, ckpt_path: str | Path | None = None) -> Result:
    """Do all that `cgpo fit` does. `ckpt_path` is a checkpoint, or "last" for the newest one with these options."""
    check_trainer(trainer)
    checkpoint = find_checkpoint(module, data, trainer, ckpt_path, training=True)
    meta = read_meta(checkpoint) if checkpoint else {}
    if meta and _is_finished(run := Run(Path(str(data.run_dir))), trainer, meta):
        accuracy.require_same_problems(run, data.validation_problems, regrade=False)
        log.info("This run is already finished, and nothing was changed.\nIts folder: %s", run.folder)
        return Result(run, json.loads(run.outcome.read_bytes()) if run.outcome.exists() else None, finished_before=True)
    module.in_pipeline = True
    try:
        ended_early = _train(module, data, trainer, checkpoint)
        untrained = meta.get("global_step") == trainer.global_step
        return _deliver(module, data, trainer, checkpoint if untrained else None, ended_early)
    except BaseException as error:
        if data.trainer:
            data.on_exception(error)  # Lightning calls this only for what happens inside `trainer.fit`
        raise
    finally:
        module.in_pipeline = False
        set_outline(())
        data.unlock_run()


def _is_finished(run: Run, trainer: Trainer, meta: dict[str, Any]) -> bool:
    """Whether the run has its export and its report, from training that went as far as this Trainer would."""
    if not ((run.model / RECIPE_FILE).exists() and run.report.exists()):
        return False
    step, part, notes = meta["global_step"], Round(**meta["cgpo"]["round"]), run.notes()
    if "finished" not in notes:  # version 1 made no note, and always exported the last step
        notes = {"finished": json.loads((run.model / RECIPE_FILE).read_bytes())["step"]}
    epochs, limit = meta["loops"]["fit_loop"]["epoch_progress"]["total"]["completed"], trainer.max_epochs or -1
    at_the_end = trainer.max_steps == step or limit * part.count == epochs
    return notes["finished"] == step and (at_the_end or notes.get("stopped_early", False))


def _train(module: CGPOModule, data: CGPODataModule, trainer: Trainer, checkpoint: Path | None) -> bool:
    """Returns whether the run ended before its last step, and would do so again."""
    if checkpoint:
        log.info("Going on from %s.", checkpoint)
    while True:
        if data.round.count > 1:
            trainer.fit_loop.max_epochs = (data.round.number + 1) * data.round.epochs
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint)  # first builds the pairs and scores the reference
        if data.round.is_last or trainer.should_stop:
            timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]
            return bool(trainer.should_stop) and all((timer.time_remaining() or 1) > 0 for timer in timers)
        checkpoint, finished = None, (data.round, data.store)
        try:
            _start_next_round(module, data, trainer)
        except NoPairs as error:
            log.warning("The rounds end here. %s", error)
            data.round, data.store = finished
            return True


def _deliver(
    module: CGPOModule, data: CGPODataModule, trainer: Trainer, resumed: Path | None, ended_early: bool
) -> Result:
    monitored = monitored_checkpoint(trainer)
    log.info("\nTraining is done. The model and the report are written next.")
    _restore_best(module, data, monitored, resumed)
    module.export(data.run.model, replace=True)
    if not trainer.is_global_zero:
        return Result(data.run, None)
    remove(data.run.sampler)
    by_accuracy = bool(data.run.step_results()) and (not monitored or monitored.monitor == "val/accuracy")
    if by_accuracy and not accuracy.is_most_accurate(data.run, module.record["step"]):
        by_accuracy = False
        log.info("Step %d was more accurate, but its weights were not kept.", accuracy.most_accurate_step(data.run))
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
    data.run.note(finished=trainer.global_step, stopped_early=ended_early)
    return Result(data.run, outcome)


def _start_next_round(module: CGPOModule, data: CGPODataModule, trainer: Trainer) -> None:
    """The trained weights sample the next round's pairs, and are its reference. Its optimizer starts afresh."""
    trainer.strategy.optimizers, trainer.strategy.lr_scheduler_configs = [], []
    sampler, ranks = data.run.sampler, module.model.ranks
    export_model(module.model, module.record, sampler)
    release_memory()
    data.start_round(
        replace(data.round, number=data.round.number + 1, first_step=trainer.global_step), _exported(sampler, module)
    )
    log.info("\nRound %d of %d", data.round.number + 1, data.round.count)
    _ = data.store
    ranks.gather(None)
    if ranks.rank == 0:
        remove(sampler)
    module.model.mark_start(anew=True)


def _restore_best(
    module: CGPOModule, data: CGPODataModule, monitored: ModelCheckpoint | None, resumed: Path | None
) -> None:
    """Put the best step's weights into the module: by the user's ModelCheckpoint, or else by accuracy."""
    path = None
    if monitored:
        path = Path(monitored.best_model_path) if monitored.best_model_path else None
    elif data.run.step_results():
        path = data.run.best_checkpoints().get(accuracy.most_accurate_step(data.run))
    # `resumed` is a checkpoint that left no step to train, so WeightAveraging never put in the average that it holds.
    if path := module.model.ranks.first(path or resumed):
        module.load_state_dict(read_state_dict(path, module), strict=bool(module.strict_loading))
        module.record["step"] = read_meta(path)["cgpo"]["step"]
        log.info("Exporting the weights of step %d.", module.record["step"])


def find_checkpoint(
    module: CGPOModule, data: CGPODataModule, trainer: Trainer, ckpt_path: str | Path | None, *, training: bool
) -> Path | None:
    """Find the checkpoint, point the data module at its run, and refuse a changed option before anything is loaded."""
    module.trainer = trainer
    if training and data.round.count > 1:  # the data module has been through another run's rounds
        data.start_round(Round())
        data.run_dir = None
        vars(data).pop("run", None)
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
        require_intact(path)
        meta = read_meta(path)
        record, name = meta["cgpo"], module.source.name
        # A hub model may have had commits since, so the run's own is taken.
        if name == record["policy"] and not module.source.requested:
            pinned = ModelSource(name, revision=record["revision"], trust_remote_code=module.source.trust_remote_code)
            module.source = data.source = pinned
        vars(data).pop("inputs", None)
        require_same_options(record["options"], training_options(trainer, module, data), path, training=training)
        epochs = meta["loops"]["fit_loop"]["epoch_progress"]["total"]["ready"]
        require(
            not training
            or not (
                0 < trainer.max_steps < meta["global_step"] or 0 < (trainer.max_epochs or 0) * data.round.count < epochs
            ),
            f"{path} is past the end that trainer.max_steps or trainer.max_epochs sets. Raise it, or start anew.",
        )
        data.run_dir = str(run_of(path, record))
        data.start_round(Round(**record["round"]))
    return path


def _outcome_of_export(module: CGPOModule, data: CGPODataModule, trainer: Trainer, by_accuracy: bool) -> dict[str, Any]:
    """A step's accuracy in training is the export's too, unless adapters were merged into it or it was rounded."""
    run, device = data.run, trainer.strategy.root_device
    final = run.results(f"step-{module.record['step']}")
    rounded = module.model.placement.dtype == torch.bfloat16 and rounds_at_random(module.record["options"])
    if module.options.lora_rank or rounded or not final.exists():
        trainer.strategy.optimizers = []
        release_memory()
        size = sum(file.stat().st_size for file in run.model.glob("*.safetensors"))
        fits = 1.2 * size < free_memory(device)
        if fits or not final.exists():
            final, source = run.results("after"), _exported(run.model, module)
            responder = data.responder(Placement(device, source.config.dtype, spread=not fits), source)
            problems, limit = data.validation_problems, data.options.max_new_tokens
            accuracy.measure(responder, problems, limit, Ranks(device), final, "of the export")
        else:
            log.info("The export does not fit this device, so the final accuracy is that of the weights in training.")
    return accuracy.conclude(run, final, module.record["step"], chosen_by_accuracy=by_accuracy)


def _exported(folder: Path, module: CGPOModule) -> ModelSource:
    return ModelSource(str(folder), trust_remote_code=module.source.trust_remote_code)
