import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.problems.task import read_problems

ROWS = [("Bond's number, in full?", "007"), ("一半是多少；\n请回答", "1/2"), ('Say "x"', "18")]
CSV = 'question,answer\n"Bond\'s number, in full?",007\n"一半是多少；\n请回答",1/2\n"Say ""x""",18\n'
RECORDS = [{"question": question, "answer": answer} for question, answer in ROWS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SAVED = {
    "clean.csv": CSV.encode(),
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n").encode(),
    "semicolons.csv": CSV.replace("question,", "question;").replace('",', '";').encode(),
    "tabs.tsv": CSV.replace("question,", "question\t").replace('",', '"\t').encode(),
    "blank.csv": f"\n,\n{CSV}\n,\n".encode(),
    "UPPER.CSV": CSV.replace("question,answer", " Question ,ANSWER,").encode(),
    "index.csv": (",question,answer\n" + CSV.partition("\n")[2].replace('"B', '0,"B').replace('\n"', '\n1,"')).encode(),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "bom.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "numbers.jsonl": JSONL.replace('"18"', "18.0").replace("question", "Problem").encode(),
    "list.json": json.dumps(RECORDS, indent=2).encode(),
    "keyed.json": json.dumps(dict(enumerate(RECORDS)), indent=2).encode(),
    "wrapped.json": json.dumps({"version": 2, "examples": RECORDS}).encode(),
    "lines.json": JSONL.encode(),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
}


@pytest.mark.parametrize("name", [*SAVED, "table.parquet"])
def test_a_file_as_people_save_it_reads_as_the_clean_one(name):
    if name in SAVED:
        Path(name).write_bytes(SAVED[name])
    else:
        pq.write_table(pa.Table.from_pylist(RECORDS), name)
    assert [(problem.question, problem.answer) for problem in read_problems(name)] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", f"My problems\n{CSV}".encode(), "title"),
        ("a.csv", f"My problems,\n{CSV}".encode(), "title"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", b"question,answer\nOne, two or three?,3\n", "line 2 has more cells"),
        ("a.csv", b'question,answer\n"Open,1\nNext,2\n', "quotes"),
        ("a.csv", b"question,Question\na,b\n", "rename one"),
        ("a.csv", b"question,prompt\na,b\n", "question and prompt could each be meant"),
        ("a.csv", b"question,answer\n,3\n", "line 2: the question"),
        ("a.tsv", b"How many legs has a cat?\t4\n", "the header is missing"),
        ("a.csv", b"question,answer\na,1\nb,#REF!\n", "line 3: `answer` is #REF!"),
        ("a.csv", b"question,answer\na,NaN\n", "line 2: `answer` is NaN"),
        ("a.csv", b"question;answer\na;2,5\n", "line 2: `answer` is 2,5.*decimal"),
        ("a.csv", b"", "no rows"),
        ("a.jsonl", b'{"question": "a"}\n{"question": \n', "line 2: not valid JSON"),
        ("a.jsonl", b'{"question": "a", "answer": [1, 2]}\n', "holds a list"),
        ("a.jsonl", b'{"question": "a\\ud800"}\n', "line 1"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:40], "cannot be read"),
        ("a.parquet", b"text", "cannot be read"),
        ("a.xlsx", b"PK", "unknown file type"),
    ],
)
def test_an_ambiguous_or_broken_file_is_refused_with_the_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(CGPOError, match=message) as caught:
        read_problems(name)
    assert name in str(caught.value)


def test_a_hub_data_set_is_read_by_config_and_split(monkeypatch):
    calls = []
    monkeypatch.setattr("datasets.load_dataset", lambda *args, split: calls.append((*args, split)) or RECORDS)
    for source in ("owner/name", "owner/name:test", "owner/name:main:test"):
        assert len(read_problems(source)) == 3
    assert calls == [("owner/name", "train"), ("owner/name", "test"), ("owner/name", "main", "test")]
