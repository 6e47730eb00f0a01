"""Checkers with scores, retries and limits, and the cache of their verdicts."""

import asyncio
import importlib
import json
import re
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import tiny

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.evaluation.grade import grade
from cgpo_lightning.grading import Grader, checker_options, checking, grader_identity
from cgpo_lightning.problems.checker import CheckedRow
from cgpo_lightning.storage.cache import entries

MANUAL = Path(__file__).parents[2] / "docs/tasks.md"
EXAMPLES = dict(re.findall(r"(?ms)^cat > (\S+) <<'END'\n(.*?)^END$", MANUAL.read_text()))


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(checking, "FIRST_PAUSE", 0)


@pytest.fixture
def load(monkeypatch):
    """Imports a source as a new process would."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(Path.cwd())

    def load(source, name="own_checker"):
        Path(f"{name}.py").write_text(source)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    return load


def score(checker, responses, cache_dir=None, **row):
    with Grader(cache_dir) as grader:
        return grader.score(responses, [CheckedRow(checker, row, "a.csv, line 2")] * len(responses))


def identity(checker):
    return grader_identity(CheckedRow(checker, {}, ""))


def calls():
    """The checkers here note their calls in a file, which is no part of their identity."""
    lines = Path("calls").read_text().split() if Path("calls").exists() else []
    Path("calls").unlink(missing_ok=True)
    return Counter(lines)


def note(response):
    with open("calls", "a") as file:
        print(response, file=file)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.True_, 1),
        (0.25, 0.25),
        (None, None),
        ({"form": True, "facts": 0.5}, 0.75),
        ({"score": 0.5, "length": 80, "guess": "B"}, 0.5),
        ({"form": 1, "facts": None}, None),
    ],
)
def test_what_a_checker_may_return(value, expected):
    verdicts = Grader().submit(["a", ""], [CheckedRow(lambda *_: value, {}, "")] * 2)
    assert verdicts.scores() == [expected, 0]
    assert verdicts.result() == [expected == 1, False]


@pytest.mark.parametrize("value", [1.5, -1, float("nan"), "1", [1], {}, {"a": 2}, {"a": {"b": 1}}])
def test_anything_else_is_refused(value):
    with pytest.raises(CGPOError, match=r"a.csv, line 2: the checker .* returned"):
        score(lambda *_: value, ["a"])


async def exits(*_):
    sys.exit(0)


@pytest.mark.parametrize("checker", [lambda *_: sys.exit(0), exits])
def test_an_exit_is_an_error_that_names_the_row(checker):
    with pytest.raises(CGPOError, match=r"a.csv, line 2: the checker .* raised SystemExit"):
        score(checker, ["a"])


def test_a_verdict_is_cached_by_response_and_row_and_a_missing_one_is_not():
    def check(response, row):
        note(response)
        return None if response == "down" else response == row["correct"]

    assert score(check, ["a", "b", "a", "down"], "own", correct="a") == [1, 0, 1, None]
    assert calls() == {"a": 1, "b": 1, "down": 1}
    [folder] = entries(Path("own"))
    with next(folder.iterdir()).open("a") as file:
        file.write('["a killed wri')
    assert score(check, ["a", "b", "down"], "own", correct="a") == [1, 0, None]
    assert calls() == {"down": 1}
    assert score(check, ["a", "b"], "own", correct="b") == [0, 1]


def test_async_calls_overlap_up_to_their_limit():
    barrier, running, most = asyncio.Barrier(4), set(), []

    @checker_options(concurrency=4, seconds=30, retries=0)
    async def check(response, row):
        running.add(response)
        most.append(len(running))
        await barrier.wait()
        running.remove(response)
        return True

    assert score(check, list("abcdefghijkl")) == [1] * 12
    assert max(most) == 4


def test_an_async_call_is_retried_and_then_gives_no_verdict_or_its_error():
    @checker_options(retries=2, seconds=0.05)
    async def check(response, row):
        note(response)
        if response == "hangs":
            await asyncio.Event().wait()
        if response == "broken" or (response == "flaky" and Path("calls").read_text().count("flaky") < 3):
            raise ConnectionError
        return None if response == "down" else True

    assert score(check, ["flaky", "hangs", "down"]) == [1, None, None]
    assert calls() == {"flaky": 3, "hangs": 3, "down": 3}
    with pytest.raises(CGPOError, match=r"line 2: .* raised ConnectionError"):
        score(check, ["broken"])


def test_a_plain_call_that_never_ends_gives_no_verdict():
    @checker_options(seconds=0.5)
    def check(response, row):
        try:
            return bool(re.fullmatch("(a+)+", response))
        except Exception:
            return False

    assert score(check, ["a" * 80 + "b", "aa"]) == [None, 1]


@pytest.mark.parametrize("options", [{"concurrency": 8}, {"seconds": 0}, {"files": "a.db"}, {"mends": "the old one"}])
def test_an_option_that_cannot_work_is_refused(options):
    with pytest.raises(CGPOError, match=next(iter(options))):
        checker_options(**options)(lambda *_: True)


STATEFUL = """
import os, sqlite3, tempfile
from cgpo_lightning.grading import checker_options
FOLDER = tempfile.mkdtemp(dir=".")
SCRATCH = os.path.join(FOLDER, "scratch")
DATABASE = sqlite3.connect(":memory:")
LEAST = int(os.environ["LEAST"])
@checker_options(files=["data"], seconds=5)
def check(response, row):
    return bool(SCRATCH and DATABASE) and len(response) > LEAST
