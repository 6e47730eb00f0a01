"""The columns of a pairs file. A row is a prefix with labelled branches, of which a pair is the case of two."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

IDS, FLOATS, TEXTS = pa.list_(pa.int32()), pa.list_(pa.float32()), pa.list_(pa.string())
SIDES = ("chosen", "rejected")
PARTS = ("prefix", *SIDES)
PAIR_SCHEMA = pa.schema(
    {
        "problem_id": pa.string(),
        "question": pa.string(),
        "sample": pa.int32(),
        "prompt": pa.string(),
        "chosen": pa.string(),
        "rejected": pa.string(),
        "prefix_ids": IDS,
        "chosen_ids": IDS,
        "rejected_ids": IDS,
        "prompt_length": pa.int32(),
        "response_ids": IDS,
        "response_tokens": TEXTS,
        "confidences": FLOATS,
        "fork": pa.int32(),
        "candidate_ids": IDS,
        "candidate_tokens": TEXTS,
        "candidate_probabilities": FLOATS,
        "candidate_rewards": pa.list_(pa.float64()),
        "chosen_candidate": pa.int32(),
        "rejected_candidate": pa.int32(),
        "chosen_confidences": FLOATS,
        "rejected_confidences": FLOATS,
        "threshold": pa.float64(),
        "branch_ids": pa.list_(IDS),
        "branch_texts": TEXTS,
        "branch_labels": pa.list_(pa.bool_()),
        "branch_weights": FLOATS,
        "branch_scores": FLOATS,
        "tried": TEXTS,
    }
)
DRAFT_SCHEMA = PAIR_SCHEMA.append(pa.field("dropped", pa.string()))
"""A row that may still be left out. If it is, `dropped` gives the cause."""


def labelled_branches(row: Mapping[str, Any]) -> list[tuple[list[int], bool]]:
    """Each branch's ids, and whether it is chosen. A pair needs no `branch_ids`, since it has columns of its own."""
    if row.get("branch_ids") is None:
        return [(row["chosen_ids"], True), (row["rejected_ids"], False)]
    return list(zip(row["branch_ids"], row["branch_labels"], strict=True))


def conform(table: pa.Table, schema: pa.Schema = PAIR_SCHEMA) -> pa.Table:
    """The table with exactly the schema's columns. Those that it lacks, as files of version 1 do, are null."""
    columns = [table[f.name] if f.name in table.column_names else pa.nulls(len(table), f.type) for f in schema]
    return pa.table(columns, schema.names).cast(schema)
