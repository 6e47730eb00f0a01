"""Rows in and out of JSONL, JSON, CSV, Parquet and hub data sets."""

import ast
import csv
import gzip
import json
import re
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing, suppress
from decimal import Decimal
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

lazy import datasets
lazy import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from cgpo_lightning.errors import CGPOError, first_line, require, require_package
from cgpo_lightning.storage.atomic import atomic

MAX_CSV_CELL, MAX_LINE, MAX_JSON_LIST = 2**26, 2**28, 2**28  # characters
_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+(@[\w./-]+)?(:[\w.-]+){0,2}(@[\w./-]+)?")
_SURROGATE = re.compile("[\ud800-\udfff]")
_TITLE_HINT = "The first line must be the header: add it if it is missing, and delete any title above it."
_WRAPPERS = ("examples", "data", "rows", "records", "items", "questions", "problems", "instances")


class Row(dict[str, Any]):
    """One record, with column names trimmed and in lower case. `where` names it in messages."""

    def __init__(self, original: Mapping[str, Any], where: str, delimiter: str = "") -> None:
        super().__init__((name.strip().lower(), value) for name, value in original.items())
        require(len(self) == len(original), f"{where}: two columns differ only in letter case or spaces; rename one.")
        self.original = original
        self.where = where
        self.delimiter = delimiter
        """That of its CSV file, if it comes from one."""

    def text(self, column: str) -> str | None:
        """The cell as text, or None if it is absent or blank. Numbers are spelled out and text is never retyped."""
        value = self.get(column)
        if isinstance(value, float | Decimal):
            value = format(Decimal(str(value)).normalize(), "f") if value == value else None
        elif isinstance(value, int):
            value = str(value) if abs(value) < 2**64 else format(Decimal(value), "f")
        if value is not None and not isinstance(value, str):
            raise CGPOError(f"{self.where}: `{column}` holds a {type(value).__name__}; it must be text or a number.")
        if value and _SURROGATE.search(value):
            raise CGPOError(
                f"{self.where}: `{column}` holds half of a \\u escape pair, which is no character. Mend it."
            )
        return value if value and value.strip() else None

    def nested(self, path: str) -> Any:
        """The cell of that name, or else the value that its dots lead to. None if there is none."""
        if path.lower() in self:
            return self[path.lower()]
        column, *steps = path.split(".")
        value = self.structured(column.lower()) if steps else None
        for step in steps:
            value = (
                dict(enumerate(value)).get(int(step))
                if isinstance(value, list) and step.isdigit()
                else value.get(step)
                if isinstance(value, dict)
                else None
            )
        return value

    def structured(self, column: str) -> Any:
        """The cell, with a list or a mapping read from the JSON or Python text in which a CSV holds it."""
        cell = self.get(column)
        if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):
            for parse in (json.loads, _python_value):
                with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                    return parse(cell)
        return cell

    def column(self, names: Sequence[str], *, remedy: str) -> str:
        """The one of `names` that this row has."""
        found = [name for name in names if name in self]
        if not found:
            wanted, present = " or ".join(f"`{name}`" for name in names), ", ".join(self)[:200]
            hint = f" {_TITLE_HINT}" if self.delimiter else ""
            raise CGPOError(f"{self.where}: no column {wanted} (found: {present}). {remedy}{hint}")
        same = all(self[name] == self[found[0]] for name in found)
        require(same, f"{self.where}: the columns {' and '.join(found)} could each be meant. {remedy}")
        return found[0]


class InMemory(str):
    """Rows that were passed from Python. As text it is their name, so it can stand wherever a file's name does."""

    records: Iterable[Any]

    @classmethod
    def of(cls, records: Any, option: str) -> InMemory:
        require(
            isinstance(records, Sized) and not isinstance(records, Mapping) and not hasattr(records, "iloc"),
            f"{option} is a {type(records).__name__}. Give a path, a list of dicts, or a datasets.Dataset.",
        )
        source = cls(f"the rows given as {option}")
        source.records = records
        return source


