"""Weights & Biases."""

import os
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
lazy from wandb import Settings
lazy from wandb.errors import Error

from cgpo_lightning.datamodule import state_of
from cgpo_lightning.errors import CGPOError, first_line, require_package
from cgpo_lightning.sharing import shareable
from cgpo_lightning.storage.tables import read_rows

_SAMPLE_COLUMNS = ["prompt", "chosen", "rejected"]


@dataclass(kw_only=True)
class WandbOptions:
    project: str | None = None
    """Log to this Weights & Biases project. WANDB_ENTITY, WANDB_MODE and the like apply as usual."""
    name: str | None = None
    """The run's name there. By default, its folder's."""


def _nested(options: dict[str, Any]) -> dict[str, Any]:
    """In the config's sections."""
    sections: dict[str, Any] = {}
    for name, value in options.items():
        section, _, key = name.partition(".")
        if key or section in ("model", "data"):
            sections.setdefault(section, {})[key or "class"] = value
        else:
            sections[section] = value
    return sections


class Tracking(Callback):
    """Joins the trainer once the run's folder is known, since that folder keeps the id that a resumed run reuses."""

    def __init__(self, options: WandbOptions, config: Callable[[], dict[str, Any]]) -> None:
        require_package("wandb", extra="wandb", purpose="wandb.project")
        self.options, self.config = options, config
        self.logger: WandbLogger | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run, store = state_of(trainer).run, state_of(trainer).store
        run_id = run.notes().get("wandb_id") or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        name = self.options.name or run.folder.name
        # By default W&B also uploads the command line and the terminal's output, which hold paths and may hold keys.
        settings = Settings(x_disable_meta=True, console="off", save_code=False, disable_git=True)
        self.logger = WandbLogger(
            project=self.options.project, name=name, id=run_id, save_dir=run.folder, settings=settings
        )
        trainer.loggers = [*trainer.loggers, self.logger]
        if trainer.is_global_zero:
            run.note(wandb_id=run_id)
            try:
                self.logger.log_hyperparams(_nested(shareable(self.config())))
            except Error as error:
                raise CGPOError(
                    f"W&B: {first_line(error)} The pairs are cached. WANDB_MODE=offline needs no account."
                ) from None
            self.logger.experiment.summary["pairs"] = asdict(store.summary)
            rows = [[row[column] or "" for column in _SAMPLE_COLUMNS] for row in islice(read_rows(store.path), 50)]
            self.logger.log_table("sample_pairs", columns=_SAMPLE_COLUMNS, data=rows)

    def finish(self, outcome: dict[str, Any] | None) -> None:
        """On rank 0. The summary's accuracy, which sweeps rank by, becomes that of the exported weights."""
        if not self.logger:  # the run was finished already
            return
        if outcome:
            self.logger.experiment.summary.update({"val/accuracy": outcome["after"]["value"], "outcome": outcome})
        self.logger.experiment.finish()
