"""CGPO: fork a model's answer at its least confident token, and train on the better and the worse branch."""

from importlib import import_module
from typing import Any

# Imported on first use: Lightning takes seconds to import, and `--help` and `grade` do not need it.
_HOMES = {
    "CGPODataModule": "datamodule",
    "CGPOModule": "module",
    "CGPOStrategy": "training.strategy",
    "RunCheckpoint": "callbacks.saving",
    "fit": "pipeline",
    "tune_process": "commands.process",
    "CGPOError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
