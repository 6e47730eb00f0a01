import gzip
import json
import re
import subprocess
import sys

import pytest

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.report import sample
from cgpo_lightning.report.page import report

TEXT = {"prompt": "1 + 1 =", "chosen": " 2", "rejected": " 3"}
IDS = {"prefix_ids": [1, 2], "chosen_ids": [3], "rejected_ids": [4, 5]}


def render(path):
    report(str(path))
    return (path / "report.html" if path.is_dir() else path.with_suffix(".html")).read_text(encoding="utf-8")


def cards(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page, re.DOTALL)[1])


def test_a_run_shows_its_outcome_first(run, capsys):
    page = render(run)
    assert capsys.readouterr().out == f"Report: {run / 'report.html'}\n"
    parts = ["owner/<wbr>tiny", "2 held out", "40.0%", "47.5%", "+7.5", "Accuracy rose", "Loss", 'id="pairs"']
    parts += ["Tokens per pair", "Kinds of token", "Dropped: equal rewards", "3 of 25 responses"]
    places = [page.index(part) for part in parts]
    assert places == sorted(places)
    assert "Not finite, and not drawn: 1, first at step 2." in page
    assert not re.search(r"\b(nan|inf)\b", page)


@pytest.mark.parametrize(
    ("worse", "verdict"),
    [
        (True, "Accuracy fell"),
        (False, "A gain is not shown: the change may be anywhere from -1.0 to +13.0 points."),
    ],
)
def test_the_verdict_follows_the_test(run, worse, verdict):
    outcome = json.loads((run / "outcome.json").read_text())
    outcome["difference"] |= {"value": -0.075, "low": -0.13, "high": -0.02} if worse else {"low": -0.01, "p_value": 0.2}
    (run / "outcome.json").write_text(json.dumps(outcome | {"significantly_worse": worse}))
    assert verdict in render(run)


def test_an_unfinished_run_says_what_is_missing(pair, save):
    page = render(save([pair(tokens=["one"])]).parent)
    assert "No accuracy before and after" in page and "No training curves" in page
    assert len(cards(page)) == 1


@pytest.mark.parametrize("name", ["mine.parquet", "mine.jsonl"])
@pytest.mark.parametrize(("row", "rejected"), [(TEXT, " 3"), (IDS, "4 5")])
def test_ready_made_pairs_show_what_they_can(save, name, row, rejected):
    page = render(save([{column.upper(): cell for column, cell in row.items()} | {"sample": "theirs"}], name))
    assert cards(page)[0]["rejected"]["text"] == rejected
    assert "No confidences" in page
    assert ("No branch lengths" in page) == (row is TEXT)


def test_formats_give_the_same_pairs(pair, save, tmp_path):
    rows = [pair(seed) for seed in range(5)]
    (tmp_path / "zipped.jsonl.gz").write_bytes(gzip.compress(save(rows, "plain.jsonl").read_bytes()))
    report(str(tmp_path / "zipped.jsonl.gz"))
    assert cards((tmp_path / "zipped.html").read_text(encoding="utf-8")) == cards(render(save(rows)))


def test_whole_responses_are_shown_from_the_fork(pair, save):
    row = pair(tokens=["We", " add", " 2"], fork=2, whole=True)
    (card,) = cards(render(save([row])))
    assert card["chosen"] == {"text": row["chosen"].removeprefix("We add"), "size": len(row["chosen_confidences"])}


@pytest.mark.parametrize(("limit", "value"), [("MAX_PAIRS", 10), ("MAX_BYTES", 10_000)])
def test_the_sample_is_stated_spread_and_independent_of_batches(pair, save, monkeypatch, limit, value):
    monkeypatch.setattr(sample, limit, value)
    rows = [pair(seed) for seed in range(200)]
    page = render(save(rows, row_group_size=7))
    numbers = [card["pair"] for card in cards(page)]
    assert f"A random sample of {len(numbers)} of the 200 pairs (seed 0)" in page
    assert min(numbers) < 100 < max(numbers)
    assert cards(page) == cards(render(save(rows, row_group_size=200)))


def test_long_responses_stay_under_10_mb(pair, save):
    long = pair(tokens=["<<<<<<<<<<"] * 30_000, fork=20_000, chosen="你" * 100_000)
    path = save([long] * 80)
    card = cards(render(path))[0]
    assert path.with_suffix(".html").stat().st_size < 10_000_000
    assert (card["size"], card["start"], len(card["tokens"])) == (30_000, 18_500, 2000)
    assert "92,000 characters not shown" in card["chosen"]["text"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fork": 2}, "pair 2: `fork` is not an index"),
        ({"chosen_candidate": -1}, "pair 2: `chosen_candidate` is not an index"),
        ({"confidences": [0.5]}, "pair 2: `confidences` and `response_tokens` differ"),
        ({"confidences": [float("nan"), 0.5]}, "pair 2: `confidences` holds a value outside"),
        ({"chosen_confidences": []}, "pair 2: `chosen_confidences` is empty"),
        ({"candidate_rewards": [float("inf")] * 8}, "pair 2: `candidate_rewards` holds"),
        ({"response_tokens": ["a", None]}, "pair 2: `response_tokens` holds a null"),
        ({"chosen_ids": "1 2"}, "line 2: `chosen_ids` must be a list of integers"),
        ({"prompt": [{"role": "user"}]}, "line 2: `prompt` holds a list"),
        ({"chosen": None, "chosen_ids": None}, "pair 2: a pair needs"),
    ],
)
def test_a_bad_pair_is_named(pair, save, change, message):
    with pytest.raises(CGPOError, match=message):
        render(save([pair(), pair(tokens=["a", "b"]) | change], "pairs.jsonl"))


@pytest.mark.parametrize("name", ["pairs.parquet", "config.yaml", "metrics.csv", "outcome.json"])
def test_a_damaged_file_of_a_run_is_named_in_one_line(run, name):
    (run / name).write_text("{[broken\nrow\n")
    with pytest.raises(CGPOError, match=rf"\A.*{name}.*\Z"):
        render(run)


def test_wrong_paths_are_refused(save, tmp_path):
    pairs = str(save([TEXT], "pairs.jsonl"))
    for arguments, message in [
        (["owner/name"], "no such file or folder"),
        ([str(tmp_path)], "holds no pairs.parquet"),
        ([str(save([], "empty.jsonl"))], "holds no pairs"),
        ([str(save([{"question": "q"}], "problems.parquet"))], "a pair needs"),
        ([str(save([TEXT | {"prompt": [{"role": "user"}]}], "chat.parquet"))], "`prompt` must be one string"),
        ([pairs, pairs], "not an HTML file"),
        ([pairs, f"{pairs}/page.html"], "cannot be written"),
        ([pairs, None, str(save([{"pair": 1, "offset": 0}], "marks.jsonl"))], "needs confidences"),
    ]:
        with pytest.raises(CGPOError, match=message):
            report(*arguments)


def test_the_report_loads_no_training_library():
    code = "import sys, cgpo_lightning.report.page; print({'torch', 'transformers', 'lightning'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
