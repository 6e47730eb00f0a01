"""Starting a run: the checks, its folder, and the record that its checkpoints and its export carry."""

import warnings
from typing import Any

from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from cgpo_lightning.callbacks.terminal import announce
from cgpo_lightning.errors import require
from cgpo_lightning.log import log
from cgpo_lightning.progress import set_outline
from cgpo_lightning.sharing import shareable
from cgpo_lightning.training.accuracy import require_same_problems
from cgpo_lightning.training.checkpoint_io import FolderCheckpointIO
from cgpo_lightning.training.checks import check_memory, check_setup
from cgpo_lightning.training.defaults import settle_defaults
from cgpo_lightning.training.record import run_record


class RunFolder(Callback):
    def __init__(self, *, stock_loss: bool) -> None:
        self.stock_loss = stock_loss

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        data = trainer.datamodule
        check_setup(trainer, pl_module, data)
        settle_defaults(trainer, pl_module, data, rounds=False)
        pl_module.save_hyperparameters({}, logger=False)  # `_log_options` logs them, less what is private
        data.start_trial(int(trainer.fast_dev_run))
        if not (data.round.number and hasattr(pl_module, "model")):  # else a later round of this process begins
            announce(trainer, pl_module, data)
            log.info("Run folder: %s", data.run.folder)
            if data.round.count > 1:
                log.info("\nRound %d of %d", data.round.number + 1, data.round.count)
        check_memory(trainer, pl_module, data)
        store, part = data.store, data.round  # this builds the pairs, before the weights for training are loaded
        check_memory(trainer, pl_module, data)  # now with the longest pair that there is
        log.info("%s", store.summary)
        if stage == "fit":
            data.lock_run()
            require_same_problems(data.run, data.validation_problems, regrade=trainer.is_global_zero)
        require(
            store.all_compared or pl_module.options.nll_weight or not self.stock_loss,
            "Some prefixes lack a chosen or a rejected branch, and the preference loss would ignore them. Set "
            "model.nll_weight, such as 1, to train on their chosen branches.",
        )
        epochs = part.epochs or trainer.max_epochs or -1
        steps = min((n for n in (trainer.max_steps, epochs * data.order.steps_per_epoch) if n > 0), default=1)
        pl_module.schedule_steps = range(part.first_step, part.first_step + steps)
        trainer.strategy.checkpoint_io = FolderCheckpointIO(trainer)
        trainer.validate_loop.inference_mode = False  # FSDP cannot gather into inference tensors
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")  # which is how dropout is off
        _redirect_checkpoints(trainer, None)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        data, model = trainer.datamodule, pl_module.model
        if model.ranks.first(not trainer.ckpt_path and not trainer.global_step and data.run.has_steps()):
            earlier = str(data.run.checkpoints)
            data.start_new_run()  # training from step 0 would overwrite the earlier run's metrics and checkpoints
            log.info("This starts from step 0, so it gets a new run folder: %s", data.run.folder)
            data.lock_run()
            _redirect_checkpoints(trainer, earlier)
        step = pl_module.record["step"] if trainer.ckpt_path else trainer.global_step  # the loops are not yet restored
        pl_module.record = run_record(trainer) | {"step": step}
        if trainer.is_global_zero:
            data.run.rewind(step, data.round.number)
            if pl_module.options.reference == "resident":  # else the split is written with the reference's scores
                data.store.save(data.run.round_pairs(data.round.number))
            budget = model.token_budget(by_problem=data.options.group_by_problem)
            options = {"model.policy": pl_module.source.name} | pl_module.record["options"]
            data.run.note(
                token_budget=budget, attention=model.kernel, ranks=model.ranks.size, options=options, finished=None
            )
        _log_options(trainer, pl_module)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "validate":
            _log_options(trainer, pl_module)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not pl_module.in_pipeline:  # the pipeline still has the export to write
            trainer.datamodule.unlock_run()
            set_outline(())

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero:  # running out of memory may have lowered it
            data = trainer.datamodule
            data.run.note(token_budget=pl_module.model.token_budget(by_problem=data.options.group_by_problem))
        pl_module.zero_grad()  # Lightning would copy the last step's gradients to the host

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        pl_module.record["step"] = trainer.global_step

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        pl_module.record = checkpoint["cgpo"]


def _redirect_checkpoints(trainer: Any, folder: str | None) -> None:
    """Have each of Lightning's checkpoint callbacks that writes to `folder` write into the run instead."""
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.dirpath == folder:
            callback.dirpath, callback.best_k_models = str(trainer.datamodule.run.checkpoints), {}


def _log_options(trainer: Any, pl_module: Any) -> None:
    data = trainer.datamodule
    named = {f"model.{name}": value for name, value in pl_module.hparams.items()}
    named |= {f"data.{name}": value for name, value in data.hparams.items()}
    named |= {"model.policy": pl_module.source.name, "data.policy": data.source.name} | data.inputs
    for logger in trainer.loggers if trainer.enable_autolog_hparams else ():
        shown = {name: value for name, value in named.items() if not name.startswith("the ")}
        shown = shown if isinstance(logger, CSVLogger | TensorBoardLogger) else shareable(named)
        logger.log_hyperparams({name.removeprefix("model."): value for name, value in shown.items()})
