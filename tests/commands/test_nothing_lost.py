"""Nothing of the user's is destroyed or published, and each failure is one clear line."""

import errno
import gzip
import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import tiny
import torch
from filelock import FileLock
from lightning.pytorch.loggers.logger import DummyLogger
from safetensors.torch import save_file

from cgpo_lightning import CGPODataModule, CGPOModule
from cgpo_lightning.cli import explain, main
from cgpo_lightning.models.source import ModelSource
from cgpo_lightning.runs import accuracy
from cgpo_lightning.sharing import REWARD_WEIGHTS, shareable
from cgpo_lightning.storage import tables
from cgpo_lightning.training import scoring


def fit(policy, *more):
    data = ["--data.problems=arithmetic:4", "--data.reward=LogitsReward", "--data.max_new_tokens=4"]
    trainer = [
        "--trainer.max_steps=4",
        "--checkpoint.every_n_steps=2",
        "--trainer.precision=32-true",
        "--ckpt_path=last",
    ]
    constant = ["--model.schedule=constant", "--model.warmup_ratio=0", "--model.learning_rate=1e-3"]
    return ["fit", f"--model.policy={policy}", *data, *trainer, *constant, *more]


@pytest.fixture
def run(llama):
    main(fit(llama))
    return next(Path("runs").iterdir())


def error_of(arguments, capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    [line] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    return line


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in (folder, *folder.rglob("*"))
    }


def test_a_finished_run_is_not_touched_and_a_longer_one_keeps_the_users_files(llama, run, capsys):
    (run / "model/.git").mkdir()
    for name in ("model/.git/HEAD", "model/mine.gguf"):
        (run / name).write_text("mine")
    before, weights = snapshot(run), {name: w.clone() for name, w in tiny.saved_weights(run / "model").items()}
    main(fit(llama))
    assert "already finished" in capsys.readouterr().out and snapshot(run) == before
    main(fit(llama, "--trainer.max_steps=6"))
    assert tiny.relative_error(tiny.saved_weights(run / "model"), weights) > 0
    assert (run / "model/.git/HEAD").read_text() == (run / "model/mine.gguf").read_text() == "mine"


def test_clearing_the_cache_deletes_only_its_own_entries_and_says_when_it_cannot(llama, run, capsys, monkeypatch):
    root = Path("cache/cgpo_lightning")
    mine = [root / f"{word}-{'a' * 32}" for word in ("backup", "samples")]
    for folder in mine:
        folder.mkdir()
        (folder / "thesis.txt").touch()
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_, **__: False)
        assert "cannot be written to" in error_of(["cache", "--clear=true"], capsys)
    main(["cache", "--clear=true"])
    assert sorted(root.iterdir()) == mine


def test_a_second_job_on_one_run_is_locked_out(llama, run, capsys):
    metrics = (run / "metrics.csv").read_text()
    with FileLock(run / ".lock"):
        assert "Another job is training in" in error_of(fit(llama, "--trainer.max_steps=6"), capsys)
    assert (run / "metrics.csv").read_text() == metrics


