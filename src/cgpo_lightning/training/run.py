"""A run's folder."""

import csv
import json
import resource
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cgpo_lightning.storage.atomic import write_json, write_text
from cgpo_lightning.training.loss import PAIR_METRICS

_STEP_METRICS = ("grad_norm", "learning_rate", "pairs_per_second", "tokens_per_second", "peak_memory_gib")
METRIC_COLUMNS = [
    "step",
    "epoch",
    *(f"train/{name}" for name in (*PAIR_METRICS, *_STEP_METRICS)),
    *(f"val/{name}" for name in (*PAIR_METRICS, "accuracy")),
]


def new_run_name() -> str:
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}"


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def config(self) -> Path:
        return self.folder / "config.yaml"

    @property
    def pairs(self) -> Path:
        return self.folder / "pairs.parquet"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def outcome(self) -> Path:
        return self.folder / "outcome.json"

    def results(self, name: str) -> Path:
        return self.folder / "accuracy" / f"{name}.jsonl"

    def notes(self) -> dict[str, Any]:
        """What the run chose for itself: budgets, the kernel, its W&B id."""
        path = self.folder / "run.json"
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}

    def note(self, **facts: Any) -> None:
        write_json(self.folder / "run.json", self.notes() | facts)

    def rewind(self, step: int) -> None:
        """Start the metrics, or drop what a stopped run wrote after the checkpoint that it resumes from."""
        path = self.folder / "metrics.csv"
        lines = path.read_text().splitlines(keepends=True)[1:] if step and path.exists() else []
        kept = [line for line in lines if line.endswith("\n") and int(line.partition(",")[0]) <= step]
        write_text(path, ",".join(METRIC_COLUMNS) + "\n" + "".join(kept))
        for results in self.results("before").parent.glob("step-*.jsonl"):
            if int(results.stem.removeprefix("step-")) > step:
                results.unlink()

    def append_metrics(self, row: dict[str, float]) -> None:
        with (self.folder / "metrics.csv").open("a", newline="") as file:
            csv.DictWriter(file, METRIC_COLUMNS, lineterminator="\n").writerow(row)