def read_rows(source: str | Path) -> Iterator[Row]:
    """Stream a file's rows, or those of a hub data set given as `owner/name[@revision][:config][:split]`."""
    if isinstance(source, InMemory):
        yield from (_object_row(record, f"{source}, row {n}") for n, record in enumerate(source.records, 1))
        return
    path = Path(source).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _READERS and not path.exists() and _HUB_ID.fullmatch(str(source)):
        yield from _hub_rows(str(source))
        return
    require(path.is_file(), f"{source}: no such file. Check the path; a hub data set is written owner/name.")
    require(suffix in _READERS, f"{source}: unknown file type. Save it as one of {', '.join(_READERS)}.")
    try:
        yield from _READERS[suffix](path)
    except UnicodeDecodeError:
        raise CGPOError(f"{source} is not UTF-8 text. Save it again as UTF-8 (in Excel: CSV UTF-8).") from None
    except (OSError, EOFError, zlib.error, pa.ArrowInvalid) as error:
        raise CGPOError(f"{source} cannot be read ({first_line(error)}). Check the file, or save it again.") from None


def without_columns(cells: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """A row as the user gave it, less these columns in any letter case."""
    return {name: cell for name, cell in cells.items() if name.strip().lower() not in names}


def plain_value(value: Any, option: str) -> Any:
    """As JSON would hold it, since a checkpoint and a model card can hold nothing else."""

    def convert(item: Any) -> Any:
        require(
            isinstance(item, Path | np.generic),
            f"{option} is a {type(item).__name__}, which a checkpoint cannot hold. Pass numbers, text, lists or dicts.",
        )
        return str(item) if isinstance(item, Path) else item.item()

    return json.loads(json.dumps(value, default=convert))


def write_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with atomic(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


def _open_text(path: Path) -> TextIO:
    return (
        gzip.open(path, "rt", encoding="utf-8-sig") if path.suffix.lower() == ".gz" else path.open(encoding="utf-8-sig")
    )


def _lines(path: Path) -> Generator[str]:
    with _open_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
            require(
                len(line) <= MAX_LINE,
                f"{path}, line {number} is over the limit of {MAX_LINE:,} characters. Split or delete it.",
            )
            yield line


def _parse_json(text: str, path: Path, first_line_number: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise CGPOError(
            f"{path}, line {first_line_number + error.lineno - 1}: not valid JSON ({error.msg}). "
            "A .jsonl file holds one object a line, and a .json file one list of objects."
        ) from None
    except RecursionError:
        raise CGPOError(
            f"{path}, line {first_line_number}: lists or objects are nested too deeply. Flatten them."
        ) from None
    except ValueError:
        raise CGPOError(
            f"{path}, from line {first_line_number}: a number has more than 4,300 digits. Put quotes around it."
        ) from None


def _object_row(value: Any, where: str) -> Row:
    require(isinstance(value, dict), f'{where}: expected an object such as {{"question": ...}}, one for each row.')
    return Row(value, where)


def _jsonl_rows(path: Path) -> Iterator[Row]:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            yield _object_row(_parse_json(line.rstrip(), path, number), f"{path}, line {number}")


def _json_rows(path: Path) -> Iterator[Row]:
    with closing(_lines(path)) as lines:
        top = [line.strip() for line in islice(filter(str.strip, lines), 2)]
    if not top or (top[1:] and top[0].startswith("{") and top[0].endswith("}") and top[1].startswith("{")):
        yield from _jsonl_rows(path)  # `datasets` and pandas write JSON lines under this name too
        return
    with _open_text(path) as file:
        text = file.read(MAX_JSON_LIST)
        require(not file.read(1), f"{path} is over the limit of {MAX_JSON_LIST:,} characters. Save it as .jsonl.")
    for number, value in enumerate(_records(_parse_json(text, path, 1)), 1):
        yield _object_row(value, f"{path}, row {number}")


def _records(content: Any) -> list[Any]:
    """A list of rows, rows under their ids, an object that wraps the list, or one row."""
    if not isinstance(content, dict):
        return content if isinstance(content, list) else [content]
    if all(isinstance(value, dict) for value in content.values()):
        return list(content.values())
    lists = (content[name] for name in _WRAPPERS if isinstance(content.get(name), list))
    is_a_row = not content.keys().isdisjoint(("question", "prompt", "answer"))
    return [content] if is_a_row else next(lists, [content])


def _csv_rows(path: Path) -> Iterator[Row]:
    csv.field_size_limit(MAX_CSV_CELL)
    with closing(_lines(path)) as file:
        skipped, top = next(((n, line) for n, line in enumerate(file) if line.strip(",;\t \n")), (0, ""))
        delimiter = max("\t,;" if ".tsv" in path.suffixes else ",;\t", key=top.count)
        reader = csv.reader(chain([top], file), delimiter=delimiter, strict=True)
        try:
            header = [name.strip() for name in next(reader, [])]
            named = [name for name in header if name]
            require(
                not (any(name.isdigit() for name in named) and any(len(name.split()) > 4 for name in named)),
                f"{path}: the header is missing, as the first line holds data. Add a line such as "
                f"{f'question{delimiter}answer'!r} above it.",
            )
            require(len(set(named)) == len(named), f"{path}: the header names a column twice; rename one.")
            for cells in reader:
                where = f"{path}, line {skipped + reader.line_num}"
                require(
                    not any(cell.strip() for cell in cells[len(header) :])
                    and not any(cell.strip() for name, cell in zip(header[1:], cells[1:], strict=False) if not name),
                    f"{where} has more cells than the header has names. "
                    f"Put quotes around text that holds {delimiter!r}. {_TITLE_HINT}",
                )
                if any(cell.strip() for cell in cells):
                    cells += [""] * (len(header) - len(cells))
                    by_name = {name: cell for name, cell in zip(header, cells, strict=False) if name}
                    yield Row(by_name, where, delimiter)
        except csv.Error as error:
            raise CGPOError(f"{path}, line {skipped + reader.line_num}: {error}. Check the quotes there.") from None


def _parquet_rows(path: Path) -> Iterator[Row]:
    with pq.ParquetFile(path, pre_buffer=False) as file:
        records = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(batch_size=256))
        for number, record in enumerate(records, 1):
            yield Row(record, f"{path}, row {number}")


def _hub_rows(source: str) -> Iterator[Row]:
    require_package("datasets", extra="hub", purpose=f"{source} is no local file, and reading it from the hub")
    revision = re.search(r"@([^:]+)", source)
    name, *parts = re.sub(r"@[^:]+", "", source).split(":")
    pinned = {"revision": revision[1]} if revision else {}
    try:
        records = datasets.load_dataset(name, *parts[:-1], split=parts[-1] if parts else "train", **pinned)
    except Exception as error:  # datasets wraps network, access and naming errors in many types
        raise CGPOError(
            f"{source} is no local file and cannot be loaded from the hub ({first_line(error)}). Check the name "
            "(owner/name[:config][:split]) and the network; for a gated set, run `hf auth login`."
        ) from None
    for number, record in enumerate(records, 1):
        yield Row(record, f"{source}, row {number}")


_READERS = {
    ".jsonl": _jsonl_rows,
    ".ndjson": _jsonl_rows,
    ".json": _json_rows,
    ".csv": _csv_rows,
    ".tsv": _csv_rows,
    ".parquet": _parquet_rows,
}


def _python_value(text: str) -> Any:
    """NumPy prints an array of strings with no commas, which Python would join into one."""
    strings = r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(\s++(?=['"]))?"""
    return ast.literal_eval(re.sub(strings, lambda found: found[1] + "," * bool(found[2]), text))
