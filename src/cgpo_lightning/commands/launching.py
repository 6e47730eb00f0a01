"""Starting a process for each device, also where SLURM starts only one task on a node."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment

from cgpo_lightning.log import log
from cgpo_lightning.training.ranks import Ranks


def cluster_plugins() -> list[Any]:
    """Lightning expects SLURM to start a task for each GPU. With one task on a node, it would use one GPU or raise."""
    nodes = os.environ.get("SLURM_JOB_NUM_NODES") or os.environ.get("SLURM_NNODES") or "1"
    if os.environ.get("SLURM_NTASKS") != nodes or TorchElasticEnvironment.detect():
        return []
    if nodes != "1":
        os.environ.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_NODELIST"]))
        os.environ.setdefault("MASTER_PORT", str(15000 + int(os.environ["SLURM_JOB_ID"]) % 10000))
        os.environ["NODE_RANK"] = os.environ["SLURM_NODEID"]
    return [LightningEnvironment()]


@contextmanager
def launched(**hardware: Any) -> Iterator[Ranks]:
    """For work that needs no Trainer."""
    fabric = Fabric(**hardware, plugins=cluster_plugins())
    fabric.launch()
    quiet_unless_first(fabric.global_rank)
    try:
        yield Ranks.of(fabric)
    except BaseException:
        for process in getattr(fabric.strategy.launcher, "procs", ()):
            process.send_signal(signal.SIGKILL)
        raise


def quiet_unless_first(rank: int) -> None:
    log.disabled = rank > 0
