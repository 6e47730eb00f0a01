"""Starting a process for each device, also where SLURM starts only one task on a node."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment

from cgpo_lightning.errors import require
from cgpo_lightning.log import log
from cgpo_lightning.training.ranks import Ranks


def slurm_nodes() -> int:
    return int(os.environ.get("SLURM_NNODES") or os.environ.get("SLURM_JOB_NUM_NODES") or 1)


def cluster_plugins(num_nodes: int) -> list[Any]:
    """Lightning expects SLURM to start a task for each GPU. With one task on a node, it would use one GPU or raise."""
    nodes = slurm_nodes()
    if os.environ.get("SLURM_NTASKS") != str(nodes) or TorchElasticEnvironment.detect():
        return []
    require(nodes == num_nodes, f"SLURM started this job on {nodes} nodes. Set trainer.num_nodes={nodes}.")
    if nodes > 1:
        os.environ.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_NODELIST"]))
        os.environ.setdefault("MASTER_PORT", str(15000 + int(os.environ["SLURM_JOB_ID"]) % 10000))
        os.environ["NODE_RANK"] = os.environ["SLURM_NODEID"]
    return [LightningEnvironment()]


@contextmanager
def launched(num_nodes: int, **hardware: Any) -> Iterator[Ranks]:
    """For work that needs no Trainer."""
    fabric = Fabric(**hardware, num_nodes=num_nodes, plugins=cluster_plugins(num_nodes))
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
