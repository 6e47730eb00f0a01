"""The one resumable runner: a stage is a folder of Parquet shards, each made once by whoever gets to it first."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.progress import Progress
from cgpo_lightning.storage.atomic import atomic, lock_file

Advance = Callable[[int], object]
"""Moves the progress bar on by a number of rows."""
Rows = Callable[[Iterable[range]], Iterable[tuple[int, Any]]]
"""Reads the spans of the shards to make, and yields each of their rows with its index, in any order."""


def ids_digest(sequences: Iterable[Any]) -> str:
    running = hashlib.sha256()
    for ids in sequences:
        running.update(np.asarray(ids, dtype=np.int32).tobytes() + b"\xff" * 4)
    return running.hexdigest()


@dataclass(frozen=True)
class Workers:
    """The processes that divide a job's stages."""

    rank: int = 0
    count: int = 1
    job: str = ""
    """A random name that they share."""
    wait: Callable[[], object] = tuple
    """Each calls this when its own shards are done. Ranks that decode in lockstep wait for each other in it."""


_ALONE = Workers()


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
        return list(map(self._span, range(0, self.rows, self.shard_size)))

    def _span(self, start: int) -> range:
        return range(start, min(start + self.shard_size, self.rows))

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

    def notes(self, span: range) -> dict[str, str]:
        return {key.decode(): value.decode() for key, value in (self.read(span, []).schema.metadata or {}).items()}

    def content(self, columns: list[str]) -> str:
        """A hash of the output. In bf16, rebuilding a stage can change its tokens, so later keys use this too."""
        return ids_digest(c.combine_chunks().flatten() for table in self.tables(columns) for c in table.columns)

    def write(self, span: range, table: pa.Table) -> None:
        with atomic(self.path(span)) as draft:
            pq.write_table(table, draft)

    def run(self, compute: Callable[[range, Advance], pa.Table], workers: Workers = _ALONE) -> int:
        """Make the missing shards one after another. Returns the number of rows that this process computed."""
        return self._share(lambda spans, advance: ((span, compute(span, advance)) for span in spans), workers)

    def stream(self, compute: Rows, tabulate: Callable[[list[Any]], pa.Table], workers: Workers = _ALONE) -> int:
        """As `run`, but `compute` may start on further shards before it has finished one."""

        def tables(spans: Iterator[range], advance: Advance) -> Iterator[tuple[range, pa.Table]]:
            found = defaultdict[range, dict[int, Any]](dict)
            for index, row in compute(spans):
                span = self._span(index - index % self.shard_size)
                found[span][index] = row
                advance(1)
                if len(found[span]) == len(span):
                    yield span, tabulate([row for _, row in sorted(found.pop(span).items())])

        return self._share(tables, workers)

    def _share(
        self, tables: Callable[[Iterator[range], Advance], Iterator[tuple[range, pa.Table]]], workers: Workers
    ) -> int:
        """Return once every shard exists.

        A process starts with its own share, then takes what is still free, then waits for the rest. Locks are the
        only coordination, so ranks and unrelated jobs divide the work alike, and no collective can time out.
        """
        todo = [span for span in self.spans if not self.path(span).exists()]
        todo.sort(key=lambda span: (span.start // self.shard_size - workers.rank) % workers.count)
        own = [span for span in todo if span.start // self.shard_size % workers.count == workers.rank]
        computed = 0
        locks: dict[range, FileLock] = {}

        def claim(spans: list[range], timeout: int) -> Iterator[range]:
            for span in (span for span in spans if not self.path(span).exists()):
                self.folder.mkdir(parents=True, exist_ok=True)
                with suppress(Timeout):
                    (lock := FileLock(lock_file(self.path(span)))).acquire(timeout)
                    locks[span] = lock
                if span in locks and self.path(span).exists():
                    locks.pop(span).release()
                if span in locks:
                    yield span

        cached = self.rows - sum(map(len, todo))
        with Progress(self.name, self.rows, initial=cached, shown=workers.rank == 0 and bool(todo)) as bar:
            try:  # it waits for one shard at a time, since two processes that waited while holding could deadlock
                for spans, timeout in ((own, 0), (todo, 0), *(([span], -1) for span in todo)):
                    for span, table in tables(claim(spans, timeout), bar.update):
                        self.write(span, table)
                        locks.pop(span).release()
                        computed += len(span)
                        bar.update(max(0, cached + computed - bar.done))
                    if spans is own:
                        workers.wait()
            finally:
                for lock in locks.values():
                    lock.release()
            bar.update(self.rows - bar.done)
        return computed
