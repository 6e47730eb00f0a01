"""`fit`, `validate` and `build`, on LightningCLI."""

import os
import shlex
from typing import Any

import torch
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ProgressBar, WeightAveraging
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy
from transformers.utils.logging import disable_progress_bar

from cgpo_lightning import pipeline
from cgpo_lightning.callbacks.saving import RunCheckpoint
from cgpo_lightning.callbacks.terminal import TrainingProgress
from cgpo_lightning.callbacks.tracking import Tracking, WandbOptions
from cgpo_lightning.commands.help import correct_help, short_help
from cgpo_lightning.commands.launching import cluster_plugins, launched, quiet_unless_first
from cgpo_lightning.commands.parsing import named_class, one_line_errors, parser_options, resolve_configs
from cgpo_lightning.commands.process import tune_process
from cgpo_lightning.datamodule import CGPODataModule
from cgpo_lightning.errors import CGPOError
from cgpo_lightning.log import log
from cgpo_lightning.models.devices import default_device, describe
from cgpo_lightning.models.memory import free_memory
from cgpo_lightning.models.source import fastest_dtype
from cgpo_lightning.module import CGPOModule
from cgpo_lightning.progress import set_outline
from cgpo_lightning.recipes.interface import RECIPE_OPTIONS
from cgpo_lightning.runs.fitting import Fit, longest_pair, require_room_to_build
from cgpo_lightning.settings import Settings, resolve
from cgpo_lightning.storage.atomic import write_text
from cgpo_lightning.training.strategy import TIMEOUT, CGPOStrategy, compute_dtype

_TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "gradient_clip_val": 1.0,
    "logger": False,
    "log_every_n_steps": 1,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}


def run(verb: str, arguments: list[str]) -> None:
    disable_progress_bar()
    tune_process()
    with one_line_errors(verb):
        command = Command(verb, arguments)
    command.carry_out()


