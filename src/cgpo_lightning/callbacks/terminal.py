"""What a run says of itself as it starts, and its progress through the training steps."""

from typing import Any

from lightning.pytorch.callbacks import ProgressBar

from cgpo_lightning.log import counted, log
from cgpo_lightning.models.devices import describe
from cgpo_lightning.progress import STAGES, Progress, set_outline
from cgpo_lightning.training.strategy import compute_dtype


def announce(trainer: Any, module: Any, data: Any) -> None:
    """Say where the run is and what it will do."""
    log.info("%s", describe(trainer.strategy.root_device, compute_dtype(trainer.precision), trainer.world_size))
    stages, options = data.stages + ["reference"] * (module.options.reference == "cached") + ["training"], data.options
    set_outline(stages if trainer.state.fn == "fit" else ())
    if trainer.state.fn != "fit":
        return
    if options.pairs or options.samples or data.run_dir:
        what = "its pairs" if data.run_dir else "the given pairs" if options.pairs else "the given samples"
    else:
        method = (
            "learning from its own right responses" if options.verified else f"with {type(options.reward).__name__}"
        )
        what = f"{counted(len(data.problems), 'problem')}, {method}"
    rounds = f"Each of its {data.round.count} rounds has" if data.round.count > 1 else "It has"
    lines = [f"This run trains {module.source.name} on {what}. {rounds} {counted(len(stages), 'stage')}:"]
    lines += [f"  {number}. {STAGES[name]}" for number, name in enumerate(stages, 1)]
    if data.validation_problems:
        problems = counted(len(data.validation_problems), "validation problem")
        lines.append(f"Accuracy on {problems} is measured before training, as it goes, and at the end.")
    else:
        lines.append("With no data.validation_problems, it will not show whether the model got better.")
    lines.append(f"The learning rate is {module.options.learning_rate:g}.")
    log.info("%s", "\n".join(lines))


class TrainingProgress(ProgressBar):
    """One bar for all the steps of a round, so that its time left is that of the whole stage."""

    _progress: Progress | None = None
    _enabled = True

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        steps = pl_module.schedule_steps
        self._progress = Progress(
            "training", len(steps), initial=trainer.global_step - steps.start, shown=self._enabled
        )

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        shown = trainer.progress_bar_metrics.items()
        if self._progress:
            self._progress.update(
                1, ", ".join(f"{name} {value:.3g}" for name, value in shown if isinstance(value, float))
            )

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._progress:
            self._progress.close()
