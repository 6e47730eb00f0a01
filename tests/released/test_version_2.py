"""What format version 2 wrote, on Python 3.12, still opens whole."""

import json
import re
import sys
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import tiny

from cgpo_lightning.checkpoints import read_weights
from cgpo_lightning.cli import main
from cgpo_lightning.models.source import ModelSource

PAPER = ["--data.limit=12", "--trainer.max_epochs=2", "--data.reward=task.ByToken"]


@pytest.fixture(autouse=True)
def released(isolated, monkeypatch):
    with tarfile.open(Path(__file__).with_name("version-2.tar.xz")) as archive:
        archive.extractall(filter="data")
    monkeypatch.syspath_prepend(".")
    yield
    sys.modules.pop("task", None)


def run_in(name):
    [run] = Path(name).iterdir()
    return run


def resume(name, *options):
    main(["fit", "--config=config.yaml", f"--trainer.default_root_dir={name}", "--ckpt_path=last", *options])
    return run_in(name)


def test_a_run_with_its_own_checker_finishes_its_round_as_it_would_have_and_then_the_rest(capsys):
    run, unbroken = resume("stopped", "--data.rounds=3", "--checkpoint.keep=9"), run_in("finished")
    output = capsys.readouterr().out
    assert "cannot be checked" in output and "Round 3 of 3" in output
    start = dict(read_weights(run / "checkpoints/step-4.ckpt"))
    ours, theirs = (dict(read_weights(folder / "checkpoints/step-5.ckpt")) for folder in (run, unbroken))
    assert tiny.relative_error(ours, theirs, start) < 1e-3
    assert tiny.metric(run, "train/loss")[:5] == pytest.approx(tiny.metric(unbroken, "train/loss")[:5], rel=1e-4)
    assert len(tiny.metric(run, "train/loss")) > 5 and (run / "pairs-round-3.parquet").exists()
    graders = {row["grader"] for path in run.glob("accuracy/*.jsonl") for row in tiny.read_jsonl(path)}
    assert len(graders) == 1 and (run / "report.html").exists() and (run / "model/model.safetensors").exists()


def test_a_run_with_its_own_reward_reaches_the_weights_of_an_unbroken_one():
    run, unbroken = resume("paper-stopped", *PAPER), run_in("paper-finished")
    ours, theirs = (dict(read_weights(folder / "checkpoints/step-8.ckpt")) for folder in (run, unbroken))
    assert tiny.relative_error(ours, theirs, tiny.saved_weights("policy")) < 1e-3


@pytest.mark.parametrize(("name", "options"), [("finished", ["--data.rounds=3"]), ("paper-finished", PAPER)])
def test_a_finished_run_stays_finished_and_exports_and_reports(name, options, capsys):
    run = resume(name, *options)
    assert "already finished" in capsys.readouterr().out
    step, page = json.loads((run / "outcome.json").read_text())["step"], (run / "report.html").read_text()
    main(["export", f"--checkpoint={run}/best/step-{step}.ckpt", "--policy=policy", "--output=exported"])
    assert tiny.relative_error(tiny.saved_weights("exported"), tiny.saved_weights(run / "model")) == 0
    main(["report", str(run)])
    shown = r'(?s)(?:class="big[^>]*>|id="data">)([^<]*)<'  # the accuracies, and the pairs
    assert re.findall(shown, page) == re.findall(shown, (run / "report.html").read_text()) != []


@pytest.mark.parametrize("name", ["trees.jsonl", "trees.parquet"])
def test_a_file_of_trees_keeps_its_branches(name):
    main(["build", "--config=config.yaml", f"--data.pairs={name}", "--output=again.parquet"])
    columns = ["problem_id", "prefix_ids", "chosen_ids", "rejected_ids", "branch_ids", "branch_labels", "chosen"]
    assert pq.read_table("again.parquet", columns=columns) == pq.read_table("trees.parquet", columns=columns)


def test_the_cache_serves_the_papers_stages_and_responses_without_loading_weights(monkeypatch, capsys):
    monkeypatch.setattr(ModelSource, "load", lambda *_, **__: pytest.fail("weights were loaded"))
    main(["build", "--config=config.yaml", "--data.reward=LogitsReward", "--output=again.jsonl"])
    assert tiny.read_jsonl("again.jsonl") == tiny.read_jsonl("pairs.jsonl")
    options = ["--model=policy", "--benchmark=arithmetic:6", "--max_new_tokens=12", "--precision=fp32"]
    main(["evaluate", *options, "--checker=task.check", "--cache_dir=cache", "--output=new.jsonl"])
    main(["compare", "results.jsonl", "new.jsonl"])
    output = capsys.readouterr().out
    assert "+0.0" in output and "from an earlier release" in output and "Warning" not in output
