"""The few collectives that the ranks of a job need. In one process they do nothing."""

import os
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from cgpo_lightning.errors import require

T = TypeVar("T")


def run_seed() -> int:
    """What `seed_everything` was given, which is the same on all ranks."""
    return int(os.environ.get("PL_GLOBAL_SEED", 42))


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, trainer: Any) -> Ranks:
        """From a Trainer or a Fabric."""
        return cls(trainer.strategy.root_device, trainer.global_rank, trainer.world_size)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def first(self, value: T) -> T:
        """Rank 0's value. Also a barrier."""
        return self.gather(value)[0]

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        return flag if self.size == 1 else bool(self.sum(torch.tensor(int(flag), device=self.device)))

    def all(self, flag: bool) -> bool:
        return not self.any(not flag)

    def require_shared(self, folder: Path, option: str) -> None:
        """Refuse to go on unless every rank finds in its `folder` the file that rank 0 put there."""
        if self.size == 1:
            return
        name = f".shared-{uuid.uuid4().hex}"
        if self.rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
        marker, deadline = folder / self.first(name), time.monotonic() + 3
        while not marker.exists() and time.monotonic() < deadline:  # a network file system can lag
            time.sleep(0.1)
        blind = [str(rank) for rank, seen in enumerate(self.gather(marker.exists())) if not seen]
        if self.rank == 0:
            marker.unlink()
        require(
            not blind,
            f"Rank {', '.join(blind)} does not see rank 0's {option}. Put it on storage that all nodes share.",
        )
