"""One checkpoint format for every strategy: a folder of tensor shards, and `meta.pt` for the rest.

It holds the trained weights and the optimizer's state by name, so any number of ranks can read what any other wrote.
"""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins import CheckpointIO
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.storage.atomic import PARTIAL, publish, remove
from cgpo_lightning.storage.cache import FORMAT_VERSION
from cgpo_lightning.training.optimizers import set_learning_rate
from cgpo_lightning.training.ranks import Ranks
from cgpo_lightning.training.weights import Weights

META = "meta.pt"
_WEIGHT = "weights/"
_DEFINES_THE_SCORES = (
    "the policy's weights",
    "model.lora_rank",
    "model.lora_alpha",
    "model.quantization",
    "trainer.precision",
    "data.template",
    "data.seed",
    "data.validation_fraction",
)
"""What must be as in training even to validate: the run's reference scores and its split rest on these."""


class ShardedCheckpointIO(CheckpointIO):
    def __init__(self, writers: Ranks | None = None) -> None:
        """`writers` are the ranks that hold shards. By default, one process writes everything."""
        self.writers = writers or Ranks(torch.device("cpu"))

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        path, writers = Path(path), self.writers
        require(
            not path.is_dir() or (path / META).exists() or not any(path.iterdir()),
            f"{path} is a folder with other content, which the checkpoint would replace. Name a new one.",
        )
        draft, failure = path.with_name(f".{path.name}{PARTIAL}"), None
        try:
            if writers.rank == 0:
                for stale in path.parent.glob(f".*.ckpt{PARTIAL}"):
                    remove(stale)
            writers.gather(None)
            with _one_process_is_meant():
                dcp.save(checkpoint["state_dict"], checkpoint_id=draft, no_dist=writers.size == 1)
            if writers.rank == 0:
                torch.save(checkpoint | {"state_dict": {}}, draft / META)
                publish(draft, path)
        except (CheckpointException, OSError, RuntimeError) as error:  # torch's writer hides the errno in the last
            failure = _explain(error, path)
        if failure := next(filter(None, writers.gather(failure)), None):
            remove(draft)
            raise CGPOError(failure)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        """Only the metadata. The module reads the tensors once it has scored the reference and has its optimizer."""
        return read_meta(Path(path)) | {"cgpo_path": str(path)}

    def remove_checkpoint(self, path: Any) -> None:
        # Renamed first, so that a kill part-way leaves nothing that looks like a checkpoint.
        if (path := Path(path)).exists():
            remove(path.rename(path.with_name(f".old-{path.name}{PARTIAL}")))


def read_meta(path: Path) -> dict[str, Any]:
    require(
        (path / META).is_file(), f"{path} is not a checkpoint. Name a folder such as RUN/checkpoints/step-100.ckpt."
    )
    meta = torch.load(path / META, weights_only=True, map_location="cpu")
    require(
        meta["cgpo"]["format_version"] <= FORMAT_VERSION, f"{path} is from a newer release. Upgrade cgpo-lightning."
    )
    return meta


def changed_options(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    differing = {name: value for name, value in current.items() if saved.get(name, value) != value}
    return [f"{name} was {saved[name]!r} and is now {value!r}" for name, value in differing.items()]


def require_same_options(saved: dict[str, Any], current: dict[str, Any], path: Path, *, training: bool) -> None:
    changed = changed_options(saved, current if training else {name: current[name] for name in _DEFINES_THE_SCORES})
    require(not changed, f"Cannot use {path}: {'; '.join(changed)}. Restore that, or start anew without --ckpt_path.")


def _state_prefix(weights: Weights, name: str) -> str:
    """Of the keys of a weight's optimizer state. A rank's own shards carry its number."""
    return f"optimizer/{name}" + (f"@{torch.distributed.get_rank()}" if weights.shards else "")


def state_tensors(weights: Weights, optimizer: torch.optim.Optimizer | None) -> dict[str, Tensor]:
    tensors = {_WEIGHT + name: value for name, value in weights.values().items()}
    for name, weight in weights.optimized.items():
        prefix, state = _state_prefix(weights, name), optimizer.state.get(weight, {}) if optimizer else {}
        tensors |= {f"{prefix}/{key}": torch.as_tensor(value) for key, value in state.items() if value is not None}
    return tensors


def restore(path: Path, weights: Weights, optimizer: torch.optim.Optimizer | None, *, sharded: bool) -> None:
    stored = {key.rpartition("/")[0] for key in _stored(path)}
    stepped = {name: w for name, w in weights.optimized.items() if _state_prefix(weights, name) in stored}
    if optimizer:  # a step that moves nothing makes the state that is then overwritten
        require(stepped, f"{path} holds only weights. It can be exported, or validated, but not resumed.")
        weights.zero_gradients(stepped)
        set_learning_rate(optimizer, 0.0)
        optimizer.step()
        weights.finish_step(optimizer)
    tensors = state_tensors(weights, optimizer)
    _load(tensors, path, sharded=sharded)
    for name, weight in stepped.items():
        if optimizer and isinstance(optimizer.state[weight]["step"], int):  # as bitsandbytes keeps it
            optimizer.state[weight]["step"] = int(tensors[f"{_state_prefix(weights, name)}/step"])
    for name, master in weights.masters.items():
        master.assign(tensors[_WEIGHT + name])


def read_weights(path: Path, dtype: torch.dtype) -> dict[str, Tensor]:
    """The trained weights, whole, on the CPU. The optimizer's state is not read."""
    stored = _stored(path)
    tensors = {key: torch.empty(item.size, dtype=dtype) for key, item in stored.items() if key.startswith(_WEIGHT)}
    _load(tensors, path, sharded=False)
    return {key.removeprefix(_WEIGHT): tensor for key, tensor in tensors.items()}


def align_loops(loops: dict[str, Any], step: int, steps_per_epoch: int) -> None:
    """Set Lightning's counters to just after `step`. Saved inside a hook they are half-advanced, and skip an epoch."""
    fit, (epoch, batch) = loops["fit_loop"], divmod(step, steps_per_epoch)
    begun = epoch + bool(batch)
    for span in ("total", "current"):
        fit["epoch_progress"][span] = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
    for key, counts in (("epoch_loop.batch_progress", (step, batch)), ("epoch_loop.val_loop.batch_progress", (0, 0))):
        fit[key]["is_last_batch"] = False
        for span, count in zip(("total", "current"), counts, strict=True):
            fit[key][span] = dict.fromkeys(fit[key][span], count)
    fit["epoch_loop.state_dict"]["_batches_that_stepped"] = step


def _stored(path: Path) -> dict[str, Any]:
    return dcp.FileSystemReader(path).read_metadata().state_dict_metadata


def _load(tensors: dict[str, Tensor], path: Path, *, sharded: bool) -> None:
    try:
        with _one_process_is_meant():
            dcp.load(tensors, checkpoint_id=path, no_dist=not sharded)
    except CheckpointException as error:
        raise CGPOError(f"{path} cannot be read ({first_line(_cause(error))}). Use an earlier checkpoint.") from error


def _cause(error: BaseException) -> BaseException:
    cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
    return cause.__context__ if isinstance(cause.__context__, OSError) else cause


def _explain(error: BaseException, path: Path) -> str:
    free = shutil.disk_usage(next(folder for folder in path.parents if folder.exists())).free
    return (
        f"Could not write the checkpoint {path} ({first_line(_cause(error))}), with {free / 2**30:.1f} GiB free. "
        "Earlier checkpoints are whole. If the disk is full, free some space, then go on with --ckpt_path=last."
    )


@contextmanager
def _one_process_is_meant() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield
