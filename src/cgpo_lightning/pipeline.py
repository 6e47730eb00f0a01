"""A whole run, for the command line and for Python: one `trainer.fit`, and then the export, accuracy and report."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from cgpo_lightning.callbacks.accuracy import monitored_checkpoint
from cgpo_lightning.callbacks.checkpoint_io import read_state_dict
from cgpo_lightning.callbacks.checks import check_trainer
from cgpo_lightning.checkpoints import read_meta, require_intact
from cgpo_lightning.datamodule import CGPODataModule
from cgpo_lightning.errors import require
from cgpo_lightning.evaluation.verdict import read_outcome
from cgpo_lightning.export.card import add_outcome_to_card
from cgpo_lightning.log import log
from cgpo_lightning.models.source import RECIPE_FILE, ModelSource
from cgpo_lightning.module import CGPOModule
from cgpo_lightning.progress import set_outline
from cgpo_lightning.report.page import report
from cgpo_lightning.run import Run
from cgpo_lightning.runs import accuracy
from cgpo_lightning.runs.outcome import loads_the_export, outcome_of_export
from cgpo_lightning.runs.record import newest_checkpoint, out_of_time, require_same_options, run_of, training_options
from cgpo_lightning.runs.state import RunState
from cgpo_lightning.settings import Settings
from cgpo_lightning.stopping import stop_if_signalled
from cgpo_lightning.storage.atomic import remove


@dataclass(frozen=True)
class Result:
    run: Run
    """`run.model` is the export, and `run.report` the page."""
    outcome: dict[str, Any] | None
    """As in outcome.json. It is None without held-out problems, and on every rank but the first."""
    finished_before: bool = False
    """Whether `ckpt_path` named a finished run, so that nothing was loaded or written."""


def fit(module: CGPOModule, data: CGPODataModule, trainer: Trainer, ckpt_path: str | Path | None = None) -> Result:
    """Do all that `cgpo fit` does. `ckpt_path` is a checkpoint, or "last" for the newest one with these options."""
    check_trainer(trainer)
    checkpoint = find_checkpoint(module, data, trainer, ckpt_path, training=True)
    meta = read_meta(checkpoint) if checkpoint else {}
    if meta and _is_finished(run := Run(Path(str(data.run_dir))), module.resolve(data, trainer), meta):
        accuracy.require_same_problems(run, data.corpus.validation_problems)
        log.info("This run is already finished, and nothing was changed.\nIts folder: %s", run.folder)
        outcome = run.outcome.exists() and json.loads(run.outcome.read_bytes()) | read_outcome(run).record()
        return Result(run, outcome or None, finished_before=True)
    if checkpoint:
        log.info("Going on from %s.", checkpoint)
    data.delivers = True
    try:
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint)
        stop_if_signalled()
        _restore_best(module, data.state, checkpoint if meta.get("global_step") == trainer.global_step else None)
        result = _deliver(module, data.state)
        data.state.unlock()
        return result
    except BaseException as error:
        data.on_exception(error)  # Lightning calls this only for what happens inside `trainer.fit`
        raise
    finally:
        data.delivers = False
        set_outline(())


def find_checkpoint(
    module: CGPOModule, data: CGPODataModule, trainer: Trainer, ckpt_path: str | Path | None, *, training: bool
) -> Path | None:
    """Find the checkpoint, point the data module at its run, and refuse a changed option before anything is loaded."""

    def options_after(record: dict[str, Any]) -> dict[str, Any]:
        return training_options(module.resolve(data, trainer, record), data.corpus, trainer, module, data)

    path, data.resumed = Path(ckpt_path).expanduser() if ckpt_path else None, None
    if ckpt_path == "last":
        root = Path(trainer.default_root_dir)
        path = newest_checkpoint(root, options_after, module.source.name)
        if not path:
            missing = f"No run under {root} has this config and a checkpoint"
            require(training, f"{missing}. Name a checkpoint's folder as --ckpt_path.")
            log.info("%s: starting afresh.", missing)
    if not path:
        return None
    require_intact(path)
    meta = read_meta(path)
    record, source = meta["cgpo"], module.source
    if source.name == record["policy"] and not source.requested:  # a hub model may have had commits since
        pinned = ModelSource(source.name, revision=record["revision"], trust_remote_code=source.trust_remote_code)
        module.source = data.corpus.source = pinned
    require_same_options(record["options"], options_after(record), path, training=training)
    settings = module.resolve(data, trainer, record)
    epochs = meta["loops"]["fit_loop"]["epoch_progress"]["total"]["ready"]
    past_the_end = 0 < settings.max_steps < meta["global_step"] or 0 < settings.epochs * settings.data.rounds < epochs
    require(
        not (training and past_the_end),
        f"{path} is past the end that trainer.max_steps or trainer.max_epochs sets. Raise it, or start anew.",
    )
    data.run_dir, data.resumed = str(run_of(path, record).folder), record
    return path


def _is_finished(run: Run, settings: Settings, meta: dict[str, Any]) -> bool:
    """Whether the run has its export and its report, from training that went as far as these settings would."""
    if not ((run.model / RECIPE_FILE).exists() and run.report.exists()):
        return False
    step, notes = meta["global_step"], run.notes()
    if "finished" not in notes:  # version 1 made no note, and always exported the last step
        notes = {"finished": json.loads((run.model / RECIPE_FILE).read_bytes())["step"]}
    epochs = meta["loops"]["fit_loop"]["epoch_progress"]["total"]["completed"]
    at_the_end = settings.max_steps == step or settings.epochs * settings.data.rounds == epochs
    return notes["finished"] == step and (at_the_end or notes.get("stopped_early", False))


def _restore_best(module: CGPOModule, state: RunState, resumed: Path | None) -> None:
    """Put the best step's weights into the module: by the user's ModelCheckpoint, or else by accuracy."""
    log.info("\nTraining is done. The model and the report are written next.")
    path = None
    if monitored := monitored_checkpoint(module.trainer):
        path = Path(monitored.best_model_path) if monitored.best_model_path else None
    elif state.run.step_results():
        path = state.run.best_checkpoints().get(accuracy.most_accurate_step(state.run))
    # `resumed` is a checkpoint that left no step to train, so WeightAveraging never put in the average that it holds.
    if path := state.ranks.first(path or resumed):
        module.load_state_dict(read_state_dict(path, module, module.model), strict=bool(module.strict_loading))
        module.model.record["step"] = read_meta(path)["cgpo"]["step"]
        log.info("Exporting the weights of step %d.", module.model.record["step"])


def _deliver(module: CGPOModule, state: RunState) -> Result:
    run, trainer, step = state.run, module.trainer, module.model.record["step"]
    module.export(run.model, replace=True)
    if not trainer.is_global_zero:
        return Result(run, None)
    remove(run.sampler)
    if loads_the_export(state):
        trainer.strategy.optimizers = []
    monitored = monitored_checkpoint(trainer)
    picked = bool(run.step_results()) and (not monitored or monitored.monitor == "val/accuracy")
    outcome = outcome_of_export(state, picked=picked)
    record = accuracy.write_outcome(run, outcome, step) if outcome else None
    if outcome and not outcome.beats_start:
        log.info("\nThis run has not shown a better model. The weights of step %d are in %s.", step, run.model)
    else:
        log.info("\nModel: %s", run.model)
    report(str(run.folder))
    if outcome:
        add_outcome_to_card(run.model, str(outcome))
    # A run of one round that reached its limit can be made longer, and one that ran out of time can go on.
    for_good = (trainer.should_stop or state.rounds > 1) and not out_of_time(trainer)
    run.note(finished=trainer.global_step, stopped_early=for_good)
    return Result(run, record)
