"""A run's pairs, for training: read in any order, with the token ids kept on the disk."""

import hashlib
import os
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cgpo_lightning.errors import require
from cgpo_lightning.pairs.branches import SIDES
from cgpo_lightning.pairs.files import PAIR_SCHEMA, PARTS, read_summary, write_pairs
from cgpo_lightning.storage.cache import derive_seed

_REFERENCE = [f"reference_{side}" for side in SIDES]


@dataclass(frozen=True)
class Pair:
    """Two branches off one prefix. The prefix gets no loss."""

    prefix_ids: np.ndarray
    chosen_ids: np.ndarray
    rejected_ids: np.ndarray


class PairStore:
    def __init__(self, path: Path, validation_fraction: float, seed: int) -> None:
        self.path = path
        self._ids = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._ids.close)
        lengths, problems, content = [], [], hashlib.sha256()
        with pq.ParquetFile(path, pre_buffer=False) as file:
            self.summary = read_summary(file)
            for group in range(file.num_row_groups):
                table = file.read_row_group(
                    group, ["problem_id", *(f"{part}_ids" for part in PARTS)], use_threads=False
                )
                parts = pa.concat_arrays([table[f"{part}_ids"].combine_chunks() for part in PARTS])
                parts = parts.take(np.arange(len(parts)).reshape(3, -1).T.ravel())  # pair by pair
                lengths.append(pc.list_value_length(parts).to_numpy())
                self._ids.write(flat := parts.flatten().to_numpy().tobytes())
                content.update(flat)
                problems.append(np.array([derive_seed(seed, "split", key) for key in table["problem_id"].to_pylist()]))
            scored = set(_REFERENCE) <= set(file.schema_arrow.names)
            self.reference: np.ndarray | None = np.column_stack(file.read(_REFERENCE).columns) if scored else None
            """(pairs, 2) fp32: the reference's log-probability of each chosen and rejected branch."""
        self._ids.flush()
        self._offsets = np.concatenate([[0], *lengths]).cumsum()
        content.update(self._offsets.tobytes())
        self.digest = content.hexdigest()[:32]
        distinct, self.problems = np.unique(np.concatenate(problems), return_inverse=True)
        """Each pair's problem, numbered in a seeded random order."""
        held = max(1, round(validation_fraction * len(distinct))) if validation_fraction else 0
        require(
            held < len(distinct),
            f"data.validation_fraction={validation_fraction} holds out all {len(distinct)} problems. Lower it.",
        )
        self.train, self.validation = np.flatnonzero(self.problems >= held), np.flatnonzero(self.problems < held)

    def __len__(self) -> int:
        return len(self.problems)

    def __getitem__(self, index: int) -> Pair:
        start, *cuts, end = self._offsets[3 * index : 3 * index + 4].tolist()
        ids = np.frombuffer(os.pread(self._ids.fileno(), 4 * (end - start), 4 * start), dtype=np.int32)
        return Pair(*np.split(ids, [cut - start for cut in cuts]))

    def save(self) -> None:
        """Write the split and the reference scores into the file."""
        split = np.full(len(self), "train", dtype=object)
        split[self.validation] = "validation"
        added = {"split": split} | (
            {} if self.reference is None else dict(zip(_REFERENCE, self.reference.T, strict=True))
        )
        extra = pa.table(added)
        schema = pa.unify_schemas([PAIR_SCHEMA, extra.schema])
        with pq.ParquetFile(self.path, pre_buffer=False) as file:
            tables = (file.read_row_group(g, PAIR_SCHEMA.names, use_threads=False) for g in range(file.num_row_groups))
            starts = np.cumsum([0, *(file.metadata.row_group(g).num_rows for g in range(file.num_row_groups))])
            joined = (
                pa.table(table.columns + extra.slice(start, len(table)).columns, schema=schema)
                for table, start in zip(tables, starts, strict=False)
            )
            write_pairs(self.path, joined, self.summary, schema)