"""


def test_the_identity_is_the_code_and_the_data_but_not_the_state_or_the_limits(load, monkeypatch):
    monkeypatch.setenv("LEAST", "1")
    with pytest.raises(CGPOError, match="data, which does not exist"):
        identity(load(STATEFUL).check)
    Path("data").mkdir()
    Path("data/words").write_text("one")
    first = identity(load(STATEFUL).check)
    assert first and first == identity(load(STATEFUL.replace("seconds=5", "seconds=50")).check)
    others = [identity(load(STATEFUL.replace(old, new)).check) for old, new in [(":memory:", ""), ("scratch", "s")]]
    monkeypatch.setenv("LEAST", "2")
    others.append(identity(load(STATEFUL).check))
    Path("data/more").write_text("two")
    others.append(identity(load(STATEFUL).check))
    assert len({first, *others}) == 5


def test_a_mended_checker_keeps_the_verdicts_only_when_it_says_so():
    def mended(response, row):
        note(response)
        return response.isdigit() and int(response) > 1

    with pytest.raises(CGPOError, match="raised ValueError") as caught:
        score(lambda response, _: int(response) > 1, ["1", "2", "x"])
    assert score(mended, ["1"]) == [0] and calls() == {"1": 1}
    checker_options(mends=re.search(r"mends='(\w+)'", str(caught.value))[1])(mended)
    assert score(mended, ["1", "2", "x"]) == [0, 1, 0] and calls() == {"x": 1}


def test_results_hold_scores_and_keep_a_score_column_of_the_users(capsys):
    def check(response, row):
        return None if response == "down" else {"near": response == row["score"], "form": True}

    rows = [{"response": response, "score": "4"} for response in ("4", "5", "down")]
    grade(tiny.write_jsonl("in.jsonl", rows), "once.jsonl", checker=check)
    grade("once.jsonl", "twice.jsonl", checker=check, cache_dir="other")
    results = tiny.read_jsonl("twice.jsonl")
    assert results == tiny.read_jsonl("once.jsonl")
    assert [(row["correct"], row["score"]) for row in results] == [(True, 1), (False, 0.5), (False, None)]
    assert results[1]["named_scores"] == {"near": 0, "form": 1, "score": 0.5} and results[1]["input_score"] == "4"
    assert "Mean score 0.750.\nonce.jsonl has no verdict on 1 response" in capsys.readouterr().out


def test_the_manuals_judge_does_not_cache_an_outage(load, monkeypatch):
    asked, down = [], threading.Event()

    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(prompt := self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(503 if down.is_set() else 200)
            self.end_headers()
            reply = {"content": "Yes." if "Response: blue" in prompt else "No"}
            self.wfile.write(json.dumps({"choices": [{"message": reply}]}).encode())

    def run():
        return score(load(EXAMPLES["judge.py"]).check, ["blue", "red"], question="The sky?", reference="Blue")

    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("JUDGE_URL", f"http://127.0.0.1:{server.server_port}")
        down.set()
        assert run() == [None, None] and len(asked) == 8
        down.clear()
        assert run() == [1, 0] and len(asked) == 10
        assert run() == [1, 0] and len(asked) == 10
        server.shutdown()


def test_the_manuals_adapters_call_trls_and_verls_functions(load):
    rewards = """
def reward_func(completions, truth, **kwargs):
    return [float(chat[0]["content"] == wanted) for chat, wanted in zip(completions, truth)]
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth), "pred": solution_str}
"""
    load(rewards, "my_rewards")
    adapters = load(EXAMPLES["adapters.py"])
    assert score(adapters.from_trl, ["4", "5"], prompt=[{"role": "user", "content": "2 + 2?"}], truth="4") == [1, 0]
    assert score(adapters.from_verl, ["4", "5"], data_source="sums", reward_model={"ground_truth": "4"}) == [1, 0]
