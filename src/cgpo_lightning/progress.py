"""How far a stage has come: a bar in a terminal, and a plain line now and then in a file."""

import sys
import time
from collections.abc import Sequence
from typing import Self

from tqdm.auto import tqdm

from cgpo_lightning.log import duration, log
from cgpo_lightning.stopping import stop_if_signalled

STAGES = {
    "samples": "sample responses",
    "solutions": "check the solutions",
    "search": "search for right responses",
    "grades": "grade them",
    "rollouts": "fork the wrong ones",
    "candidates": "find the candidate tokens",
    "forks": "score the candidate tokens",
    "branches": "continue the best and the worst",
    "confidences": "compute the confidences",
    "reference": "score the data with the reference model",
    "training": "train",
    "accuracy": "measure the accuracy",
    "responses": "answer the problems",
    "grading": "grade the responses",
}
SECONDS_BETWEEN_LINES = 30
_outline: list[str] = []


def set_outline(stages: Sequence[str]) -> None:
    """Say which stages lie ahead, so that each is shown with its number."""
    _outline[:] = stages


class Progress:
    def __init__(self, stage: str, total: int, *, initial: int = 0, shown: bool = True) -> None:
        title = STAGES.get(stage, stage)
        numbered = stage in _outline
        self.title = (
            f"Stage {_outline.index(stage) + 1} of {len(_outline)}: {title}" if numbered else title.capitalize()
        )
        self.total, self.done, self._initial = total, initial, initial
        self._start = self._last_line = time.monotonic()
        in_terminal = sys.stderr.isatty()
        self._lines = shown and not in_terminal
        layout = "{desc}  {bar:20} {n:,}/{total:,}, {remaining} left{postfix}"
        options = {"bar_format": layout, "leave": numbered, "mininterval": 0.5, "smoothing": 0}
        self._bar = tqdm(desc=self.title, total=total, initial=initial, disable=not (shown and in_terminal), **options)
        if self._lines and numbered:
            log.info("%s", self.title)

    def update(self, count: int = 1, note: str = "") -> None:
        stop_if_signalled()
        count = min(count, self.total - self.done)
        now = time.monotonic()
        self.done += count
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(count)
        # The first few rows finish only after the start-up, so they say little of the time that is left.
        settled = self.done - self._initial >= min(16, (self.total - self._initial) / 20)
        if self._lines and count and settled and now - self._last_line >= SECONDS_BETWEEN_LINES:
            left = (now - self._start) * (self.total - self.done) / (self.done - self._initial)
            counts = f"{self.done:,} of {self.total:,}"
            log.info("%s, %s, about %s left%s", self.title, counts, duration(left), note and f", {note}")
            self._last_line = now

    def close(self) -> None:
        self._bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
