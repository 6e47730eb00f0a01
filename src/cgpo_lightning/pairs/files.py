"""Pair files: their summary, and writing them."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cgpo_lightning.errors import require
from cgpo_lightning.log import counted
from cgpo_lightning.pairs.schema import DRAFT_SCHEMA, PAIR_SCHEMA, PARTS, conform
from cgpo_lightning.storage.atomic import atomic
from cgpo_lightning.storage.cache import FORMAT_VERSION
from cgpo_lightning.storage.shards import Stage
from cgpo_lightning.storage.tables import write_jsonl

_ROWS = {"rollouts": "forks", "search": "problems"}  # what a row of a stage is, where its name would mislead
_ROW_GROUP, _FEW_PAIRS = 1024, 16


@dataclass
class Summary:
    kept: int = 0
    trees: int = 0
    """How many of the kept rows list a problem's whole responses, and are no pair."""
    dropped: dict[str, int] = field(default_factory=dict)
    threshold: float | None = None
    stop_quantile: float | None = None
    responses: int | None = None
    cut_off: int | None = None
    mean_lengths: dict[str, float] = field(default_factory=dict)
    computed: dict[str, int] = field(default_factory=dict)
    """For each stage, the rows that this process computed and did not find in the cache."""
    decode_slots: int | None = None
    generated_tokens: int | None = None
    """By all stages, also those that were found in the cache."""
    rollouts: int = 0
    cut_off_rollouts: int = 0
    solved: dict[str, int] = field(default_factory=dict)
    """How many problems were solved always, sometimes and never, over all their graded responses."""
    problems: int | None = None
    """How many problems all the rounds share, where a recipe goes back to them."""
    budget: int | None = None
    """The round's share of `data.budget`."""
    passes: int = 1
    """How many times an epoch goes over these rows."""

    def count_stage(self, stage: Stage, computed: int, usage: Counter[str]) -> None:
        self.computed[stage.name] = self.computed.get(stage.name, 0) + computed
        self.generated_tokens = (self.generated_tokens or 0) + usage["tokens"]
        if stage.name in ("forks", "rollouts"):
            self.rollouts, self.cut_off_rollouts = usage["sequences"], usage["cut_off"]
        elif stage.name == "samples":
            self.responses = stage.rows
            self.cut_off = sum(table[0].to_pylist().count("length") for table in stage.tables(["finish"]))
        elif stage.name == "search":
            self.responses = (self.responses or 0) + usage["sequences"]
            self.cut_off = (self.cut_off or 0) + usage["cut_off"]

    def count_solved(self, verdicts: Iterable[Sequence[float]]) -> None:
        kinds = Counter("always" if min(v) == 1 else "sometimes" if max(v) else "never" for v in verdicts)
        self.solved = {kind: kinds[kind] for kind in ("always", "sometimes", "never")}

    @property
    def advice(self) -> str:
        """What to change, where the pairs will teach the model little."""
        total, advice = sum(self.solved.values()), []
        if self.responses and (self.cut_off or 0) > self.responses / 2:
            advice.append("Most responses were cut off before their end. Raise data.max_new_tokens.")
        if self.solved.get("never", 0) > 0.9 * total and self.kept < 0.1 * (self.problems or math.inf):
            advice.append("Few problems were solved. Add solutions or easier problems, or allow more tries.")
        elif self.solved.get("always", 0) > 0.9 * total:
            advice.append("Nearly every problem is solved already. Add harder ones.")
        elif self.kept < _FEW_PAIRS:
            more = "Add problems, or raise data.samples_per_problem." if self.responses else "Add more."
            advice.append(f"So few pairs will hardly change the model. {more}")
        return " ".join(advice)

    def drop(self, cause: str, count: int = 1) -> None:
        if count:
            self.dropped[cause] = self.dropped.get(cause, 0) + count

    @property
    def causes(self) -> str:
        return "; ".join(f"{count:,} {cause}" for cause, count in self.dropped.items()) or "none"

    def __str__(self) -> str:
        lines = {"kept": f"{self.kept:,}", "dropped": self.causes}
        if self.trees:
            pairs = f", and {counted(self.kept - self.trees, 'preference pair')}" * (self.kept > self.trees)
            passes = f", for {self.passes} passes" * (self.passes > 1)
            lines["kept"] = f"the responses to {counted(self.trees, 'problem')}{pairs}{passes}"
        elif self.threshold is not None:
            lines["threshold"] = f"a branch ends at a token whose confidence is under τ = {self.threshold:.3g}"
        if self.responses is not None:
            lines["cut off"] = f"{self.cut_off:,} of {self.responses:,} responses reached the length limit"
        if self.rollouts:
            lines["cut off"] += f", and {self.cut_off_rollouts:,} of {self.rollouts:,} rollouts"
        if self.solved:
            lines["solved"] = "{always:,} in every try, {sometimes:,} in some, and {never:,} in none".format(
                **self.solved
            )
        if self.generated_tokens:
            lines["tokens"] = f"{self.generated_tokens:,} were generated"
            lines["tokens"] += f", of this round's budget of {self.budget:,}" if self.budget else ""
        if not self.trees:
            lines["mean tokens"] = ", ".join(f"{part} {length:.1f}" for part, length in self.mean_lengths.items())
        if self.computed:
            made = ", ".join(f"{count:,} {_ROWS.get(stage, stage)}" for stage, count in self.computed.items() if count)
            lines["computed"] = made or "nothing: every stage was in the cache"
        if self.advice:
            lines["advice"] = self.advice
        return "Training data\n" + "\n".join(f"  {name:<12} {text}" for name, text in lines.items())


