"""The one resumable runner: a stage is a folder of Parquet shards, each made once by whoever gets to it first."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import Timeout
from tqdm.auto import tqdm

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.storage.atomic import atomic, produce_once

Advance = Callable[[int], object]
"""Moves the progress bar on by a number of rows."""


@dataclass(frozen=True)
class Stage:
    folder: Path
    rows: int
    shard_size: int

    @property
    def name(self) -> str:
        return self.folder.name.partition("-")[0]

    @property
    def spans(self) -> list[range]:
        """The rows of each shard. They depend on the data alone, never on the number of ranks."""
        return [range(start, min(start + self.shard_size, self.rows)) for start in range(0, self.rows, self.shard_size)]

    def path(self, span: range) -> Path:
        return self.folder / f"{span.start:09d}.parquet"

    def read(self, span: range, columns: list[str] | None = None) -> pa.Table:
        try:
            with pq.ParquetFile(self.path(span)) as file:
                return file.read(columns, use_threads=False)
        except (pa.ArrowInvalid, OSError) as error:
            raise CGPOError(f"The cached {self.path(span)} cannot be read. Delete it and run again.") from error

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        return (self.read(span, columns) for span in self.spans)

    def take(self, rows: Sequence[int], columns: list[str] | None = None) -> pa.Table:
        """The given rows, which are in ascending order."""
        spans = self.spans[rows[0] // self.shard_size : rows[-1] // self.shard_size + 1]
        table = pa.concat_tables(self.read(span, columns) for span in spans)
        return table.take([row - spans[0].start for row in rows])

    def write(self, span: range, table: pa.Table) -> None:
        with atomic(self.path(span)) as draft:
            pq.write_table(table, draft)

    def run(self, compute: Callable[[range, Advance], pa.Table], *, rank: int = 0, world_size: int = 1) -> int:
        """Return once every shard exists, with the number of rows that this process computed.

        A process starts with its own share, then takes what is still free, then waits for the rest. Locks are the
        only coordination, so ranks and unrelated jobs divide the work alike, and no collective can time out.
        """
        todo = [span for span in self.spans if not self.path(span).exists()]
        todo.sort(key=lambda span: (span.start // self.shard_size - rank) % world_size)
        computed = 0
        cached = self.rows - sum(map(len, todo))
        with tqdm(desc=self.name, total=self.rows, initial=cached, disable=rank > 0 or not todo, mininterval=1) as bar:

            def make(span: range, _: Path) -> None:
                nonlocal computed
                self.write(span, compute(span, bar.update))
                computed += len(span)

            for wait in (False, True):
                for span in todo:
                    with suppress(Timeout):
                        produce_once(self.path(span), partial(make, span), wait=wait)
                    bar.update(max(0, cached + computed - bar.n))
            bar.update(self.rows - bar.n)
        return computed
