"""What a checkpoint and an export record of their run, and which checkpoint a command may go on from."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer, WeightAveraging

from cgpo_lightning.checkpoints import DamagedCheckpoint, read_meta, require_intact
from cgpo_lightning.errors import require
from cgpo_lightning.log import log
from cgpo_lightning.recipes.corpus import Corpus
from cgpo_lightning.run import Run
from cgpo_lightning.runs.inputs import class_code, data_inputs
from cgpo_lightning.runs.state import RunState
from cgpo_lightning.settings import Settings
from cgpo_lightning.storage.cache import FORMAT_VERSION
from cgpo_lightning.storage.fingerprint import fingerprint
from cgpo_lightning.storage.tables import plain_value
from cgpo_lightning.training.ranks import run_seed
from cgpo_lightning.training.strategy import CGPOStrategy

_NO_EFFECT_ON_TRAINING = {
    *(f"model.{name}" for name in ("policy", "reference", "activation_checkpointing", "token_budget", "compile")),
    *(f"data.{name}" for name in ("policy", "run_dir", "cache_dir", "shard_size", "decode_slots", "spread")),
    *("data.server", "data.server_sleeps"),
}
_DEFINES_THE_SCORES = (
    "the policy's weights",
    "model.lora_rank",
    "model.lora_alpha",
    "model.quantization",
    "trainer.precision",
    "data.template",
    "data.system",
    "data.template_args",
    "the chat template or the stop tokens",
    "data.seed",
    "data.validation_fraction",
)
"""What must be as in training even to validate: the run's reference scores and its split rest on these."""


def training_options(
    settings: Settings, corpus: Corpus, trainer: Trainer, module: LightningModule, data: LightningDataModule
) -> dict[str, Any]:
    """What must stay the same for a run to resume, as plain values."""
    options: dict[str, Any] = {"model": type(module).__name__}
    options |= {f"model.{name}": value for name, value in {**module.hparams, **asdict(settings.model)}.items()}
    options |= {f"data.{name}": value for name, value in {**data.hparams, **settings.data.as_plain_values()}.items()}
    options = {name: value for name, value in options.items() if name not in _NO_EFFECT_ON_TRAINING}
    options |= {"seed_everything": run_seed(), "trainer.precision": trainer.precision}
    options["trainer.gradient_clip_val"] = trainer.gradient_clip_val
    options["trainer.gradient_clip_algorithm"] = "value" if trainer.gradient_clip_algorithm == "value" else "norm"
    several_rounds = settings.data.rounds > 1
    if settings.model.schedule != "constant" or settings.model.warmup_ratio or several_rounds:
        # Any other run can simply be made longer.
        options |= {"trainer.max_epochs": settings.epochs, "trainer.max_steps": settings.max_steps}
    if settings.model.optimizer != "adamw":  # 8-bit state is quantized shard by shard
        options["the shards of 8-bit state"] = trainer.world_size if isinstance(trainer.strategy, CGPOStrategy) else 0
    options["trainer.callbacks"] = sorted(map(_described, filter(_changes_the_result, callbacks_of(trainer))))
    validates = settings.data.validation_problems or settings.data.hold_out
    if validates or options["trainer.callbacks"]:  # these decide which steps can be the best
        options["trainer.limit_val_batches"] = trainer.limit_val_batches
        options["trainer.val_check_interval"] = str(trainer.val_check_interval)
        if not (several_rounds and isinstance(trainer.val_check_interval, int)):
            options["trainer.check_val_every_n_epoch"] = trainer.check_val_every_n_epoch
    options = {name: plain_value(value, name) for name, value in options.items()}
    classes: dict[str, type] = {"module": type(module), "data module": type(data)}
    options |= {f"the code of the {name}": class_code(kind) for name, kind in classes.items()}
    return options | data_inputs(corpus) | {"the policy's weights": corpus.source.identity(corpus.cache)}


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def out_of_time(trainer: Trainer) -> bool:
    return any(isinstance(c, Timer) and (c.time_remaining() or 1) <= 0 for c in callbacks_of(trainer))


