"""Between Lightning's checkpoint dictionary and a checkpoint's folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import CheckpointIO
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LambdaLR

from cgpo_lightning.checkpoints import WEIGHTS, read_into, read_meta, stored_tensors, write_checkpoint
from cgpo_lightning.datamodule import state_of
from cgpo_lightning.errors import require
from cgpo_lightning.log import log
from cgpo_lightning.run import Round
from cgpo_lightning.runs.loop import align_loops
from cgpo_lightning.runs.record import require_same_options, run_of, run_record
from cgpo_lightning.storage.atomic import PARTIAL, remove
from cgpo_lightning.training.model import TrainableModel
from cgpo_lightning.training.ranks import Ranks

_HF, _MODULE = "model.hf.", "module/"


class FolderCheckpointIO(CheckpointIO):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.trainer = trainer

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Frozen weights that are still as the source has them are left out."""
        run = state_of(self.trainer)
        model = run.model
        step = self.trainer.global_step or model.record.get("step", 0) * bool(self.trainer.ckpt_path)
        own = {_HF + name for name in model.own_weights()}
        tensors = {
            _key(name): v for name, v in checkpoint["state_dict"].items() if name in own or not name.startswith(_HF)
        }
        meta = checkpoint | {"state_dict": {}, "cgpo": run_record(run, step, self.trainer)}
        if checkpoint.get("optimizer_states"):
            [saved], prefixes = checkpoint["optimizer_states"], list(self._state_prefixes().values())
            state = {
                f"{prefixes[index]}/{key}": value
                for index, values in saved["state"].items()
                for name, entry in values.items()
                for key, value in (entry if isinstance(entry, dict) else {name: entry}).items()  # bitsandbytes nests
            }
            tensors |= {key: value for key, value in state.items() if isinstance(value, Tensor)}
            plain = {key: value for key, value in state.items() if key not in tensors}
            meta["optimizer_states"] = [saved | {"state": plain}]
            epoch, batch = run.position(step - run.validating)  # the step's epoch is not over before its validation is
            align_loops(meta["loops"], step, epoch, batch + run.validating, validating=run.validating)
        writers = Ranks(torch.device("cpu")) if model.mesh is None else model.ranks
        write_checkpoint(Path(path).expanduser(), tensors, meta, writers)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        path, trainer = Path(path).expanduser(), self.trainer
        meta, run = read_meta(path), state_of(trainer)
        record = meta["cgpo"]
        training = trainer.state.fn == "fit"
        require_same_options(record["options"], run.options, path, training=training)
        run.restore(Round(**record["round"]), run_of(path, record))
        require_same_options(record["options"], run.options | {"the pairs": run.store.digest}, path, training=training)
        if record["format_version"] <= 2:
            log.info(
                "%s is from an earlier release, so your code, the callbacks and the chat template cannot be checked "
                "against it. They are taken to be unchanged, and the validation responses are graded again.",
                path,
            )
        require(
            "optimizer_states" in meta or not training,
            f"{path} holds only weights. It can be exported, or validated, but not resumed.",
        )
        run.model.record = record
        weights = read_state_dict(path, trainer.lightning_module, run.model)
        return meta | {"state_dict": weights, "optimizer_states": self._optimizer(path, meta)}

    def remove_checkpoint(self, path: Any) -> None:
        # Renamed first, so that a kill part-way leaves nothing that looks like a checkpoint.
        if (path := Path(path)).exists():
            remove(path.rename(path.with_name(f".old-{path.name}{PARTIAL}")))

    def _state_prefixes(self) -> dict[Tensor, str]:
        """How the keys of each weight's optimizer state begin. State that is one rank's alone carries its number."""
        names = {weight: _key(name) for name, weight in self.trainer.lightning_module.named_parameters()}
        [optimizer], prefixes = self.trainer.optimizers, {}
        for index, weight in enumerate(weight for group in optimizer.param_groups for weight in group["params"]):
            shardwise = hasattr(optimizer, "empty_state") and isinstance(weight, DTensor)
            name = names.get(weight, str(index)).removeprefix(WEIGHTS)
            prefixes[weight] = f"optimizer/{name}@{self.trainer.global_rank}" if shardwise else f"optimizer/{name}"
        return prefixes

    def _optimizer(self, path: Path, meta: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """A generator, which Lightning runs once the optimizer exists: only that knows the form of its state."""
        [optimizer], prefixes = self.trainer.optimizers, self._state_prefixes()
        weights, empty = {prefix: weight for weight, prefix in prefixes.items()}, {}
        for key, stored in stored_tensors(path).items():
            prefix, _, name = key.rpartition("/")
            if prefix in weights and hasattr(optimizer, "empty_state") and name != "step":
                empty[key] = optimizer.empty_state(weights[prefix], name)
            elif prefix in weights:
                empty[key] = _empty(stored, weights[prefix])
        tensors = read_into(empty, path, sharded=state_of(self.trainer).model.mesh is not None)
        [saved] = meta["optimizer_states"] or [self._version_1_optimizer(tensors, meta["global_step"])]
        state: dict[str, dict[str, Any]] = {prefix: {} for prefix in weights}
        for key, value in (tensors | saved["state"]).items():
            prefix, _, name = key.rpartition("/")
            state[prefix][name] = value
        yield saved | {"state": {index: values for index, values in enumerate(state.values()) if values}}

    def _version_1_optimizer(self, tensors: dict[str, Tensor], step: int) -> dict[str, Any]:
        """Version 1 kept neither a scheduler nor the optimizer's groups, and kept whole numbers as tensors."""
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, LambdaLR):
                config.scheduler.last_epoch = step - 1
                config.scheduler.step()
        numbers = {key: int(value) for key, value in tensors.items() if value.dtype == torch.int64}
        return self.trainer.optimizers[0].state_dict() | {"state": numbers}


def read_state_dict(path: Path, module: LightningModule, model: TrainableModel) -> dict[str, Tensor]:
    """The module's state dict, with the checkpoint's tensors in place of those that it holds."""
    model.mark_start()
    stored, current = stored_tensors(path), module.state_dict(keep_vars=True)
    names = {key for key in stored if key.startswith((WEIGHTS, _MODULE))}
    trainable = {_key(name) for name, weight in module.named_parameters() if weight.requires_grad}
    differing = (trainable - names) | (names - set(map(_key, current)))
    require(
        not differing, f"{path} and this module differ in the weight {min(differing, default='')}. Use the same class."
    )
    targets = {_key(name): value for name, value in current.items() if _key(name) in names}
    empty = {key: _empty(stored[key], value) for key, value in targets.items()}
    tensors = read_into(empty, path, sharded=model.mesh is not None)
    loaded = {id(targets[key]): tensor for key, tensor in tensors.items()}  # by identity, which covers tied weights
    kept = [name for name in current if id(current[name]) in loaded or not model.options.quantization]
    return {name: loaded.get(id(current[name]), current[name].detach()) for name in kept}


def _key(name: str) -> str:
    return WEIGHTS + name.removeprefix(_HF) if name.startswith(_HF) else _MODULE + name


def _empty(stored: Any, weight: Tensor) -> Tensor:
    """What a stored tensor is read into. It is sharded as the weight is, if it has the weight's shape."""
    dtype = stored.properties.dtype
    if isinstance(weight, DTensor) and stored.size == weight.shape:
        return torch.empty_like(weight, dtype=dtype)
    return torch.empty(stored.size, dtype=dtype)
