"""What a run says of itself as it starts, and its progress through the training steps."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar

from cgpo_lightning.datamodule import state_of
from cgpo_lightning.log import counted, log
from cgpo_lightning.models.devices import describe
from cgpo_lightning.progress import STAGES, Progress, set_outline
from cgpo_lightning.runs.state import RunState
from cgpo_lightning.training.strategy import compute_dtype


def announce(trainer: Trainer, state: RunState, *, resumed: bool) -> None:
    """Say where the run is and what it will do."""
    settings, corpus = state.settings, state.corpus
    log.info("%s", describe(trainer.strategy.root_device, compute_dtype(trainer.precision), trainer.world_size))
    if trainer.state.fn == "fit":
        stages = [] if resumed and state.rounds == 1 else settings.recipe.stages(settings.data)
        scored = settings.model.reference == "cached" and (
            settings.recipe.compares or state.learner.reads_reference(False)
        )
        set_outline(stages := [*stages, *["reference"] * scored, "training"])
        rounds = f"Each of its {state.rounds} rounds has" if state.rounds > 1 else "It has"
        method = settings.recipe.describe(settings.data)
        lines = [f"This run trains {corpus.source.name} {method}. {rounds} {counted(len(stages), 'stage')}:"]
        lines += [f"  {number}. {STAGES.get(name, name)}" for number, name in enumerate(stages, 1)]
        if state.held_out.validation:
            problems = counted(len(state.held_out.validation), "validation problem")
            lines.append(f"Accuracy on {problems} is measured before training, as it goes, and at the end.")
            lines += ["They are held out from data.problems (data.hold_out)."] * bool(settings.data.hold_out)
        if state.held_out.test:
            lines.append(f"Accuracy on {counted(len(state.held_out.test), 'test problem')} is measured at the end.")
        elif not state.held_out.validation:
            lines.append("With no data.validation_problems, it will not show whether the model got better.")
        log.info("%s\nThe learning rate is %g.", "\n".join(lines), settings.model.learning_rate)
    log.info("Run folder: %s", state.run.folder)


class TrainingProgress(ProgressBar):
    """One bar for all the steps of a round, so that its time left is that of the whole stage."""

    _progress: Progress | None = None
    _enabled = True

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not self._progress:
            steps = state_of(trainer).steps
            length = min(len(steps), trainer.max_steps - steps.start) if trainer.max_steps > 0 else len(steps)
            done = trainer.global_step - steps.start
            self._progress = Progress("training", length, initial=done, shown=self._enabled)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        shown = (f"{name} {value:.3g}" for name, value in trainer.progress_bar_metrics.items() if type(value) is float)
        if self._progress:
            self._progress.update(1, ", ".join(shown))
            if self._progress.done == self._progress.total:
                self.on_train_end()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._progress:
            self._progress.close()
        self._progress = None
