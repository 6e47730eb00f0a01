"""Measuring memory, and giving it back."""

import gc
import resource
import sys

import psutil
import torch

from cgpo_lightning.models.cpu.malloc import return_freed_memory


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def free_memory(device: torch.device) -> int:
    """In bytes."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    return_freed_memory()