def draft_tables(rows: Iterable[dict[str, Any]]) -> Iterator[pa.Table]:
    return (pa.Table.from_pylist(list(batch), DRAFT_SCHEMA) for batch in batched(rows, _ROW_GROUP))


def kept_pairs(drafts: Iterable[pa.Table], summary: Summary) -> Iterator[pa.Table]:
    """The rows that are not dropped. The summary is filled in as they pass."""
    tokens, counts = Counter[str](), Counter[str]()
    for table in drafts:
        for cause, count in Counter(table["dropped"].drop_null().to_pylist()).items():
            summary.drop(cause, count)
        table = conform(table.filter(table["dropped"].is_null()))
        summary.kept += len(table)
        summary.trees += pc.count(table["branch_ids"]).as_py()
        tokens.update({part: pc.sum(pc.list_value_length(table[f"{part}_ids"])).as_py() or 0 for part in PARTS})
        counts.update({part: pc.count(table[f"{part}_ids"]).as_py() for part in PARTS})
        if len(table):
            yield table
    summary.mean_lengths |= {part: tokens[part] / counts[part] for part in PARTS if counts[part]}


def require_pairs(count: int, summary: Summary) -> None:
    remedy = summary.advice or (
        "If the rewards were equal, use more problems or rollouts, or ones that the model sometimes solves; "
        "if rows were over-long, shorten them or raise data.max_length."
    )
    require(count, f"No pairs are left (dropped: {summary.causes}). {remedy}")


def write_pairs(path: Path, tables: Iterable[pa.Table], summary: Summary, schema: pa.Schema = PAIR_SCHEMA) -> None:
    """Stream tables to JSONL or Parquet. Parquet also holds the summary, as it stands after the last table."""
    if path.suffix == ".jsonl":
        rows = (row for table in tables for row in table.to_pylist())
        write_jsonl(path, ({name: value for name, value in row.items() if value is not None} for row in rows))
        return
    with atomic(path) as draft, pq.ParquetWriter(draft, schema, store_schema=False) as writer:
        for table in tables:
            writer.write_table(table, row_group_size=_ROW_GROUP)
        writer.add_key_value_metadata(
            {"cgpo": json.dumps({"format_version": FORMAT_VERSION, "summary": asdict(summary)})}
        )


def read_summary(path: Path) -> Summary:
    return Summary(**json.loads(pq.read_metadata(path).metadata[b"cgpo"])["summary"])
