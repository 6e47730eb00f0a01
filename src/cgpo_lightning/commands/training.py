"""`fit`, `validate` and `build`, on LightningCLI."""

import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.fabric import Fabric
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback, TQDMProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.strategies import DDPStrategy
from transformers.utils.logging import disable_progress_bar

from cgpo_lightning.commands.parsing import one_line_errors, parser_options, resolve_configs
from cgpo_lightning.datamodule import CGPODataModule
from cgpo_lightning.errors import CGPOError
from cgpo_lightning.log import log
from cgpo_lightning.models.memory import free_memory, release_memory
from cgpo_lightning.models.source import ModelSource, Placement, fastest_dtype
from cgpo_lightning.module import DEFAULT_EPOCHS, CGPOModule
from cgpo_lightning.report.page import report
from cgpo_lightning.storage.atomic import write_text
from cgpo_lightning.training import accuracy, checkpoints
from cgpo_lightning.training.export import add_outcome_to_card
from cgpo_lightning.training.ranks import Ranks
from cgpo_lightning.training.resuming import newest_checkpoint, run_of
from cgpo_lightning.training.saving import RunCheckpoint
from cgpo_lightning.training.strategy import TIMEOUT, CGPOStrategy, compute_dtype
from cgpo_lightning.training.tracking import Tracking, WandbOptions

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
    sys.path.append(os.getcwd())  # as under `python -m`, a class_path may name a file in the current folder
    with one_line_errors(verb):
        command = Command(verb, arguments)
    getattr(command, verb)()


@contextmanager
def launched(**hardware: Any) -> Iterator[Ranks]:
    """Start a process for each device, for work that needs no Trainer."""
    fabric = Fabric(**hardware)
    fabric.launch()
    _quiet_unless_first(fabric.global_rank)
    try:
        yield Ranks.of(fabric)
    except BaseException:
        for process in getattr(fabric.strategy.launcher, "procs", ()):
            process.send_signal(signal.SIGKILL)
        raise


def _quiet_unless_first(rank: int) -> None:
    log.disabled = rank > 0


