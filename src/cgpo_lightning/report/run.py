"""What a run folder holds beside its pairs. An unfinished run lacks some of it."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from cgpo_lightning.errors import CGPOError, first_line
from cgpo_lightning.storage.tables import read_rows


@dataclass(frozen=True)
class Estimate:
    """A fraction with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Outcome:
    before: Estimate
    after: Estimate
    difference: Estimate
    p_value: float
    problems: int
    responses: int
    significantly_worse: bool


@dataclass(frozen=True)
class Run:
    config: dict[str, Any] = field(default_factory=dict)
    """Options by their dotted names."""
    metrics: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    """Each metric's (step, value) points, those that are not finite included."""
    outcome: Outcome | None = None


def read_run(folder: Path) -> Run:
    config, metrics, outcome = folder / "config.yaml", folder / "metrics.csv", folder / "outcome.json"
    return Run(
        _read_config(config) if config.exists() else {},
        _read_metrics(metrics) if metrics.exists() else {},
        _read_outcome(outcome) if outcome.exists() else None,
    )


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return _flatten(dict(yaml.safe_load(path.read_bytes()) or {}))
    except (OSError, yaml.YAMLError, ValueError, TypeError) as error:
        raise CGPOError(f"{path} is not a config ({first_line(error)}). Correct it, or move it away.") from None


def _flatten(options: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in options.items():
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def _read_metrics(path: Path) -> dict[str, list[tuple[float, float]]]:
    metrics = defaultdict(list)
    for row in read_rows(path):
        try:
            step = int(float(row["step"]))
            for name, cell in row.items():
                if name.startswith(("train/", "val/")) and cell.strip():
                    metrics[name].append((float(step), float(cell)))
        except (KeyError, ValueError, OverflowError):
            raise CGPOError(f"{row.where}: expected a `step` and numbers. Correct or delete that line.") from None
    return {name: sorted(points, key=lambda point: point[0]) for name, points in metrics.items()}


def _read_outcome(path: Path) -> Outcome:
    try:
        record = json.loads(path.read_bytes())
        before, after, difference = (
            Estimate(*(float(record[name][key]) for key in ("value", "low", "high")))
            for name in ("before", "after", "difference")
        )
        return Outcome(
            before,
            after,
            difference,
            p_value=float(record["difference"]["p_value"]),
            problems=int(record["after"]["problems"]),
            responses=int(record["after"]["responses"]),
            significantly_worse=bool(record["significantly_worse"]),
        )
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise CGPOError(f"{path} is not as `fit` wrote it ({first_line(error)}). Move it away.") from None
