"""A run's folder: the one definition of its layout, for the code that writes it and for the report."""

import csv
import json
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cgpo_lightning.storage.atomic import write_json, write_text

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
    *(f"val/{name}" for name in (*LOSS_METRICS, "accuracy")),
]


def new_run_name() -> str:
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}"


def _inside(name: str) -> Any:
    return property(lambda run: run.folder / name)


@dataclass(frozen=True)
class Run:
    folder: Path

    config = _inside("config.yaml")
    pairs = _inside("pairs.parquet")
    metrics = _inside("metrics.csv")
    checkpoints = _inside("checkpoints")
    model = _inside("model")
    outcome = _inside("outcome.json")
    report = _inside("report.html")

    def results(self, name: str) -> Path:
        return self.folder / "accuracy" / f"{name}.jsonl"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}.ckpt"

    def saved_checkpoints(self) -> list[Path]:
        """The periodic checkpoints, oldest first."""
        numbers = (path.stem.removeprefix("step-") for path in self.checkpoints.glob("step-*.ckpt"))
        return [self.checkpoint(step) for step in sorted(int(number) for number in numbers if number.isdigit())]

    def notes(self) -> dict[str, Any]:
        """What the run chose for itself: budgets, the kernel, its W&B id."""
        path = self.folder / "run.json"
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}

    def note(self, **facts: Any) -> None:
        write_json(self.folder / "run.json", self.notes() | facts)

    def has_steps(self) -> bool:
        return self.metrics.exists() and len(self.metrics.read_text().splitlines()) > 1

    def rewind(self, step: int) -> None:
        """Start the metrics, or drop what a stopped run wrote after the checkpoint that it resumes from."""
        lines = self.metrics.read_text().splitlines(keepends=True)[1:] if step and self.metrics.exists() else []
        kept = [line for line in lines if line.endswith("\n") and int(line.partition(",")[0]) <= step]
        write_text(self.metrics, ",".join(METRIC_COLUMNS) + "\n" + "".join(kept))
        for results in self.results("before").parent.glob("step-*.jsonl"):
            if int(results.stem.removeprefix("step-")) > step:
                results.unlink()

    def append_metrics(self, row: dict[str, float]) -> None:
        with self.metrics.open("a", newline="") as file:
            csv.DictWriter(file, METRIC_COLUMNS, lineterminator="\n", extrasaction="ignore").writerow(row)