def test_ctrl_c_saves_and_says_so(llama, monkeypatch, capsys):
    monkeypatch.setenv("INTERRUPT", "SIGINT 3 step 0")
    with pytest.raises(SystemExit, match="130"):
        main(fit(llama, "--trainer.callbacks+=plugins.Interrupt"))
    assert "Stopped at step 3, which is saved" in capsys.readouterr().out and list(Path("runs").glob("*/*/step-3.ckpt"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize(
    "place", [(accuracy, "measure"), (scoring.TrainableModel, "branch_logprobs")], ids=["accuracy", "reference"]
)
def test_a_signal_before_training_stops_at_once_and_the_command_goes_on(llama, monkeypatch, capsys, number, place):
    command = fit(llama, "--data.validation_problems=arithmetic:2")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130" if number == signal.SIGINT else "143"):
        patch.setattr(*place, lambda *_: signal.raise_signal(number))
        main(command)
    assert "Stopped. Finished shards" in capsys.readouterr().err
    main(command)
    assert "every stage was in the cache" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["meta.pt", ".metadata", "__0_0.distcp"])
def test_last_passes_over_a_damaged_checkpoint_and_a_named_one_is_refused(llama, run, capsys, name):
    weights = {name: weight.clone() for name, weight in tiny.saved_weights(run / "model").items()}
    newest = run / "checkpoints/step-4.ckpt"
    (newest / name).write_bytes(b"")
    for command in (fit(llama, f"--ckpt_path={newest}"), ["export", f"--checkpoint={newest}", "--output=out"]):
        assert f"step-4.ckpt is damaged: its {name}" in error_of(command, capsys)
    main(fit(llama, "--model.beta=0.5"))
    assert "starting afresh" in capsys.readouterr().out
    main(fit(llama))
    assert re.search(r"(?s)step-4.ckpt is damaged.*Going on from \S*step-2", capsys.readouterr().out)
    assert tiny.relative_error(tiny.saved_weights(run / "model"), weights) == 0


@pytest.mark.parametrize("name", ["pairs.parquet", "run.json"])
def test_a_damaged_file_of_a_run_is_named(llama, run, capsys, name):
    (run / name).write_bytes((run / name).read_bytes()[: 100 if name == "pairs.parquet" else 0])
    assert name in error_of(fit(llama, "--trainer.max_steps=6"), capsys)
    assert name in error_of(["report", str(run)], capsys)


def test_an_empty_config_of_a_run_is_refused_or_written_again(llama, run, capsys):
    (run / "config.yaml").write_text("")
    assert "sets nothing" in error_of(["fit", f"--config={run / 'config.yaml'}"], capsys)
    main(fit(llama, "--trainer.max_steps=6"))
    assert "max_steps: 6" in (run / "config.yaml").read_text()


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
@pytest.mark.parametrize("damage", ["not finite", "cut short"])
def test_damaged_weights_are_named_as_the_cause(models, capsys, kind, damage):
    file = Path(shutil.copytree(models(kind), "policy"), "model.safetensors")
    if damage == "cut short":
        file.write_bytes(file.read_bytes()[:-999])
    else:
        save_file({name: weight * torch.nan for name, weight in tiny.saved_weights("policy").items()}, file)
    pairs = tiny.write_jsonl("pairs.jsonl", tiny.make_pairs(2))
    for command in (
        ["evaluate", "--model=policy", "--benchmark=arithmetic:2", "--output=o.jsonl"],
        fit("policy", f"--data.pairs={pairs}"),
    ):
        assert damage in error_of(command, capsys)


@pytest.mark.parametrize("option", ["data.cache_dir", "trainer.default_root_dir"])
def test_a_read_only_folder_is_refused_before_weights_load(llama, capsys, monkeypatch, option):
    Path("locked").mkdir()
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, *more, **k: "locked" not in str(path) and access(path, *more, **k))
    monkeypatch.setattr(ModelSource, "load", lambda *_, **__: pytest.fail("weights were loaded"))
    assert re.search(
        f"locked cannot be written to.*{option.partition('.')[2]}", error_of(fit(llama, f"--{option}=locked/x"), capsys)
    )
    assert "Read-only" in explain(OSError(errno.EROFS, "Read-only file system", "x"))


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
@pytest.mark.parametrize(
    ("value", "cause"),
    [("[" * 100_000 + "]" * 100_000, "nested too deeply"), ("9" * 5000, "digits")],
    ids=["deep", "long"],
)
def test_json_that_python_cannot_read_is_named(llama, capsys, suffix, value, cause):
    row = f'{{"question": "Why?", "answer": {value}}}'
    Path(f"problems.{suffix}").write_text(row if suffix == "jsonl" else f"[{row}]")
    assert re.search(
        f"problems.{suffix}, .*line 1.*{cause}", error_of(fit(llama, f"--data.problems=problems.{suffix}"), capsys)
    )
    Path("own.yaml").write_text(f"data: {{seed: {value}}}")
    assert "own.yaml has a value that is too deep or too long" in error_of(fit(llama, "--config=own.yaml"), capsys)


@pytest.mark.parametrize(("suffix", "start"), [("jsonl", b"{"), ("csv", b"q"), ("json", b"["), ("json", b"{")])
def test_a_huge_line_is_refused_at_the_limit_and_read_no_further(llama, capsys, monkeypatch, suffix, start):
    monkeypatch.setattr(tables, "MAX_LINE", 1000)
    monkeypatch.setattr(tables, "MAX_JSON_LIST", 1000)
    Path(f"bomb.{suffix}.gz").write_bytes(
        gzip.compress(start + b"a" * 10**7)[:-20]
    )  # reading it all would fail on its end
    assert "over the limit of 1,000 characters" in error_of(fit(llama, f"--data.problems=bomb.{suffix}.gz"), capsys)


