"""A pairs file of any format, as a stream of checked batches with one schema."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pa_json
import pyarrow.parquet as pq

from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.pairs.schema import PAIR_SCHEMA
from cgpo_lightning.storage.tables import Row, read_rows

BATCH_VALUES = 1_000_000
"""About how many values of the longest Parquet column are held at once."""
BATCH_ROWS = 128
"""Rows held at once for the other formats, whose sizes are not known ahead."""


def _types(names: str) -> dict[str, pa.DataType]:
    return {name: PAIR_SCHEMA.field(name).type for name in names.split()}


IDS, TEXT = _types("prefix_ids chosen_ids rejected_ids"), _types("prompt chosen rejected")
LABELS = _types("problem_id question branch_labels branch_texts tried") | {"split": pa.string()}
BUILT = _types(
    """sample prompt_length fork chosen_candidate rejected_candidate response_tokens candidate_tokens confidences
    chosen_confidences rejected_confidences candidate_probabilities candidate_rewards threshold"""
)
COLUMNS = IDS | TEXT | LABELS | BUILT
_REMEDY = (
    "Write the file again with `cgpo build`, or keep only the `_ids` columns or `prompt`, `chosen` and `rejected`."
)


def lengths(column: pa.Array) -> np.ndarray:
    """The length of each list, with 0 for a null."""
    return pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)


def values(column: pa.Array) -> np.ndarray:
    """All lists end to end."""
    return column.flatten().to_numpy(zero_copy_only=False)


def present(batch: pa.RecordBatch, names: Iterable[str]) -> np.ndarray:
    """Which rows have all of these columns."""
    return np.all([batch[name].is_valid().to_numpy(zero_copy_only=False) for name in names], axis=0)


def read_summary(path: Path) -> dict[str, Any]:
    """What the builder noted in a Parquet file. Other formats have no place for it."""
    if not _is_parquet(path):
        return {}
    with _open_parquet(path) as file:
        note = (file.schema_arrow.metadata or {}).get(b"cgpo", b"{}")
    try:
        return dict(json.loads(note).get("summary") or {})
    except ValueError, AttributeError, TypeError:
        raise CGPOError(f"{path}: its `cgpo` metadata is not a JSON summary. {_REMEDY}") from None


def read_batches(path: Path, earlier: int = 0) -> Iterator[pa.RecordBatch]:
    """Every batch has all of COLUMNS, null where absent; `pair`, its number after `earlier` rows; and `built`."""
    count = earlier
    for columns in (_parquet_columns if _is_parquet(path) else _built_columns if _is_built(path) else _row_columns)(
        path
    ):
        size = max(map(len, columns.values()))
        batch = pa.record_batch({name: columns.get(name, pa.nulls(size, kind)) for name, kind in COLUMNS.items()})
        batch = batch.append_column("pair", pa.array(np.arange(count + 1, count + size + 1)))
        batch = batch.append_column("built", pa.array(present(batch, BUILT)))
        _check(batch, path)
        count += size
        yield batch
    require(count > earlier, f"{path} holds no pairs. Give a run folder, or a file that `cgpo build` wrote.")


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def _open_parquet(path: Path) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20)
    except (OSError, pa.ArrowException) as error:
        raise CGPOError(f"{path} cannot be read ({first_line(error)}). Check the file, or save it again.") from None


def _wanted(names: Any) -> dict[str, pa.DataType]:
    # Another program's `sample` or `threshold` column may mean anything.
    return COLUMNS if "confidences" in names else IDS | TEXT | LABELS


def _parquet_columns(path: Path) -> Iterator[dict[str, pa.Array]]:
    with _open_parquet(path) as file:
        spelling = {name.strip().lower(): name for name in file.schema_arrow.names}
        require(spelling.keys() >= IDS.keys() or spelling.keys() >= TEXT.keys(), _not_a_pair(str(path)))
        names = [name for name in _wanted(spelling) if name in spelling]
        try:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                most = max(1, *(group.column(column).num_values for column in range(group.num_columns)))
                rows = max(1, min(1024, BATCH_VALUES * group.num_rows // most))
                for batch in file.iter_batches(rows, [index], [spelling[name] for name in names], use_threads=False):
                    yield {name: _cast(batch[spelling[name]], name, path) for name in names}
        except (OSError, pa.ArrowException) as error:
            raise CGPOError(f"{path} cannot be read ({first_line(error)}). Check the file, or save it again.") from None


def _cast(column: pa.Array, name: str, path: Path) -> pa.Array:
    try:
        return column.cast(COLUMNS[name])
    except pa.ArrowException:
        raise CGPOError(_wrong_type(str(path), name)) from None


def _is_built(path: Path) -> bool:
    """Whether this is JSONL as `build` writes it, whose types are known."""
    return path.suffix == ".jsonl" and any(
        row.original.keys() >= (IDS | BUILT).keys() for row in islice(read_rows(path), 1)
    )


def _built_columns(path: Path) -> Iterator[dict[str, pa.Array]]:
    """Such a file is mostly numbers, and Arrow parses those several times faster."""
    parsing = pa_json.ParseOptions(explicit_schema=pa.schema(COLUMNS), unexpected_field_behavior="ignore")
    done = 0
    try:
        for batch in pa_json.open_json(path, pa_json.ReadOptions(block_size=2**23), parsing):
            yield dict(zip(batch.column_names, batch.columns, strict=True))
            done += len(batch)
    except pa.ArrowInvalid:  # the row reader can name the line at fault
        yield from _row_columns(path, done)


def _row_columns(path: Path, start: int = 0) -> Iterator[dict[str, pa.Array]]:
    rows = islice(read_rows(path), start, None)
    while chunk := list(islice(rows, BATCH_ROWS)):
        yield {name: _column(chunk, name) for name in _wanted(set().union(*chunk))}


def _column(rows: list[Row], name: str) -> pa.Array:
    cells = [row.get(name) for row in rows]
    if COLUMNS[name] == pa.string():  # a branch can be white space alone, which `Row.text` reads as blank
        cells = [cell if isinstance(cell, str) else row.text(name) for row, cell in zip(rows, cells, strict=True)]
    array = _convert(cells, name)
    if array is None:
        wrong = next((row for row, cell in zip(rows, cells, strict=True) if _convert([cell], name) is None), rows[0])
        raise CGPOError(_wrong_type(wrong.where, name))
    return array


def _convert(cells: list[Any], name: str) -> pa.Array | None:
    try:
        return pa.array(cells, COLUMNS[name])
    except pa.ArrowException, ValueError, TypeError, OverflowError:
        return None


def _wrong_type(where: str, name: str) -> str:
    kind = COLUMNS[name]
    listed = pa.types.is_list(kind)
    item = kind.value_type if listed else kind
    noun = "string" if item == pa.string() else "integer" if pa.types.is_integer(item) else "number"
    return f"{where}: `{name}` must be {f'a list of {noun}s' if listed else f'one {noun}'}. Correct that column."


def _not_a_pair(where: str) -> str:
    return (
        f"{where}: a pair needs `prefix_ids`, `chosen_ids` and `rejected_ids`, or `prompt`, `chosen` and `rejected`. "
        "Give a run folder or a pairs file."
    )


def _check(batch: pa.RecordBatch, path: Path) -> None:
    complete = present(batch, IDS) | present(batch, TEXT) | present(batch, ["prefix_ids", "branch_labels"])
    require(complete.all(), _not_a_pair(f"{path}, pair {batch['pair'][complete.argmin()]}"))
    built = batch.filter(batch["built"])

    def check(holds: np.ndarray, fault: str) -> None:
        if not holds.all():
            raise CGPOError(f"{path}, pair {built['pair'][holds.argmin()]}: {fault}. {_REMEDY}")

    def check_items(name: str, holds: np.ndarray, fault: str) -> None:
        rows = np.ones(len(built), bool)
        rows[np.searchsorted(lengths(built[name]).cumsum(), np.flatnonzero(~holds), side="right")] = False
        check(rows, f"`{name}` {fault}")

    for name, other in [
        ("confidences", "response_tokens"),
        ("candidate_probabilities", "candidate_tokens"),
        ("candidate_rewards", "candidate_tokens"),
    ]:
        check(lengths(built[name]) == lengths(built[other]), f"`{name}` and `{other}` differ in length")
    for name, other in [
        ("fork", "response_tokens"),
        ("chosen_candidate", "candidate_tokens"),
        ("rejected_candidate", "candidate_tokens"),
    ]:
        index = built[name].to_numpy()
        check((index >= 0) & (index < lengths(built[other])), f"`{name}` is not an index into `{other}`")
    for name in ["confidences", "chosen_confidences", "rejected_confidences", "candidate_probabilities"]:
        check(lengths(built[name]) > 0, f"`{name}` is empty")
        numbers = values(built[name])
        check_items(name, (numbers >= 0) & (numbers <= 1.001), "holds a value outside 0 to 1")  # a softmax rounds
    for name in ["response_tokens", "candidate_tokens"]:
        check_items(name, built[name].flatten().is_valid().to_numpy(zero_copy_only=False), "holds a null")
    check_items(
        "candidate_rewards", np.isfinite(values(built["candidate_rewards"])), "holds a value that is not finite"
    )
    threshold = built["threshold"].to_numpy()
    check((threshold >= 0) & (threshold <= 1.001), "`threshold` is outside 0 to 1")
