"""Starting a run: its settings, the checks, its first round, and the reference's scores."""

import warnings
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from cgpo_lightning.callbacks.checkpoint_io import FolderCheckpointIO
from cgpo_lightning.callbacks.checks import check_memory, check_scheduler, check_setup, check_trainer
from cgpo_lightning.callbacks.terminal import announce
from cgpo_lightning.datamodule import data_of, state_of
from cgpo_lightning.errors import require
from cgpo_lightning.export.weights import require_exportable
from cgpo_lightning.log import log
from cgpo_lightning.models.source import Placement
from cgpo_lightning.progress import set_outline
from cgpo_lightning.run import Round
from cgpo_lightning.runs.accuracy import regrade, require_same_problems
from cgpo_lightning.runs.loop import limit_epochs
from cgpo_lightning.runs.record import run_record, training_options
from cgpo_lightning.runs.rounds import free_the_gpu
from cgpo_lightning.sharing import shareable
from cgpo_lightning.storage.atomic import remove
from cgpo_lightning.training.strategy import compute_dtype

if TYPE_CHECKING:
    from cgpo_lightning.module import CGPOModule


class RunFolder(Callback):
    def __init__(self, module: CGPOModule) -> None:
        self.module = module

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        module, data = self.module, data_of(trainer)
        check_trainer(trainer)
        settings = module.resolve(data, trainer)
        check_setup(trainer, module, data, settings)
        module.adopt(settings)
        state = data.start(settings, trainer)
        state.options = training_options(state.settings, data.corpus, trainer, module, data)
        state.learner = module
        announce(trainer, state, resumed=bool(data.run_dir))
        self._open(trainer)
        if stage == "fit":
            state.lock()
            require_same_problems(state.run, state.held_out.validation)
            if trainer.is_global_zero:
                regrade(state.run, state.held_out.validation, resumed=True)
        require(
            state.store.compared.all() or settings.model.nll_weight or not module.is_stock("loss"),
            "Some prefixes lack a chosen or a rejected branch, and the preference loss would ignore them. Set "
            "model.nll_weight, such as 1, to train on their chosen branches.",
        )
        if state.rounds > 1:
            trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]
            if isinstance(trainer.val_check_interval, int):  # then it counts steps across the rounds
                trainer.check_val_every_n_epoch = None
        limit_epochs(trainer, state.total_epochs)
        trainer.strategy.checkpoint_io = FolderCheckpointIO(trainer)
        trainer.validate_loop.inference_mode = False  # FSDP cannot gather into inference tensors
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")  # which is how dropout is off
        _redirect_checkpoints(trainer, None)

    def _open(self, trainer: Trainer) -> None:
        """The first round is made here, before the weights for training are loaded."""
        data, state = data_of(trainer), state_of(trainer)
        loaded = hasattr(self.module, "model")
        samples = not (state.is_open or data.run_dir or state.settings.data.pairs)
        require(
            not (samples and loaded and trainer.state.fn == "fit" and self.module.model.trained()),
            "This module has been trained, but a new data module samples from the untrained weights. To sample from "
            "the trained ones, call module.export(FOLDER) and make a new module and data module on FOLDER.",
        )
        free_the_gpu(state.settings.data, state.ranks)
        if not loaded:  # else the weights have taken what was free
            check_memory(trainer, state, builds=samples)
        if data.resumed:
            state.restore(Round(**data.resumed["round"]), state.run)
        elif not state.is_open:
            state.begin(Placement(state.ranks.device, compute_dtype(trainer.precision)), grow=not data.run_dir)
        if not loaded:
            check_memory(trainer, state, builds=False)  # now with the longest pair that there is

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, data, state = self.module, data_of(trainer), state_of(trainer)
        model = state.model
        check_scheduler(trainer, state)
        if data.delivers:
            require_exportable(model)
        if state.ranks.first(not trainer.ckpt_path and not trainer.global_step and state.run.has_steps()):
            earlier = str(state.run.checkpoints)
            state.start_anew(trainer.default_root_dir)  # or it would overwrite the earlier metrics and checkpoints
            log.info("This starts from step 0, so it gets a new run folder: %s", state.run.folder)
            _redirect_checkpoints(trainer, earlier)
        limit_epochs(trainer, state.total_epochs)
        state.score_reference(resumed=bool(trainer.ckpt_path))
        step = trainer.global_step
        if trainer.ckpt_path:  # the loops are not yet restored
            step = model.record["step"]
            state.validating = model.record.get("validating", False) and step != trainer.max_steps
            trainer.should_stop = model.record.get("stopped_early", False)
        state.options |= {"model.learning_rate": module.options.learning_rate}  # LearningRateFinder has just run
        model.record = run_record(state, step, trainer)
        if trainer.is_global_zero:
            state.run.rewind(step, state.round.number)
            if model.options.reference == "resident":  # else the split is written with the reference's scores
                state.store.save(state.run.round_pairs(state.round.number))
            options = {"model.policy": module.source.name} | model.record["options"]
            state.run.note(attention=model.kernel, ranks=model.ranks.size, options=options, finished=None)
            self._note_budget(trainer)
        state.ranks.gather(None)
        data.resumed = None
        self._log_options(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state_of(trainer).validating &= trainer.sanity_checking
        if trainer.state.fn == "validate":
            state = state_of(trainer)
            state.score_reference(resumed=bool(trainer.ckpt_path), save=not state.run.has_steps())
            self._log_options(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Lightning's Tuner saves a checkpoint and then trains, before any other callback's `on_fit_start`."""
        state_of(trainer).score_reference(resumed=bool(trainer.ckpt_path))

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.module.model.record["step"] = trainer.global_step

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self._note_budget(trainer)  # running out of memory may have lowered it
            remove(state_of(trainer).run.stages)
        pl_module.zero_grad()  # Lightning would copy the last step's gradients to the host

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not data_of(trainer).delivers:  # the pipeline still has the export to write
            state_of(trainer).unlock()
            set_outline(())

    def _note_budget(self, trainer: Trainer) -> None:
        state = state_of(trainer)
        state.run.note(token_budget=state.model.token_budget(by_problem=state.settings.data.group_by_problem))

    def _log_options(self, trainer: Trainer) -> None:
        data = data_of(trainer)
        named = {f"model.{name}": value for name, value in self.module.hparams.items()}
        named |= {f"data.{name}": value for name, value in data.hparams.items()}
        named |= dict.fromkeys(("model.policy", "data.policy"), self.module.source.name)
        hashes = {name: value for name, value in data.state.options.items() if name.startswith("the ")}
        for logger in trainer.loggers if trainer.enable_autolog_hparams else ():
            shown = named if isinstance(logger, CSVLogger | TensorBoardLogger) else shareable(named | hashes)
            logger.log_hyperparams({name.removeprefix("model."): value for name, value in shown.items()})


def _redirect_checkpoints(trainer: Trainer, folder: str | None) -> None:
    """Have each of Lightning's checkpoint callbacks that writes to `folder` write into the run instead."""
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.dirpath == folder:
            callback.dirpath, callback.best_k_models = str(state_of(trainer).run.checkpoints), {}
