"""What a checkpoint and an export record of their run, and which checkpoint a command may go on from."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.callbacks import EarlyStopping, WeightAveraging

from cgpo_lightning.errors import require
from cgpo_lightning.log import log
from cgpo_lightning.run import Run
from cgpo_lightning.storage.cache import FORMAT_VERSION, cache_root
from cgpo_lightning.storage.fingerprint import fingerprint
from cgpo_lightning.storage.tables import plain_value
from cgpo_lightning.training.checkpoints import DamagedCheckpoint, read_meta, require_intact
from cgpo_lightning.training.inputs import class_code
from cgpo_lightning.training.ranks import run_seed
from cgpo_lightning.training.strategy import CGPOStrategy

_NO_EFFECT_ON_TRAINING = {
    *(f"model.{name}" for name in ("policy", "reference", "activation_checkpointing", "token_budget", "compile")),
    *(f"data.{name}" for name in ("policy", "run_dir", "cache_dir", "shard_size", "decode_slots", "spread", "server")),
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


def training_options(trainer: Any, module: Any, data: Any) -> dict[str, Any]:
    """What must stay the same for a run to resume, as plain values."""
    options = {"model": type(module).__name__} | {f"model.{name}": value for name, value in module.hparams.items()}
    options |= {f"data.{name}": value for name, value in data.hparams.items()} | {"data.seed": data.seed}
    options = {name: value for name, value in options.items() if name not in _NO_EFFECT_ON_TRAINING}
    options |= {"seed_everything": run_seed(), "trainer.precision": trainer.precision}
    options["trainer.gradient_clip_val"] = trainer.gradient_clip_val
    options["trainer.gradient_clip_algorithm"] = "value" if trainer.gradient_clip_algorithm == "value" else "norm"
    if module.options.schedule != "constant" or module.options.warmup_ratio or data.round.count > 1:
        # Any other run can simply be made longer.
        options["trainer.max_epochs"] = data.round.epochs or (-1 if trainer.max_epochs is None else trainer.max_epochs)
        options["trainer.max_steps"] = trainer.max_steps
    if module.options.optimizer != "adamw":  # 8-bit state is quantized shard by shard
        options["the shards of 8-bit state"] = trainer.world_size if isinstance(trainer.strategy, CGPOStrategy) else 0
    options["trainer.callbacks"] = sorted(_described(c) for c in trainer.callbacks if _changes_the_result(c))
    if data.validation_problems or options["trainer.callbacks"]:  # these decide among which steps the best is chosen
        options |= {
            f"trainer.{name}": getattr(trainer, name) for name in ("check_val_every_n_epoch", "limit_val_batches")
        }
        options["trainer.val_check_interval"] = str(trainer.val_check_interval)
    options = {name: plain_value(value, name) for name, value in options.items()}
    options |= data.inputs | {"the code of the module": class_code(module.__class__)}
    return options | {"the policy's weights": module.source.identity(cache_root(data.options.cache_dir))}


def _changes_the_result(callback: Any) -> bool:
    return isinstance(callback, WeightAveraging | EarlyStopping) or bool(getattr(callback, "monitor", None))


def _described(callback: Any) -> str:
    names = ("monitor", "mode", "patience", "min_delta", "stopping_threshold", "update_every_n_steps", "_kwargs")
    return (
        f"{type(callback).__name__} {fingerprint([getattr(callback, name, None) for name in names], strict=False)[:8]}"
    )


def run_record(trainer: Any) -> dict[str, Any]:
    module, data = trainer.lightning_module, trainer.datamodule
    example = data.store[0]
    return {
        "format_version": FORMAT_VERSION,
        "options": training_options(trainer, module, data) | {"the pairs": data.store.digest},
        "left_to_default": sorted(module.left_to_default),
        "policy": module.source.name,
        "revision": module.source.revision,
        "dtype": str(module.model.placement.dtype).removeprefix("torch."),
        "step": trainer.global_step,
        "round": asdict(data.round),
        "run_dir": str(data.run.folder),
        "probe_ids": np.concatenate([example.prefix_ids, example.branch_ids[0]])[-256:].tolist(),
    }


def changed_options(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    differing = {name: value for name, value in current.items() if saved.get(name, value) != value}
    return [
        f"{name} changed" if name.startswith("the ") else f"{name} was {saved[name]!r} and is now {value!r}"
        for name, value in differing.items()
    ]


def require_same_options(saved: dict[str, Any], current: dict[str, Any], path: Path, *, training: bool) -> None:
    changed = changed_options(saved, current if training else {name: current[name] for name in _DEFINES_THE_SCORES})
    require(not changed, f"Cannot use {path}: {'; '.join(changed)}. Restore that, or start anew without --ckpt_path.")


def newest_checkpoint(root: Path, options: dict[str, Any], policy: str) -> Path | None:
    """The last checkpoint of the newest run that trains the same thing, on whatever devices.

    What is not in the config, such as the content of the policy's folder, does not count: a change there is to be
    refused by name, and not answered with a fresh start.
    """
    configured, edited = {name: value for name, value in options.items() if not name.startswith("the ")}, []
    for folder in sorted(root.glob("*/"), reverse=True):
        if path := next(filter(_is_intact, reversed(Run(folder).saved_checkpoints())), None):
            record = read_meta(path)["cgpo"]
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


def run_of(checkpoint: Path, record: dict[str, Any]) -> Path:
    """The run around the checkpoint, wherever that has been moved to, or else the one that wrote it."""
    around = checkpoint.resolve().parent.parent
    return around if Run(around).pairs.exists() else Path(record["run_dir"])
