"""The writes to Lightning's loop for which it has no public way: the limit on epochs, and a checkpoint's counters."""

from typing import Any

from lightning.pytorch import Trainer


class _AllRounds(int):
    """A limit on epochs that was set here. It remembers the user's own, which counts for each round."""

    given: int | None


def is_trial(trainer: Trainer) -> bool:
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def given_epochs(trainer: Trainer) -> int | None:
    limit = trainer.max_epochs
    return limit.given if isinstance(limit, _AllRounds) else limit


def limit_epochs(trainer: Trainer, total: int) -> None:
    limit = _AllRounds(total)
    limit.given = given_epochs(trainer)
    trainer.fit_loop.max_epochs = limit


def align_loops(loops: dict[str, Any], step: int, epoch: int, batch: int, *, validating: bool) -> None:
    """Set Lightning's counters to just after `step`. Saved inside a hook they are half-advanced, and skip an epoch.

    With `validating`, they say that the step's validation was cut short, and Lightning runs that again.
    """
    fit = loops["fit_loop"]
    begun = epoch + bool(batch)
    for span, batches in (("total", step), ("current", batch)):
        fit["epoch_progress"][span] = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
        fit["epoch_loop.batch_progress"][span] = dict.fromkeys(("ready", "started", "processed", "completed"), batches)
        validated = {"ready": int(validating), "started": int(validating), "processed": 0, "completed": 0}
        fit["epoch_loop.val_loop.batch_progress"][span] = validated
    for key in ("epoch_loop.batch_progress", "epoch_loop.val_loop.batch_progress"):
        fit[key]["is_last_batch"] = False
    fit["epoch_loop.state_dict"]["_batches_that_stepped"] = step - validating