class Command(LightningCLI):
    model: CGPOModule
    datamodule: CGPODataModule

    def __init__(self, verb: str, arguments: list[str]) -> None:
        self.verb = verb
        arguments = resolve_configs(arguments)
        classes = {section: name for section in ("model", "data") if (name := named_class(arguments, section))}
        # Classes are named first, since the parser may drop the options that come before a change of class.
        self.arguments = [*(f"--{section}={name}" for section, name in classes.items()), *arguments]
        self.tracking: Tracking | None = None
        super().__init__(
            CGPOModule,
            CGPODataModule,
            subclass_mode_model="model" in classes,
            subclass_mode_data="data" in classes,
            run=False,
            seed_everything_default=42,
            trainer_defaults=_TRAINER_DEFAULTS,
            parser_kwargs=parser_options(verb),
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        model, data = (
            ("model.init_args" if self.subclass_mode_model else "model"),
            ("data.init_args" if self.subclass_mode_data else "data"),
        )
        for name in ("policy", "trust_remote_code"):
            parser.link_arguments(f"{model}.{name}", f"{data}.{name}")
        parser.add_class_arguments(RunCheckpoint, "checkpoint", instantiate=False)
        parser.add_class_arguments(WandbOptions, "wandb")
        if self.verb == "build":
            parser.add_argument(
                "--output", type=str, required=True, help="The pairs file to write: .jsonl or .parquet."
            )
            parser.add_argument(
                "--samples_output", type=str | None, help="Also write every response to this .jsonl file."
            )
            return
        explanation = "A checkpoint's folder, or `last` for the newest checkpoint of a run with this config, if any."
        parser.add_argument("--ckpt_path", type=str | None, help=explanation)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        correct_help(parser)
        arguments = ["--help" if word == "-h" else word for word in self.arguments]
        if "--help" in arguments and arguments[arguments.index("--help") :][1:2] != ["all"]:
            print(short_help(parser, self.verb))
            raise SystemExit(0)
        self.config = config = parser.parse_args(self._less_print_config(arguments))
        device = self.choose_device()
        if config.trainer.precision is None:
            native = not device or fastest_dtype(device) == torch.bfloat16
            config.trainer.precision = "bf16-mixed" if native else "32-true"
        self.dtype = compute_dtype(config.trainer.precision)

    def _less_print_config(self, arguments: list[str]) -> list[str]:
        """The defaults are printed once they are resolved. With no model to resolve them for, the parser prints."""
        return [word for word in arguments if word != "--print_config" or arguments == [word]]

    def choose_device(self) -> torch.device | None:
        """None stands for a card that is not at hand."""
        trainer = self.config.trainer
        device = default_device() if trainer.accelerator in ("auto", "cuda", "gpu") else torch.device("cpu")
        if trainer.accelerator == "auto":
            trainer.accelerator = device.type
        return device

    def settings(self) -> Settings:
        corpus, limits = self.datamodule.corpus, self.config.trainer
        if self.trainer:
            return self.model.resolve(self.datamodule, self.trainer)
        one_round = self.verb == "build"
        return resolve(
            corpus, self.model.hparams, max_epochs=limits.max_epochs, max_steps=limits.max_steps, one_round=one_round
        )

    def resolved(self, settings: Settings) -> dict[str, Any]:
        """The whole config with every default filled in, which `fit --config` can run again."""
        config = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        config["data"].get("init_args", config["data"]).pop("run_dir", None)
        for option, value in settings.chosen.items():
            section, _, name = option.partition(".")
            if section != "data" or name not in RECIPE_OPTIONS or name in settings.recipe.reads:
                config[section].get("init_args", config[section])[name] = value["class"] if name == "recipe" else value
        return {key: value for key, value in config.items() if key not in ("ckpt_path", "output", "samples_output")}

    def instantiate_trainer(self, **_: Any) -> Any:
        if self.verb == "build":
            return None
        settings, config = self.config_init.trainer.as_dict(), self.config
        callbacks = settings["callbacks"] or []
        writer = LambdaCallback(**{"on_fit_start" if self.verb == "fit" else "on_validation_start": self._write_config})
        callbacks = [*(callbacks if isinstance(callbacks, list) else [callbacks]), writer]
        if settings["enable_checkpointing"] is not False:
            callbacks.append(RunCheckpoint(**config.checkpoint.as_dict()))
        if settings["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
            callbacks.append(TrainingProgress())
        if self.verb == "fit" and (config.wandb.project or os.environ.get("WANDB_SWEEP_ID")):
            self.tracking = Tracking(self.config_init.wandb, lambda: self.resolved(self.datamodule.state.settings))
            callbacks.append(self.tracking)
        strategy = (
            CGPOStrategy() if settings["strategy"] == "fsdp" or self._needs_fsdp(callbacks) else settings["strategy"]
        )
        plugins = (
            settings["plugins"] if isinstance(settings["plugins"], list) else list(filter(None, [settings["plugins"]]))
        )
        if isinstance(settings["strategy"], str) and not any(
            isinstance(plugin, ClusterEnvironment) for plugin in plugins
        ):
            settings["plugins"] = plugins + cluster_plugins(settings["num_nodes"])
        try:
            trainer = Trainer(**settings | {"callbacks": callbacks, "strategy": strategy})
        except (ValueError, TypeError) as error:
            raise CGPOError(f"trainer: {error}") from error
        if isinstance(strategy, str) and isinstance(trainer.strategy, DDPStrategy):  # `ddp`, or `auto` on several
            trainer.strategy._timeout = TIMEOUT
        quiet_unless_first(trainer.global_rank or int(os.environ.get("LOCAL_RANK", 0)))
        return trainer

    def count_devices(self, here: int) -> int:
        """Over all nodes. `here` is what trainer.devices=auto gives on each."""
        devices = self.config.trainer.devices
        listed = devices if isinstance(devices, list) else [part for part in str(devices).split(",") if part.strip()]
        count = here if str(devices) in ("auto", "-1") else int(devices) if str(devices).isdigit() else len(listed)
        return count * self.config.trainer.num_nodes

    def _needs_fsdp(self, callbacks: list[Any]) -> bool:
        """It goes by the card's whole memory, so that every rank, and a run that resumes, chooses alike."""
        trainer = self.config.trainer
        if trainer.strategy != "auto" or trainer.accelerator not in ("cuda", "gpu") or not torch.cuda.is_available():
            return False
        if (ranks := self.count_devices(torch.cuda.device_count())) == 1 or any(
            isinstance(c, WeightAveraging) for c in callbacks
        ):
            return False
        free = torch.cuda.get_device_properties(0).total_memory - 2**30  # less a process's own context
        corpus = self.datamodule.corpus
        fit = Fit.of(corpus.source, self.model.options, longest_pair(corpus), self.dtype.itemsize, free, ranks, False)
        if (sharded := fit.sharded_if_needed().memory.sharded) and not int(os.environ.get("LOCAL_RANK", 0)):
            log.info("A whole copy of the model on each GPU would leave too little memory, so FSDP shards it.")
        return sharded

    def _write_config(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_global_zero and (self.verb == "fit" or not self.datamodule.run.config.exists()):
            write_text(self.datamodule.run.config, self.as_yaml(self.datamodule.state.settings))

    def as_yaml(self, settings: Settings) -> str:
        return yaml.safe_dump(self.resolved(settings), sort_keys=False, allow_unicode=True)

    def carry_out(self) -> None:
        if "--print_config" in self.arguments:
            print(self.as_yaml(self.settings()), end="")
        else:
            getattr(self, self.verb)()

    def validate(self) -> None:
        path = pipeline.find_checkpoint(
            self.model, self.datamodule, self.trainer, self.config.ckpt_path, training=False
        )
        if path:
            log.info("Validating %s.", path)
        self.trainer.validate(self.model, datamodule=self.datamodule, ckpt_path=path)

    def build(self) -> None:
        config, hardware = self.config, self.config.trainer
        devices = 1 if self.datamodule.corpus.options.spread else hardware.devices
        with launched(accelerator=hardware.accelerator, devices=devices, num_nodes=hardware.num_nodes) as ranks:
            log.info("%s", describe(ranks.device, self.dtype, ranks.size))
            settings = self.settings()
            set_outline(settings.recipe.stages(settings.data))
            if ranks.device.type == "cuda" and not self.datamodule.corpus.options.spread:
                require_room_to_build(
                    self.datamodule.corpus, self.dtype.itemsize, min(ranks.gather(free_memory(ranks.device)))
                )
            summary = self.datamodule.build(config.output, config.samples_output, dtype=self.dtype, ranks=ranks)
        log.info("%s\nWrote %s\nNext: cgpo report %s", summary, config.output, shlex.quote(config.output))

    def fit(self) -> None:
        result = pipeline.fit(self.model, self.datamodule, self.trainer, self.config.ckpt_path)
        if not self.trainer.is_global_zero:
            return
        if self.tracking:
            self.tracking.finish(result.outcome)
        if not (result.outcome and (result.outcome["test"] or not result.outcome["beats_start"])):
            words = ["--config", str(result.run.config), "--model", str(result.run.model), "--benchmark", "TEST_FILE"]
            print("Next, evaluate this model and the starting one on test problems, and `cgpo compare` the two files:")
            print(f"  cgpo evaluate {shlex.join(words)} --output results.jsonl")
        if result.outcome:
            print(f"\n{result.outcome['text']}")
