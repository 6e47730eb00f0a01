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
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.storage.atomic import PARTIAL, publish, remove
from cgpo_lightning.storage.cache import FORMAT_VERSION
from cgpo_lightning.training.ranks import Ranks

META = "meta.pt"
WEIGHTS = "weights/"
"""The keys of the Hugging Face model's weights start with this."""


class DamagedCheckpoint(CGPOError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is damaged: {cause}. Use an earlier checkpoint.")
        self.cause = cause


def write_checkpoint(path: Path, tensors: dict[str, Tensor], meta: dict[str, Any], writers: Ranks) -> None:
    """Atomically. `writers` are the ranks that hold shards."""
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
            dcp.save(tensors, checkpoint_id=draft, no_dist=writers.size == 1)
        if writers.rank == 0:
            torch.save(meta, draft / META)
            publish(draft, path)
    except (CheckpointException, OSError, RuntimeError) as error:  # torch's writer hides the errno in the last
        failure = _explain(error, path)
    if failure := next(filter(None, writers.gather(failure)), None):
        remove(draft)
        raise CGPOError(failure)


def read_meta(path: Path) -> dict[str, Any]:
    """Everything but the tensors, in the present format."""
    require(
        (path / META).is_file() or (path.is_dir() and path.suffix == ".ckpt"),
        f"{path} is not a checkpoint. Name a folder such as RUN/checkpoints/step-100.ckpt.",
    )
    with _reading(path, META):
        meta = torch.load(path / META, weights_only=True, map_location="cpu")
        record = meta["cgpo"]
    require(record["format_version"] <= FORMAT_VERSION, f"{path} is from a newer release. Upgrade cgpo-lightning.")
    if record["format_version"] == 1:
        _from_version_1(meta)
    if record["format_version"] <= 2:
        _from_version_2(record)
    return meta


def _from_version_1(meta: dict[str, Any]) -> None:
    """It knew one class, one fork rule and one round, and kept no hyperparameters."""
    record = meta["cgpo"]
    options = {k.removeprefix("model."): v for k, v in record["options"].items() if k.startswith("model.")}
    meta["hyper_parameters"] = {"policy": record["policy"], **options}
    record["options"] |= {"model": "CGPOModule", "data.fork_rule": None, "data.rounds": 1}
    record["options"] |= {f"data.{name}": None for name in ("system", "template_args", "checker", "limit")}
    record |= {"round": {"number": 0, "count": 1, "epochs": 0, "first_step": 0}, "left_to_default": []}


def _from_version_2(record: dict[str, Any]) -> None:
    """It hashed code by its bytecode, which only the same Python can repeat, and it did not name its recipe."""
    hashed = ("the code", "the chat template", "trainer.callbacks")
    options = record["options"] = {name: v for name, v in record["options"].items() if not name.startswith(hashed)}
    recipe = "ReadyMade" if options["data.pairs"] else "Paper" if options["data.reward"] else "Verified"
    options |= {"data.recipe": {"class": recipe}, "data.hold_out": None, "data.test_problems": None}
    record["left_to_default"].append("data.recipe")
    record["method"] = "with the paper's method" if recipe == "Paper" else f"with the recipe {recipe}"
    part = record["round"]
    part["first_epoch"] = part["number"] * part.pop("epochs")
    part["own_schedule"] = part.pop("count") > 1


def stored_tensors(path: Path) -> dict[str, Any]:
    """The size and properties of each tensor, by its key."""
    return _index(path).state_dict_metadata


def require_intact(path: Path) -> None:
    """Check all that can be checked without reading the tensors."""
    read_meta(path)
    for item in _index(path).storage_data.values():
        with _reading(path, item.relative_path):
            if (path / item.relative_path).stat().st_size < item.offset + item.length:
                raise EOFError


def _index(path: Path) -> Any:
    with _reading(path, ".metadata"):
        return dcp.FileSystemReader(path).read_metadata()


@contextmanager
def _reading(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise DamagedCheckpoint(path, f"its {name} is missing, cut short or unreadable") from error


def read_into(tensors: dict[str, Tensor], path: Path, *, sharded: bool = False) -> dict[str, Tensor]:
    try:
        with _one_process_is_meant():
            dcp.load(tensors, checkpoint_id=path, no_dist=not sharded)
    except CheckpointException as error:
        raise CGPOError(f"{path} cannot be read ({first_line(_cause(error))}). Use an earlier checkpoint.") from error
    return tensors


def read_weights(path: Path) -> Iterator[tuple[str, Tensor]]:
    """The trained weights one by one, unsharded and in fp32, on the CPU. The optimizer's state is not read."""
    for key, item in stored_tensors(path).items():
        if key.startswith(WEIGHTS):
            yield key.removeprefix(WEIGHTS), read_into({key: torch.empty(item.size)}, path)[key]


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
