import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml
from transformers import AutoModelForCausalLM

from cgpo_lightning.cli import VERBS, explain, main
from cgpo_lightning.commands.parsing import shipped_configs
from cgpo_lightning.models.source import ModelSource


def fit(folder, *more, verb="fit"):
    data = ["--data.problems=arithmetic:12", "--data.reward=LogitsReward", "--data.max_new_tokens=10"]
    return [verb, f"--model.policy={folder}", "--model.learning_rate=1e-3", *data, "--trainer.precision=32-true", *more]


def test_fit_makes_a_run_that_stands_alone_and_a_second_beta_generates_nothing(llama, capsys):
    options = fit(llama, "--data.validation_fraction=0.25", "--data.validation_problems=arithmetic:validation:5")
    output = tiny.finish(tiny.start("-m", "cgpo_lightning", *options, cold=True))
    assert not re.search("warn|deprecat|nanobind|Seed set|GPU available|torchao", output, re.IGNORECASE), output
    assert all(
        part in output
        for part in ("τ", "cut off", "has not shown a better model", "Report: ", "before", "95% interval")
    )
    story = [
        "This run trains",
        "Stage 1 of 5: sample",
        "So few pairs",
        "Accuracy before training",
        "Stage 5 of 5: train",
    ]
    places = [output.index(part) for part in (*story, "A gain is not shown")]
    assert places == sorted(places) and not re.search(r"\x1b|it/s|\|#|█", output)
    [run] = Path("runs").iterdir()
    expected = {"config.yaml", "metrics.csv", "pairs.parquet", "checkpoints", "model", "report.html", "outcome.json"}
    assert expected <= {path.name for path in run.iterdir()}
    losses = tiny.metric(run, "train/loss")
    assert len(losses) == 4 and losses[0] == pytest.approx(math.log(2), abs=1e-5) and losses[-1] < losses[0]
    assert len(tiny.metric(run, "val/accuracy")) == 5

    main(["fit", f"--config={run / 'config.yaml'}", "--model.beta=0.3"])
    assert "nothing: every stage was in the cache" in capsys.readouterr().out
    main(["cache", "--clear=true"])
    main(["validate", f"--config={run / 'config.yaml'}", f"--ckpt_path={run / 'checkpoints/step-4.ckpt'}"])
    assert f"{tiny.metric(run, 'val/loss')[-1]:.5f}"[:-1] in capsys.readouterr().out
    assert not list(Path("cache").glob("*/samples-*")) and tiny.metric(run, "train/loss") == losses


