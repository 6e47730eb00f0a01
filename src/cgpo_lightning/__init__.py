"""CGPO: fork a model's answer at its least confident token, and train on the better and the worse branch."""

# Lightning takes seconds to import, and `--help` and `grade` do not need it.
lazy from cgpo_lightning.callbacks.saving import RunCheckpoint
lazy from cgpo_lightning.commands.process import tune_process
lazy from cgpo_lightning.datamodule import CGPODataModule
lazy from cgpo_lightning.errors import CGPOError
lazy from cgpo_lightning.module import CGPOModule
lazy from cgpo_lightning.pipeline import fit
lazy from cgpo_lightning.training.strategy import CGPOStrategy

__all__ = ["CGPODataModule", "CGPOError", "CGPOModule", "CGPOStrategy", "RunCheckpoint", "fit", "tune_process"]