def _changes_the_result(callback: Callback) -> bool:
    return isinstance(callback, WeightAveraging | EarlyStopping) or bool(getattr(callback, "monitor", None))


def _described(callback: Callback) -> str:
    names = ("monitor", "mode", "patience", "min_delta", "stopping_threshold", "update_every_n_steps", "_kwargs")
    return (
        f"{type(callback).__name__} {fingerprint([getattr(callback, name, None) for name in names], strict=False)[:8]}"
    )


def run_record(state: RunState, step: int, trainer: Trainer) -> dict[str, Any]:
    example, settings, source = state.store[0], state.settings, state.model.source
    return {
        "format_version": FORMAT_VERSION,
        "options": state.options | {"the pairs": state.store.digest},
        "left_to_default": sorted(settings.chosen),
        "method": settings.recipe.describe(settings.data),
        "problems": state.problems,
        "policy": source.name,
        "revision": source.revision,
        "dtype": str(state.model.placement.dtype).removeprefix("torch."),
        "step": step,
        "round": asdict(state.round),
        "validating": state.validating,
        "stopped_early": bool(trainer.should_stop) and not out_of_time(trainer),
        "run_dir": str(state.run.folder),
        "probe_ids": np.concatenate([example.prefix_ids, example.branch_ids[0]])[-256:].tolist(),
    }


def chosen_by(record: dict[str, Any]) -> dict[str, Any]:
    """The values that a run gave to the options that were left unset."""
    return {name: record["options"][name] for name in record["left_to_default"] if name in record["options"]}


def changed_options(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    differing = {name: value for name, value in current.items() if saved.get(name, value) != value}
    return [
        f"{name} changed" if name.startswith("the ") else f"{name} was {saved[name]!r} and is now {value!r}"
        for name, value in differing.items()
    ]


def require_same_options(saved: dict[str, Any], current: dict[str, Any], path: Path, *, training: bool) -> None:
    changed = changed_options(saved, current if training else {name: current[name] for name in _DEFINES_THE_SCORES})
    remedy = "Restore that, or start anew without --ckpt_path."
    if changed == ["the code of data.checker changed"]:
        remedy += (
            f" To go on with a mended checker, give it @checker_options(mends={saved['the code of data.checker']!r})."
        )
    require(not changed, f"Cannot use {path}: {'; '.join(changed)}. {remedy}")


def newest_checkpoint(
    root: Path, options_after: Callable[[dict[str, Any]], dict[str, Any]], policy: str
) -> Path | None:
    """The last checkpoint of the newest run that trains the same thing, on whatever devices.

    What is not in the config, such as the content of the policy's folder, does not count: a change there is to be
    refused by name, and not answered with a fresh start.
    """
    edited = []
    for folder in sorted(root.glob("*/"), reverse=True):
        if path := next(filter(_is_intact, reversed(Run(folder).saved_checkpoints())), None):
            record = read_meta(path)["cgpo"]
            options = options_after(record)
            configured = {name: value for name, value in options.items() if not name.startswith("the ")}
            if not changed_options(record["options"], options):
                return path
            if record["policy"] == policy and not changed_options(record["options"], configured):
                edited.append(path)
    return next(iter(edited), None)


def _is_intact(path: Path) -> bool:
    try:
        require_intact(path)
    except DamagedCheckpoint as error:
        log.warning("%s is damaged (%s), so the one before it is tried.", path, error.cause)
        return False
    return True


def run_of(checkpoint: Path, record: dict[str, Any]) -> Run:
    """The run around the checkpoint, wherever that has been moved to, or else the one that wrote it."""
    around = Run(checkpoint.resolve().parent.parent)
    return around if around.pairs.exists() else Run(Path(record["run_dir"]))