def test_the_help_of_a_verb_that_needs_no_trainer_imports_nothing_heavy():
    script = """
import contextlib, sys
from cgpo_lightning.cli import VERBS, main
for verb in (verb for verb, (module, _) in VERBS.items() if module == "functions"):
    with contextlib.suppress(SystemExit):
        main([verb, "--help"])
print("imported", sorted({"torch", "transformers", "pyarrow", "numpy", "scipy"} & sys.modules.keys()))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert output.count("usage: cgpo") == 8 and output.endswith("imported []\n")


def test_no_load_lets_transformers_fetch_kernels(llama, monkeypatch):
    asked, load = [], AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *a, **k: asked.append(k) or load(*a, **k))
    main(fit(llama, "--trainer.max_steps=1"))
    assert [options["use_kernels"] for options in asked] == [False] * 3  # to build, to train and to export


def test_adapters_do_not_let_bitsandbytes_fetch_kernels(llama):
    script = "import kernels, sys; kernels.get_kernel = lambda *_, **__: sys.exit(9)\n"
    script += "from cgpo_lightning.cli import main; main(sys.argv[1:])"
    options = fit(llama, "--model.lora_rank=2", "--trainer.max_steps=1")
    subprocess.run([sys.executable, "-c", script, *options], check=True)


def test_validate_without_a_checkpoint_scores_the_starting_model(llama, capsys):
    main(fit(llama, verb="validate"))
    assert re.search(r"val/loss\W+0\.6931", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--data.problems=missing.jsonl", "missing.jsonl: no such file"),
        ("--data.problems=other.jsonl", "other.jsonl, line 1: no column `question`"),
        ("--data.problems=empty.jsonl", "empty.jsonl, line 2: the question"),
        ("--data.pairs=ids.jsonl", "ids.jsonl, line 1, `chosen_ids`: a token id lies outside"),
        ("--data.stop_quantil=0.1", "stop_quantil"),
        ("--data.stop_quantile=2", "data.stop_quantile=2"),
        ("--data.temperature=0", "data.temperature=0"),
        ("--data.candidates=many", "data.candidates"),
        ("--config=unanswered.yaml", "line 1 has no answer.* no solution and no data.reward .*write a checker"),
        ("--data.reward=Rollouts", "Rollouts"),
        ("--data.template=alpacca", "alpacca"),
        ("--data.max_length=5", "No pairs are left .*12 over-long"),
        ("--data.validation_problems=gsm9k", "gsm9k is not a benchmark"),
        ("--model.policy=no/such/model", "no such folder"),
        ("--trainer.precision=16-mixed", "precision=16-mixed"),
        ("--trainer.accumulate_grad_batches=4", "pairs_per_step"),
        ("--trainer.strategy=sharded", "sharded"),
        ("--config=missing.yaml", "missing.yaml: no such config"),
        ("--config=typo.yaml", "betta"),
        ("--config=broken.yaml", "broken.yaml"),
        ("--config=blank.yaml", "blank.yaml sets nothing"),
        ("--data.samples=blank.jsonl", "blank.jsonl has no rows"),
        ("--ckpt_path=nowhere", "nowhere is not a checkpoint"),
    ],
)
def test_bad_input_gets_one_clear_line_before_weights_load(llama, capsys, monkeypatch, option, message):
    tiny.write_jsonl("other.jsonl", [{"text": "a"}])
    tiny.write_jsonl("empty.jsonl", [{"question": "a"}, {"question": " "}])
    tiny.write_jsonl("ids.jsonl", [{"prefix_ids": [1], "chosen_ids": [tiny.VOCABULARY], "rejected_ids": [2]}])
    tiny.write_jsonl("unanswered.jsonl", [{"question": "a"}])
    Path("unanswered.yaml").write_text("data: {reward: null, problems: unanswered.jsonl}")
    Path("blank.yaml").touch()
    Path("blank.jsonl").touch()
    Path("typo.yaml").write_text("model: {betta: 1}")
    Path("broken.yaml").write_text("model:\n\tbeta: 1")
    monkeypatch.setattr(ModelSource, "load", lambda *_, **__: pytest.fail("weights were loaded"))
    with pytest.raises(SystemExit, match="2"):
        main(fit(llama, option))
    [line] = capsys.readouterr().err.splitlines()
    assert re.search(f"^error: .*{message}", line) and not list(Path().glob("runs/*"))


def test_a_config_saved_on_windows_is_read(llama):
    Path("own.yaml").write_text("# β\ndata:\n  samples_per_problem: 2\n", encoding="utf-8-sig", newline="\r\n")
    main(fit(llama, "--config=own.yaml", "--output=pairs.jsonl", verb="build"))
    assert len(tiny.read_jsonl("pairs.jsonl")) == 24


def test_a_template_on_the_command_line_stays_text(llama):
    main(fit(llama, "--data.template=Q: {question}", "--output=a.jsonl", verb="build"))
    main(fit(llama, "--data.template={question}", "--output=b.jsonl", verb="build"))
    [first, *_], [bare, *_] = tiny.read_jsonl("a.jsonl"), tiny.read_jsonl("b.jsonl")
    assert first["prompt"].startswith(f"<s>Q: {first['question']}") and bare["prompt"].startswith(
        f"<s>{bare['question']}"
    )


def test_top_level_help_imports_nothing_heavy():
    script = "import sys; from cgpo_lightning.cli import main; main(['--help']); assert 'torch' not in sys.modules"
    output = tiny.finish(tiny.start("-c", script, cold=True))
    assert all(verb in output for verb in VERBS)


@pytest.mark.parametrize("verb", VERBS)
def test_a_verbs_help_explains_every_option(verb, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "2000")
    with pytest.raises(SystemExit, match="0"):
        main([verb, "--help", *["all"] * (VERBS[verb][0] != "functions")])
    options = re.findall(r"(?m)^  (--\S+).*?(?:\n {10,}|  +)(.*)", capsys.readouterr().out)
    assert options and [name for name, text in options if text.startswith("(")] == []


def test_fits_help_is_short_and_the_long_one_offers_nothing_that_is_refused(capsys):
    pages = []
    for more in ([], ["all"]):
        with pytest.raises(SystemExit, match="0"):
            main(["fit", "--help", *more])
        pages.append(capsys.readouterr().out)
    assert len(pages[0].splitlines()) <= 80 and re.findall(r"(?m)^  --(\S+)", pages[0])[:2] == [
        "model.policy",
        "data.problems",
    ]
    assert "model.token_budget" in pages[1] and not re.search(
        "accumulate_grad_batches|overfit_batches|= 1000", pages[1]
    )


@pytest.mark.parametrize(
    ("error", "remedy"),
    [(OSError(28, "No space left on device"), "cgpo cache"), (RuntimeError("CUDA out of memory"), "token_budget")],
)
def test_a_full_disk_and_running_out_of_memory_name_a_remedy(error, remedy):
    assert remedy in explain(error) and explain(KeyError("a bug")) is None


def test_clearing_the_cache_leaves_what_is_not_ours(llama, capsys):
    main(fit(llama, "--data.cache_dir=shared", "--output=pairs.jsonl", verb="build"))
    Path("shared/my-notes").mkdir()
    main(["cache", "--cache_dir=shared"])
    assert "samples-" in capsys.readouterr().out
    main(["cache", "--cache_dir=shared", "--clear=true"])
    assert [path.name for path in Path("shared").iterdir()] == ["my-notes"]


def wandb_records(run):
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(run.glob("wandb/offline-*/*.wandb")):  # LevelDB's log format, in blocks of 32 KiB
        data, place, record = file.read_bytes(), 7, b""
        while place + 7 <= len(data):
            size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
            record, place = record + data[place + 7 : place + 7 + size], place + 7 + size
            if kind in (1, 4):
                yield Record.FromString(record)
                record = b""
            place += -place % 32768 if -place % 32768 < 7 else 0


def test_two_trials_of_a_shipped_sweep_run_offline_on_two_ranks_and_build_once(llama):
    # A second W&B run must not abort on the first one's config.
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    sweep = yaml.safe_load((shipped_configs() / "sweeps/beta-learning-rate.yaml").read_text())
    small = fit(llama, "--data.validation_problems=arithmetic:4", "--trainer.devices=2", "--trainer.strategy=fsdp")
    outputs = []
    for trial in range(2):
        values = {name: options["values"][trial] for name, options in sweep["parameters"].items()}
        macros = create_sweep_command_args({"args": {name: {"value": value} for name, value in values.items()}})
        macros = {"${args_json}": macros["args_json"][0], "${program}": sweep["program"]}
        assert sweep["command"][:2] == ["${env}", "${interpreter}"]
        command = [macros.get(part, part) for part in sweep["command"][2:]]
        Path("trial.yaml").write_text(yaml.safe_dump({name: {"value": value} for name, value in values.items()}))
        env = {"WANDB_RUN_ID": f"trial{trial}", "WANDB_SWEEP_ID": "sweep", "WANDB_SWEEP_PARAM_PATH": "trial.yaml"}
        outputs.append(tiny.finish(tiny.start(*command[:-2], *small[1:], *command[-2:], env=env)))

        run = max(Path("runs").iterdir())
        records = list(wandb_records(run))
        config = {item.key: json.loads(item.value_json) for r in records for item in r.config.update if item.key}
        assert {record.run.run_id for record in records} == {"", f"trial{trial}"}
        assert config["model"]["beta"] == values["model.beta"] and config["trainer"]["strategy"] == "fsdp"
        assert max(tiny.metric(run, "train/learning_rate")) == values["model.learning_rate"]
        logged = {(item.key or item.nested_key[0]) for r in records for item in (*r.history.item, *r.summary.update)}
        assert {"train/loss", sweep["metric"]["name"], "pairs", "sample_pairs"} <= logged
    assert len(list(Path("runs").iterdir())) == 2 and len(list(Path("cache").glob("*/samples-*"))) == 1
    assert "nothing: every stage was in the cache" in outputs[1]


def test_a_resumed_run_continues_its_wandb_run(llama):
    constant = ["--model.schedule=constant", "--model.warmup_ratio=0", "--config=wandb", "--ckpt_path=last"]
    for steps in (1, 2):
        main(fit(llama, *constant, f"--trainer.max_steps={steps}"))
    [run] = Path("runs").iterdir()
    ids = [record.run.run_id for record in wandb_records(run) if record.run.run_id]
    assert len(ids) >= 2 and len(set(ids)) == 1


@pytest.mark.parametrize("options", [[], ["--config=paper/metamath-llama-8b"]])
def test_a_missing_policy_is_asked_for(options, capsys):
    with pytest.raises(SystemExit):
        main(["fit", *options])
    assert "Add --model.policy" in capsys.readouterr().err
