"""Where a wrong response's first error lies, against its least confident token (the paper's Table 5)."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cgpo_lightning.errors import require
from cgpo_lightning.storage.tables import Row, read_rows

_KEYS = ("pair", "problem_id", "question")


@dataclass
class _Mark:
    where: str
    sample: int | None
    offset: int | None
    quote: str | None
    pair: int | None = None


class FirstErrors:
    """Reads a file of marks, and places each one as the pairs stream past."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.counts = Counter(dict.fromkeys(["before", "at", "after"], 0))
        self.marks = 0
        self.after_by_chance = 0.0
        """How many errors would come after a token that was drawn evenly from their response."""
        self._marks: dict[tuple[str, str], list[_Mark]] = defaultdict(list)
        for row in read_rows(source):
            key = next((name for name in _KEYS if row.text(name)), "")
            require(key, f"{row.where} names no response. Give it a `pair`, a `problem_id` or a `question`.")
            mark = _Mark(row.where, _integer(row, "sample"), _integer(row, "offset"), row.text("quote"))
            require(
                (mark.offset is None) != (mark.quote is None),
                f"{row.where}: mark the first error with either `offset` (characters from 0) or `quote` (its text).",
            )
            name = _integer(row, key) if key == "pair" else row.text(key)
            self._marks[key, str(name).strip()].append(mark)
            self.marks += 1

    @property
    def placed(self) -> int:
        return self.counts.total()

    def add(self, batch: pa.RecordBatch) -> None:
        for index, row in enumerate(batch.select([*_KEYS, "sample", "built"]).to_pylist()):
            marks = [mark for key in _KEYS for mark in self._marks.get((key, str(row[key]).strip()), ())]
            marks = [mark for mark in marks if mark.sample in (None, row["sample"])]
            if marks and row["built"]:
                require(len(marks) == 1, f"{marks[-1].where}: pair {row['pair']} is marked twice. Keep one mark.")
                require(
                    marks[0].pair is None,
                    f"{marks[0].where} fits both pair {marks[0].pair} and pair {row['pair']}. "
                    "Add its `sample`, or name it by `pair`.",
                )
                marks[0].pair = row["pair"]
                self._place(marks[0], batch["response_tokens"][index].as_py(), batch["fork"][index].as_py())

    def _place(self, mark: _Mark, tokens: list[str], fork: int) -> None:
        response, quote = "".join(tokens), mark.quote or ""
        offset = response.find(quote) if mark.offset is None else mark.offset
        if quote:
            require(offset >= 0, f"{mark.where}: `quote` is not in the response of pair {mark.pair}. Copy it exactly.")
            require(
                offset == response.rfind(quote),
                f"{mark.where}: `quote` is in the response of pair {mark.pair} more than once. Quote more of it.",
            )
        require(
            offset < len(response),
            f"{mark.where}: `offset` is {offset}, but the response of pair {mark.pair} has {len(response)} characters. "
            "Count from 0 at the start of the response.",
        )
        token = int(np.searchsorted(np.cumsum([len(text) for text in tokens]), offset, side="right"))
        self.counts["before" if token < fork else "at" if token == fork else "after"] += 1
        self.after_by_chance += token / len(tokens)


def _integer(row: Row, name: str) -> int | None:
    text = row.text(name)
    if text is None:
        return None
    digits = text.strip().removesuffix(".0")  # pandas writes a column with blanks as floats
    require(digits.isdecimal(), f"{row.where}: `{name}` is {text[:40]!r}; it must be a whole number from 0.")
    return int(digits)
