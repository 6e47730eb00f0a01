"""Settings for the whole process. The command line makes them, and the library never does."""

import atexit
import gc
import sys
from importlib import import_module
from types import ModuleType

lazy import torch

lazy from cgpo_lightning.models.cpu.malloc import keep_freed_memory


def tune_process() -> None:
    """Make the two process-wide settings with which the commands run. A Python program may call this at its start."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # SDPA prefers cuDNN on recent cards, which plans anew for each length
    if not torch.cuda.is_available():
        keep_freed_memory()


def import_for_good(name: str) -> ModuleType:
    """Importing torch makes a million lasting objects. Hiding them from the garbage collector saves seconds."""
    if name in sys.modules:
        return sys.modules[name]
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or triton reports the frozen objects as leaks when the process ends
        gc.enable()
