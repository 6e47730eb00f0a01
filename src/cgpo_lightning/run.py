"""A run's folder: the one definition of its layout, for the code that writes it and for the report."""

import csv
import json
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

lazy import yaml

from cgpo_lightning.errors import CGPOError, first_line
from cgpo_lightning.storage.atomic import atomic, remove, write_json, write_text

LOSS_METRICS = (
    "loss",
    "chosen_reward",
    "rejected_reward",
    "chosen_logprob",
    "rejected_logprob",
    "margin",
    "preference_accuracy",
)
_STEP_METRICS = ("grad_norm", "learning_rate", "pairs_per_second", "tokens_per_second", "peak_memory_gib")
METRIC_COLUMNS = [
    "step",
    "epoch",
    *(f"train/{name}" for name in (*LOSS_METRICS, *_STEP_METRICS)),
    *(f"val/{name}" for name in (*LOSS_METRICS, "accuracy", "response_tokens")),
]


def new_run_name() -> str:
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}"


def _by_step(paths: Iterable[Path]) -> dict[int, Path]:
    return dict(sorted((int(number), path) for path in paths if (number := path.stem.removeprefix("step-")).isdigit()))


def _inside(name: str) -> Any:
    return property(lambda run: run.folder / name)


@dataclass(frozen=True, kw_only=True)
class Round:
    """A part of a run with its own pairs and its own reference. Steps and epochs count on from round to round."""

    number: int = 0
    first_step: int = 0
    first_epoch: int = 0
    rate_factor: float = 1.0
    """What the learning rate is multiplied by, since earlier rounds did harm."""
    own_schedule: bool = False
    """In format version 2, the schedule began again in each round. A round that was begun so also ends so."""


@dataclass(frozen=True)
class Run:
    folder: Path

    config = _inside("config.yaml")
    pairs = _inside("pairs.parquet")
    metrics = _inside("metrics.csv")
    checkpoints = _inside("checkpoints")
    best = _inside("best")
    model = _inside("model")
    outcome = _inside("outcome.json")
    sampler = _inside(".sampler")
    stages = _inside(".stages")
    lock = _inside(".lock")
    report = _inside("report.html")

    def round_pairs(self, number: int) -> Path:
        return self.folder / f"pairs-round-{number + 1}.parquet" if number else self.pairs

    def all_pairs(self) -> list[Path]:
        return list(takewhile(Path.exists, map(self.round_pairs, count())))

    def step_results(self) -> dict[int, Path]:
        """The results file of each step that was validated, in order."""
        return _by_step(self.results("before").parent.glob("step-*.jsonl"))

    def best_checkpoints(self) -> dict[int, Path]:
        return _by_step(self.best.glob("step-*.ckpt"))

    def results(self, name: str) -> Path:
        return self.folder / "accuracy" / f"{name}.jsonl"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}.ckpt"

    def saved_checkpoints(self) -> list[Path]:
        """The periodic checkpoints, oldest first."""
        return list(_by_step(self.checkpoints.glob("step-*.ckpt")).values())

    def notes(self) -> dict[str, Any]:
        """What the run chose for itself: budgets, the kernel, its W&B id."""
        path = self.folder / "run.json"
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError) as error:
            raise CGPOError(f"{path} is empty or damaged. Delete it: the run goes on without it.") from error

    def note(self, **facts: Any) -> None:
        write_json(self.folder / "run.json", self.notes() | facts)

    def has_steps(self) -> bool:
        return self.metrics.exists() and len(self.metrics.read_text().splitlines()) > 1

    def rewind(self, step: int, round_number: int) -> None:
        """Start the metrics, or drop what a stopped run wrote after the checkpoint that it resumes from."""
        header, *lines = self.metrics.read_text().splitlines(keepends=True) if step and self.has_steps() else [""]
        kept = [line for line in lines if line.endswith("\n") and int(line.partition(",")[0]) <= step]
        write_text(self.metrics, (header or ",".join(METRIC_COLUMNS) + "\n") + "".join(kept))
        later = [
            path for paths in (self.step_results(), self.best_checkpoints()) for n, path in paths.items() if n > step
        ]
        for path in (*later, *self.all_pairs()[round_number + 1 :]):
            remove(path)

    def append_metrics(self, row: dict[str, float]) -> None:
        """A name that is new, such as a subclass's metric, gets a column at the end."""
        with self.metrics.open(newline="") as file:
            columns = next(csv.reader(file))
            if new := [name for name in row if name not in columns]:
                columns += new
                with atomic(self.metrics) as draft, draft.open("w", newline="") as wider:
                    padded = (cells + [""] * len(new) for cells in csv.reader(file))
                    csv.writer(wider, lineterminator="\n").writerows([columns, *padded])
        with self.metrics.open("a", newline="") as file:
            csv.DictWriter(file, columns, lineterminator="\n").writerow(row)


def read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(path.read_bytes()) or {})
    except (OSError, yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise CGPOError(f"{path} is not a config ({first_line(error)}). Correct it, or move it away.") from None
