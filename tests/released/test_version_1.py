"""What format version 1 wrote still opens whole."""

import re
import shutil
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import tiny
import torch

from cgpo_lightning import CGPOModule
from cgpo_lightning.checkpoints import read_weights
from cgpo_lightning.cli import main
from cgpo_lightning.models.source import ModelSource

RUNS = ["fp32", "bf16", "lora", "8bit", "stochastic"]


@pytest.fixture(autouse=True)
def released(isolated):
    with tarfile.open(Path(__file__).with_name("version-1.tar.xz")) as archive:
        archive.extractall(filter="data")
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_to_the_weights_that_it_reached_then(name):
    [run] = Path(name).iterdir()
    middle, end = (dict(read_weights(run / f"checkpoints/step-{step}.ckpt")) for step in (2, 4))
    metrics = {column: tiny.metric(run, column) for column in ("train/loss", "train/learning_rate", "val/loss")}
    shutil.rmtree(run / "checkpoints/step-4.ckpt")
    main(["fit", f"--config={run / 'config.yaml'}", "--ckpt_path=last"])
    exact = name in ("fp32", "lora")  # bf16 kernels differ from one CPU to another
    error = tiny.relative_error(dict(read_weights(run / "checkpoints/step-4.ckpt")), end, middle)
    assert error < (1e-3 if exact else 0.15 if name == "stochastic" else 0.03)
    for column, values in metrics.items():
        assert tiny.metric(run, column) == pytest.approx(values, rel=1e-5 if exact else 1e-2)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_exports_loads_and_reports(name):
    [run] = Path(name).iterdir()
    checkpoint, page = run / "checkpoints/step-4.ckpt", (run / "report.html").read_text()
    main(["export", f"--checkpoint={checkpoint}", "--policy=policy", "--output=exported"])
    module = CGPOModule.load_from_checkpoint(checkpoint, policy="policy")
    assert module.hparams.learning_rate == 1e-3
    assert tiny.relative_error(tiny.weights(module), dict(read_weights(checkpoint))) == 0
    main(["report", str(run)])
    shown = r'(?s)(?:class="big[^>]*>|id="data">)([^<]*)<'  # the accuracies, and the pairs
    assert re.findall(shown, page) == re.findall(shown, (run / "report.html").read_text()) != []
    # In bf16, version 1 rounded each weight to the nearest value.
    error = tiny.relative_error(tiny.saved_weights("exported"), tiny.saved_weights(run / "model"))
    assert error < (4e-3 if name in ("bf16", "8bit") else 1e-6)


def test_a_finished_run_is_known_as_finished_and_its_answers_must_stay(capsys):
    [run] = Path("fp32").iterdir()
    main(["fit", f"--config={run / 'config.yaml'}", "--ckpt_path=last"])
    assert "already finished" in capsys.readouterr().out
    rows = tiny.read_jsonl(run / "accuracy/before.jsonl")
    tiny.write_jsonl(run / "accuracy/before.jsonl", [rows[0] | {"answer": "-1"}, *rows[1:]])
    with pytest.raises(SystemExit):
        main(["fit", f"--config={run / 'config.yaml'}", "--ckpt_path=last"])
    assert "data.validation_problems changed" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["pairs.jsonl", "pairs.parquet"])
def test_a_pairs_file_keeps_every_column(name):
    main(["build", "--config=config.yaml", f"--data.pairs={name}", "--output=again.parquet"])
    old = pq.read_table("pairs.parquet")
    assert pq.read_table("again.parquet").select(old.column_names).to_pylist() == old.to_pylist()


def test_the_cache_serves_every_stage_without_loading_weights(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(ModelSource, "load", lambda *_, **__: pytest.fail("weights were loaded"))
        main(["build", "--config=config.yaml", "--output=again.jsonl"])
        options = ["--model=policy", "--benchmark=arithmetic:6", "--max_new_tokens=12", "--precision=fp32"]
        main(["evaluate", *options, "--cache_dir=cache", "--output=new.jsonl"])
    assert tiny.read_jsonl("again.jsonl") == tiny.read_jsonl("pairs.jsonl")
    main(["compare", "results.jsonl", "new.jsonl"])
    assert "+0.0" in capsys.readouterr().out
    references = sorted(Path("cache").glob("reference-*"))
    main(["fit", "--config=config.yaml"])
    assert sorted(Path("cache").glob("reference-*")) == references
