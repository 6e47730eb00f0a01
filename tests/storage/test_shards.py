import os
from pathlib import Path

import pyarrow as pa
import pytest

from cgpo_lightning.storage.atomic import atomic
from cgpo_lightning.storage.cache import file_hash
from cgpo_lightning.storage.shards import Stage


def test_a_stage_goes_on_after_its_last_whole_shard():
    stage, calls = Stage(Path("stage-a"), rows=7, shard_size=3), []

    def compute(span, _):
        calls.append(span.start)
        if calls == [0, 3]:
            raise KeyboardInterrupt
        return pa.table({"n": list(span)})

    with pytest.raises(KeyboardInterrupt):
        stage.run(compute)
    assert stage.run(compute) == 4
    assert calls == [0, 3, 3, 6]
    assert pa.concat_tables(stage.tables())["n"].to_pylist() == list(range(7))


def test_rows_of_later_shards_may_finish_first_and_a_failure_frees_the_locks():
    stage = Stage(Path("stage-a"), rows=7, shard_size=3)

    def backwards(spans, fail_at=None):
        for index in reversed([index for span in spans for index in span]):
            if index == fail_at:
                raise KeyboardInterrupt
            yield index, {"n": index}

    with pytest.raises(KeyboardInterrupt):
        stage.stream(lambda spans: backwards(spans, fail_at=1), pa.Table.from_pylist)
    assert stage.stream(backwards, pa.Table.from_pylist) == 3
    assert pa.concat_tables(stage.tables())["n"].to_pylist() == list(range(7))


def test_a_failed_write_leaves_the_old_content_and_no_litter():
    path = Path("out/file")
    with atomic(path) as draft:
        draft.write_text("old")
    with pytest.raises(OSError, match="full"), atomic(path) as draft:
        draft.write_text("new")
        raise OSError("full")
    assert [(file.name, file.read_text()) for file in path.parent.iterdir()] == [("file", "old")]


def test_a_file_that_changes_under_the_same_size_and_time_gets_a_new_hash():
    path = Path("weights")
    path.write_text("one")
    first, stat = file_hash(path, Path("cache")), path.stat()
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        path.write_text("two")
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert file_hash(path, Path("cache")) != first