def test_a_killed_rank_gives_no_traceback(llama):
    command = fit(llama, "--trainer.devices=2", "--trainer.callbacks+=plugins.Interrupt")
    process = tiny.start("-m", "cgpo_lightning", *command, env={"INTERRUPT": "SIGKILL 2 step 1"})
    output = tiny.finish(process, code=None)
    assert (
        process.returncode
        and "Traceback" not in output
        and re.search("Another rank ended|terminated with code -9", output)
    ), output


def test_a_tilde_is_the_home_folder_in_every_path(llama, monkeypatch):
    monkeypatch.setenv("HOME", str(home := Path("home").absolute()))
    shutil.copytree(llama, home / "policy")
    tiny.write_jsonl(home / "problems.jsonl", tiny.make_problems(3))
    options = fit(
        "~/policy", "--data.problems=~/problems.jsonl", "--data.cache_dir=~/cache", "--trainer.default_root_dir=~/runs"
    )
    main(options)
    run = f"~/runs/{next((home / 'runs').iterdir()).name}"
    for command in (
        [
            "build",
            *(o for o in options[1:] if "ckpt" not in o),
            "--output=~/pairs.jsonl",
            "--samples_output=~/samples.jsonl",
        ],
        ["validate", f"--config={run}/config.yaml", f"--ckpt_path={run}/checkpoints/step-4.ckpt"],
        ["export", f"--checkpoint={run}/checkpoints/step-4.ckpt", "--output=~/model", "--policy=~/policy"],
        ["evaluate", "--model=~/model", "--benchmark=~/problems.jsonl", "--output=~/a.jsonl", "--max_new_tokens=2"],
        ["grade", "--responses=~/a.jsonl", "--output=~/b.jsonl"],
        ["compare", "~/a.jsonl", "~/b.jsonl", "--markdown=~/table.md"],
        ["report", run, "--output=~/page.html"],
        ["configs", "--copy_to=~/configs"],
    ):
        main(command)
    made = {"pairs.jsonl", "samples.jsonl", "model", "b.jsonl", "table.md", "page.html", "configs"}
    assert made <= {path.name for path in home.iterdir()} and not Path("~").exists()


def test_what_is_meant_for_sharing_holds_nothing_private(llama):
    shutil.copytree(llama, "acme/policy")
    config = json.loads(Path("acme/policy/config.json").read_text())
    Path("acme/policy/config.json").write_text(json.dumps(config | {"_name_or_path": "/clients/acme"}))
    Path("clients/acme").mkdir(parents=True)
    tiny.write_jsonl("clients/acme/train.jsonl", tiny.make_problems(4))
    reward = ["--data.reward=plugins.Remote", "--data.reward.api_key=sk-hunter2", "--data.reward.pin=73190462"]
    reward += ["--data.reward.url=https://me:hunter2@127.0.0.1/score"]
    files = ["--data.problems=clients/acme/train.jsonl", "--data.cache_dir=acme/cache", "--model.lora_rank=2"]
    tiny.finish(
        tiny.start("-m", "cgpo_lightning", *fit("acme/policy", *reward, *files, "--config=wandb", "--model.beta=0.25"))
    )
    [run] = Path("runs").iterdir()
    shutil.rmtree("acme")  # as on another machine
    main(["report", str(run)])
    uploaded = [*run.glob("wandb/offline-*/*.wandb"), *run.glob("wandb/offline-*/files/**/*")]
    for path in (run / "report.html", *(run / "model").rglob("*"), *uploaded):
        assert not path.is_file() or not re.search(b"hunter2|acme|73190462", path.read_bytes()), path
    assert (
        uploaded
        and json.loads((run / "model/cgpo.json").read_text())["recipe"].items()
        >= {"model.beta": 0.25, "data.reward": "Remote"}.items()
    )


def test_validation_and_a_users_own_mapping_share_nothing_either(llama):
    class Listening(DummyLogger):
        def log_hyperparams(self, options):
            heard.update(options)

    heard, reward = {}, {"class_path": "Own", "init_args": {"servers": {"https://me:hunter2@judge": 1.0}}}
    data = CGPODataModule(llama, pairs=tiny.make_pairs(2))
    tiny.make_trainer(logger=Listening()).validate(CGPOModule(llama), datamodule=data, verbose=False)
    assert heard["beta"] == 0.1 and llama not in str(heard)
    assert "hunter2" not in str(shareable({"data": {"reward": reward}}))
    assert "acme" not in str(shareable({"data.reward": {"model": "clients/acme"}, REWARD_WEIGHTS: "hash"}))
