"""`plan`, which takes `fit`'s config."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.cli import LightningArgumentParser

from cgpo_lightning.commands.parsing import one_line_errors
from cgpo_lightning.commands.process import tune_process
from cgpo_lightning.commands.training import Command
from cgpo_lightning.models.footprint import GIB
from cgpo_lightning.planning.cards import find_card
from cgpo_lightning.planning.plan import PlanOptions, make_plan
from cgpo_lightning.planning.text import plan_text
from cgpo_lightning.runs.fitting import Fit, longest_pair
from cgpo_lightning.storage.atomic import check_output, write_json
from cgpo_lightning.training.strategy import CGPOStrategy


def run(verb: str, arguments: list[str]) -> None:
    tune_process()
    with one_line_errors(verb):
        command = PlanCommand(verb, arguments)
    command.carry_out()


class PlanCommand(Command):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_class_arguments(PlanOptions, as_group=False, instantiate=False)
        parser.add_argument("--output", type=str | None, help="Also write the plan to this .json file.")

    def choose_device(self) -> torch.device | None:
        config = self.config
        self.options = PlanOptions(**{field.name: config[field.name] for field in fields(PlanOptions)})
        self.card = find_card(config.gpu or ("cpu" if config.trainer.accelerator == "cpu" else None))
        return torch.device("cpu") if self.card.is_cpu else None if config.gpu else torch.device("cuda")

    def instantiate_trainer(self, **_: Any) -> Any:
        """A plan needs none, and this machine may have none of the devices."""

    def plan(self) -> None:
        corpus, output, settings = self.datamodule.corpus, self.config.output, self.settings()
        if output:
            check_output(Path(output).expanduser(), settings.data.sources, (".json",))
        here = 1 if self.card.is_cpu or self.options.gpu else torch.cuda.device_count()
        ranks = self.options.gpus or self.count_devices(here)
        strategy = self.config_init.trainer.strategy
        sharded = strategy == "fsdp" or isinstance(strategy, CGPOStrategy)
        free = self.card.gib * GIB / (ranks if self.card.is_cpu else 1)
        fit = Fit.of(corpus.source, settings.model, longest_pair(corpus), self.dtype.itemsize, free, ranks, sharded)
        if strategy == "auto" and not self.card.is_cpu:
            fit = fit.sharded_if_needed()
        plan = make_plan(
            corpus, settings, self.config.trainer.check_val_every_n_epoch or 1, fit, self.card, self.options
        )
        print(plan_text(plan))
        if output:
            write_json(Path(output).expanduser(), plan)
