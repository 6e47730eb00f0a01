"""What a run folder holds beside its pairs. An unfinished run lacks some of it."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.evaluation.verdict import Outcome, read_outcome
from cgpo_lightning.run import Run, read_config
from cgpo_lightning.sharing import HIDDEN, flattened, shareable
from cgpo_lightning.storage.tables import read_rows


@dataclass(frozen=True)
class RunContents:
    config: dict[str, Any] = field(default_factory=dict)
    """Options by their dotted names."""
    metrics: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    """Each metric's (step, value) points, those that are not finite included."""
    outcome: Outcome | None = None
    inputs: dict[str, str] = field(default_factory=dict)
    """What it was trained on, with what, and validated on."""


def read_run(run: Run) -> RunContents:
    config = flattened(read_config(run.config)) if run.config.exists() else {}
    config |= {
        name: value
        for name, value in flattened(run.notes().get("options", {})).items()
        if name in config or not config or name.startswith("the ")
    }
    return RunContents(
        shareable(config),
        _read_metrics(run.metrics) if run.metrics.exists() else {},
        read_outcome(run) if run.outcome.exists() else None,
        _inputs(config) if config else {},
    )


def _inputs(config: dict[str, Any]) -> dict[str, str]:
    """A file is named without its folder, which may be private."""
    shared = shareable(config)

    def source(*options: str) -> str:
        option = next((f"data.{name}" for name in options if config.get(f"data.{name}")), "")
        if shared.get(option) != HIDDEN:
            return str(shared.get(option, "none"))
        given = config[option]
        return ", ".join(PurePath(str(path)).name for path in (given if isinstance(given, list) else [given]))

    graded = f"the checker {shared['data.checker']}" if shared.get("data.checker") else "the problems' answers"
    reward = (
        "none, since the pairs were ready-made" if config.get("data.pairs") else shared.get("data.reward") or graded
    )
    return {
        "Trained on": source("pairs", "problems", "samples"),
        "Reward": reward,
        "Validated on": "problems held out from those"
        if config.get("data.hold_out")
        else source("validation_problems"),
    } | ({"Tested on": source("test_problems")} if config.get("data.test_problems") else {})


def _read_metrics(path: Path) -> dict[str, list[tuple[float, float]]]:
    metrics = defaultdict(list)
    for row in read_rows(path):
        try:
            step = int(float(row["step"]))
            for name, cell in row.items():
                if name.startswith(("train/", "val/")) and cell.strip():
                    metrics[name].append((float(step), float(cell)))
        except KeyError, ValueError, OverflowError:
            raise CGPOError(f"{row.where}: expected a `step` and numbers. Correct or delete that line.") from None
    return {name: sorted(points, key=lambda point: point[0]) for name, points in metrics.items()}
