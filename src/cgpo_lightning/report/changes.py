"""The validation problems that training fixed, broke or left wrong, and the model's commonest responses."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from cgpo_lightning.evaluation.results import read_flag
from cgpo_lightning.report.sample import clip
from cgpo_lightning.run import Run
from cgpo_lightning.storage.tables import read_rows

MOST_SHOWN = 50
_CHARACTERS = 3000


@dataclass
class Changes:
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(("fixed", "broken", "right", "wrong"), 0))
    """`right` and `wrong` count the problems that stayed so."""
    cut_off: list[int] = field(default_factory=lambda: [0, 0])
    right_but_cut_off: list[int] = field(default_factory=lambda: [0, 0])
    """Both are before and after."""
    shown: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: {"fixed": [], "broken": [], "wrong": []})
    responses: tuple[Counter[str], Counter[str]] = field(default_factory=lambda: (Counter(), Counter()))
    twins: list[dict[str, str]] = field(default_factory=list)
    """Held-out problems, each with a training problem that is worded much like it."""


def read_changes(run: Run) -> Changes | None:
    """Both files list the same problems in the same order."""
    paths = run.results("before"), run.results("after")
    if not all(path.exists() for path in paths):
        return None
    changes, seen = Changes(), set()
    for row in islice(read_rows(twins), MOST_SHOWN) if (twins := run.results("near-twins")).exists() else ():
        changes.twins.append(
            {name: clip(row.text(name) or "", _CHARACTERS) for name in ("split", "held_out", "trained")}
        )
    for position, rows in enumerate(zip(*map(read_rows, paths), strict=False)):
        problem = rows[0].get("problem_id", position)
        if problem in seen or any(row.get("score", 0) is None for row in rows):  # which stands for no verdict
            continue
        seen.add(problem)
        before, after = (bool(read_flag(row, "correct")) for row in rows)
        kind = ("right" if after else "broken") if before else ("fixed" if after else "wrong")
        sides = [
            {"text": clip(row.text("response") or "", _CHARACTERS), "cut_off": read_flag(row, "cut_off")}
            for row in rows
        ]
        changes.counts[kind] += 1
        for index, right in enumerate((before, after)):
            changes.responses[index][clip((rows[index].text("response") or "").strip(), _CHARACTERS)] += 1
            changes.cut_off[index] += bool(sides[index]["cut_off"])
            changes.right_but_cut_off[index] += right and bool(sides[index]["cut_off"])
        if kind != "right" and changes.counts[kind] <= MOST_SHOWN:
            about = {name: clip(rows[0].text(name) or "", _CHARACTERS) for name in ("question", "answer")}
            changes.shown[kind].append(about | {"sides": sides})
    return changes
