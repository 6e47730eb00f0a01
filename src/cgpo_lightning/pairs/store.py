"""A run's pairs, for training: read in any order, with the token ids kept on the disk."""

import hashlib
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cgpo_lightning.errors import require
from cgpo_lightning.pairs.files import read_summary, write_pairs
from cgpo_lightning.pairs.schema import FLOATS, PAIR_SCHEMA, PARTS, SIDES, conform
from cgpo_lightning.storage.cache import derive_seed

_TRAINED_ON = ["problem_id", *(f"{part}_ids" for part in PARTS), "branch_ids", "branch_labels"]
_NUMBERS = ["branch_weights", "branch_scores"]
_REFERENCE = [f"reference_{side}" for side in SIDES]


@dataclass(frozen=True)
class Example:
    """A prefix, which gets no loss, and the branches that continue it."""

    prefix_ids: np.ndarray
    branch_ids: list[np.ndarray]
    labels: np.ndarray
    """True for each chosen branch, and False for each rejected one."""
    reference: np.ndarray | None
    """The reference's log-probability of each branch, once it is known. It is NaN if the loss does not read it."""
    weights: np.ndarray | None = None
    scores: np.ndarray | None = None


class PairStore:
    def __init__(self, path: Path, validation_fraction: float, seed: int, problem_ids: Iterable[str] = ()) -> None:
        """The split is made over `problem_ids`, so that all rounds agree on it, or else over the file's problems."""
        self.path = path
        self.scorer: object = None
        """What gave the reference scores, where that is known."""
        self._ids = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._ids.close)
        lengths, labels, counts, problems = [], [], [], []
        content = hashlib.sha256()
        start = 0
        self._numbers: dict[int, list[Any]] = {}
        """The weights and the scores of each row that has either."""
        for table in self._tables(_TRAINED_ON + _NUMBERS):
            numbers = zip(*(table[name].to_pylist() for name in _NUMBERS), strict=True)
            self._numbers |= {n: [*row] for n, row in enumerate(numbers, start) if any(row)}
            start += len(table)
            sequences, its_labels, its_counts = _sequences(table)
            self._ids.write(flat := sequences.flatten().to_numpy().tobytes())
            content.update(flat)
            lengths.append(pc.list_value_length(sequences).to_numpy())
            labels.append(its_labels)
            counts.append(its_counts)
            problems.append([derive_seed(seed, "split", key) for key in table["problem_id"].to_pylist()])
        self._ids.flush()
        self._labels, self._offsets = np.concatenate(labels), np.concatenate([[0], *lengths]).cumsum()
        self._firsts = np.concatenate([[0], *counts]).cumsum()
        self.branch_counts = np.diff(self._firsts) - 1
        self.sizes = np.diff(self._offsets[self._firsts])
        """The tokens of each example."""
        self.only_pairs = bool((self.branch_counts == 2).all() and (self._labels.reshape(-1, 3) == [0, 1, 0]).all())
        content.update(
            self._offsets.tobytes() + (b"" if self.only_pairs else self._firsts.tobytes() + self._labels.tobytes())
        )
        chosen = np.add.reduceat(self._labels, self._firsts[:-1], dtype=int)
        self.compared = (chosen > 0) & (chosen < self.branch_counts)
        """For each prefix, whether it has both a chosen and a rejected branch."""
        content.update(repr(self._numbers).encode() if self._numbers else b"")
        self.digest = content.hexdigest()[:32]
        self.summary = read_summary(path)
        with pq.ParquetFile(path, pre_buffer=False) as file:
            self.reference = self._read_reference(file)
            """`reference` holds the reference's fp32 log-probabilities: a row for each example, padded with zeros."""
        distinct, self.problems = np.unique(np.concatenate(problems), return_inverse=True)
        """Each example's problem, numbered in a seeded random order."""
        everyone = sorted({derive_seed(seed, "split", key) for key in problem_ids}) or distinct
        count = max(1, round(validation_fraction * len(everyone))) if validation_fraction else 0
        require(
            count < len(everyone),
            f"data.validation_fraction={validation_fraction} holds out all {len(everyone)} problems. Lower it.",
        )
        held = distinct[self.problems] < everyone[count]
        self.train, self.validation = np.flatnonzero(~held), np.flatnonzero(held)

    def __len__(self) -> int:
        return len(self.problems)

    def __getitem__(self, index: int) -> Example:
        first, last = self._firsts[index : index + 2]
        start, *cuts, end = self._offsets[first : last + 1].tolist()
        ids = np.frombuffer(os.pread(self._ids.fileno(), 4 * (end - start), 4 * start), dtype=np.int32)
        prefix, *branches = np.split(ids, [cut - start for cut in cuts])
        reference = None if self.reference is None else self.reference[index, : len(branches)]
        numbers = (None if values is None else np.float32(values) for values in self._numbers.get(index, ()))
        return Example(prefix, branches, self._labels[first + 1 : last], reference, *numbers)

    def save(self, path: Path) -> None:
        """Write the file to `path`, with the split and the reference's scores."""
        added = {"split": np.where(np.isin(np.arange(len(self)), self.validation), "validation", "train")}
        if self.reference is not None and self.only_pairs:
            added |= dict(zip(_REFERENCE, self.reference.T, strict=True))
        elif self.reference is not None:
            scores = [row[:count] for row, count in zip(self.reference, self.branch_counts, strict=True)]
            added["reference_branches"] = pa.array(scores, FLOATS)
        extra = pa.table(added)
        schema = pa.unify_schemas([PAIR_SCHEMA, extra.schema])

        def joined() -> Iterator[pa.Table]:
            start = 0
            for table in self._tables(PAIR_SCHEMA.names):
                yield pa.table(table.columns + extra.slice(start, len(table)).columns, schema=schema)
                start += len(table)

        write_pairs(path, joined(), self.summary, schema)
        self.path = path

    def _tables(self, names: list[str]) -> Iterator[pa.Table]:
        with pq.ParquetFile(self.path, pre_buffer=False) as file:
            for group in range(file.num_row_groups):
                table = file.read_row_group(group, names, use_threads=False)
                yield conform(table, pa.schema(map(PAIR_SCHEMA.field, names)))

    def _read_reference(self, file: pq.ParquetFile) -> np.ndarray | None:
        if "reference_branches" in file.schema_arrow.names:
            scores = np.zeros((len(self.branch_counts), self.branch_counts.max()), np.float32)
            used = np.arange(scores.shape[1]) < self.branch_counts[:, None]
            scores[used] = file.read(["reference_branches"])[0].combine_chunks().flatten()
            return scores
        return np.column_stack(file.read(_REFERENCE).columns) if _REFERENCE[0] in file.schema_arrow.names else None


def _sequences(table: pa.Table) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Row by row, the prefix and then its branches. Returns these, their labels, and how many each row has."""
    prefix, chosen, rejected, listed, labels = (table[name].combine_chunks() for name in _TRAINED_ON[1:])
    rows, pairs = np.arange(len(table)), np.flatnonzero(listed.is_null())
    sequences = pa.concat_arrays([prefix, chosen.take(pairs), rejected.take(pairs), listed.flatten()])
    owners = np.concatenate([rows, pairs, pairs, listed.value_parent_indices()])
    labels = np.concatenate([rows < 0, pairs >= 0, pairs < 0, labels.flatten().to_numpy(zero_copy_only=False)])
    order = np.argsort(owners, kind="stable")
    return sequences.take(order), labels[order], np.bincount(owners)