class Command(LightningCLI):
    model: CGPOModule
    datamodule: CGPODataModule

    def __init__(self, verb: str, arguments: list[str]) -> None:
        self.verb, self.arguments = verb, arguments
        self.tracking: Tracking | None = None
        super().__init__(
            CGPOModule,
            CGPODataModule,
            run=False,
            seed_everything_default=42,
            trainer_defaults=_TRAINER_DEFAULTS,
            parser_kwargs=parser_options(verb),
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("model.policy", "data.policy")
        parser.add_class_arguments(RunCheckpoint, "checkpoint", instantiate=False)
        parser.add_class_arguments(WandbOptions, "wandb")
        if self.verb == "build":
            parser.add_argument(
                "--output", type=str, required=True, help="The pairs file to write: .jsonl or .parquet."
            )
            parser.add_argument(
                "--samples_output", type=str | None, help="Also write every response to this .jsonl file."
            )
        explanation = "A checkpoint's folder, or `last` for the newest checkpoint of a run with this config, if any."
        parser.add_argument("--ckpt_path", type=str | None, help=explanation)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = config = parser.parse_args(resolve_configs(self.arguments))
        if config.trainer.accelerator == "auto":
            config.trainer.accelerator = "cuda" if torch.cuda.is_available() else "cpu"
        if config.trainer.precision is None:
            on_gpu = config.trainer.accelerator in ("cuda", "gpu") and torch.cuda.is_available()
            native = fastest_dtype(torch.device("cuda" if on_gpu else "cpu")) == torch.bfloat16
            config.trainer.precision = "bf16-mixed" if native else "32-true"
        if config.trainer.max_epochs is None and config.trainer.max_steps == -1:
            config.trainer.max_epochs = DEFAULT_EPOCHS
        self.dtype = compute_dtype(config.trainer.precision)

    @property
    def resolved(self) -> dict[str, Any]:
        """The whole config, which `fit --config` can run again."""
        config = yaml.safe_load(self.parser.dump(self.config, skip_none=False))
        del config["data"]["run_dir"]
        return {key: value for key, value in config.items() if key not in ("ckpt_path", "output", "samples_output")}

    def instantiate_trainer(self, **_: Any) -> Any:
        if self.verb == "build":
            return None
        settings, config = self.config_init.trainer.as_dict(), self.config
        callbacks = settings["callbacks"] or []
        callbacks = [*(callbacks if isinstance(callbacks, list) else [callbacks]), LambdaCallback(setup=self._on_setup)]
        if settings["enable_checkpointing"] is not False:
            callbacks.append(RunCheckpoint(**config.checkpoint.as_dict()))
        if settings["enable_progress_bar"] is not False and not any(
            "ProgressBar" in type(c).__name__ for c in callbacks
        ):
            callbacks.append(TQDMProgressBar())
        if self.verb == "fit" and (config.wandb.project or os.environ.get("WANDB_SWEEP_ID")):
            self.tracking = Tracking(self.config_init.wandb, self.resolved)
            callbacks.append(self.tracking)
        strategy = CGPOStrategy() if settings["strategy"] == "fsdp" else settings["strategy"]
        try:
            trainer = Trainer(**settings | {"callbacks": callbacks, "strategy": strategy})
        except (ValueError, TypeError) as error:
            raise CGPOError(f"trainer: {error}") from error
        if isinstance(strategy, str) and isinstance(trainer.strategy, DDPStrategy):  # `ddp`, or `auto` on several
            trainer.strategy._timeout = TIMEOUT
        return trainer

    def _on_setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.is_global_zero and (self.verb == "fit" or not self.datamodule.run.config.exists()):
            write_text(self.datamodule.run.config, yaml.safe_dump(self.resolved, sort_keys=False, allow_unicode=True))

    def _checkpoint(self) -> Path | None:
        """Find the checkpoint and its run, and refuse a changed option before anything is loaded."""
        _quiet_unless_first(self.trainer.global_rank or int(os.environ.get("LOCAL_RANK", 0)))
        path = Path(self.config.ckpt_path).expanduser() if self.config.ckpt_path else None
        if not path:
            return None
        if self.config.ckpt_path == "last":
            options = self.model.training_options(self.trainer, self.datamodule)
            path = newest_checkpoint(Path(self.trainer.default_root_dir), options, self.resolved)
            if not path:
                missing = f"No run under {self.trainer.default_root_dir} has this config and a checkpoint"
                if self.verb != "fit":
                    raise CGPOError(f"{missing}. Name a checkpoint's folder as --ckpt_path.")
                log.info("%s: starting afresh.", missing)
                return None
        state = checkpoints.read_meta(path)["cgpo"]
        name = self.model.source.name  # a hub model may have had commits since, so the run's own is taken
        revision = state["revision"] if name == state["policy"] else None
        self.model.source = self.datamodule.source = ModelSource(name, revision=revision)
        options = self.model.training_options(self.trainer, self.datamodule)
        checkpoints.require_same_options(state["options"], options, path, training=self.verb == "fit")
        self.datamodule.run_dir = str(run_of(path, state))
        log.info("Going on from %s." if self.verb == "fit" else "Validating %s.", path)
        return path

    def validate(self) -> None:
        self.trainer.validate(self.model, datamodule=self.datamodule, ckpt_path=self._checkpoint())

    def build(self) -> None:
        config, hardware = self.config, self.config.trainer
        devices = 1 if config.data.spread else hardware.devices
        with launched(accelerator=hardware.accelerator, devices=devices, num_nodes=hardware.num_nodes) as ranks:
            summary = self.datamodule.build(config.output, config.samples_output, dtype=self.dtype, ranks=ranks)
        log.info("%s\nWrote %s\nNext: cgpo report %s", summary, config.output, shlex.quote(config.output))

    def fit(self) -> None:
        self.trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=self._checkpoint())
        run = self.datamodule.run
        self.model.export(run.model, replace=True)
        if not self.trainer.is_global_zero:
            return
        outcome = self._outcome() if self.datamodule.validation_problems else None
        if self.tracking:
            self.tracking.finish(outcome)
        print(f"\nModel: {run.model}")
        report(str(run.folder))
        benchmark = self.datamodule.options.validation_problems or "gsm8k"
        evaluate = [
            "cgpo",
            "evaluate",
            "--model",
            str(run.model),
            "--benchmark",
            benchmark,
            "--output",
            "results.jsonl",
        ]
        print(f"Next: {shlex.join([*evaluate, '--max_new_tokens', str(self.datamodule.options.max_new_tokens)])}")
        if outcome:
            add_outcome_to_card(run.model, outcome["text"])
            print(f"\n{outcome['text']}")

    def _outcome(self) -> dict[str, Any]:
        """The accuracy of the export. The last validation's stands where it ran on the very same weights."""
        data, device = self.datamodule, self.model.ranks.device
        final = data.run.results(f"step-{self.trainer.global_step}")
        if self.model.options.lora_rank or not final.exists():
            self.model.release()
            release_memory()
            size = sum(file.stat().st_size for file in data.run.model.glob("*.safetensors"))
            fits = 1.2 * size < free_memory(device)
            if fits or not final.exists():
                final, source = data.run.results("after"), ModelSource(str(data.run.model))
                policy = data.policy(Placement(device, source.config.dtype, spread=not fits), source)
                accuracy.measure(policy, data.validation_problems, data.options.max_new_tokens, Ranks(device), final)
            else:
                log.info("The merged model does not fit this device, so the final accuracy is that of the adapters.")
        return accuracy.conclude(data.run, final)
