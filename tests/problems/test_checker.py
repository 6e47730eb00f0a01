"""A user's checker, stop strings and model code, through the commands."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import tiny
import torch

from cgpo_lightning import CGPODataModule, CGPOError
from cgpo_lightning.cli import main
from cgpo_lightning.evaluation.evaluate import Evaluation
from cgpo_lightning.models.source import ModelSource
from cgpo_lightning.rewards import LogitsReward

ROWS = [{"question": f"Ada has {n} apples.", "rule": {"parity": n % 2}} for n in range(16)]


def has_parity(response, row):
    return len(response) % 2 == row["rule"]["parity"]


def lacks_parity(response, row):
    return not has_parity(response, row)


def evaluate(folder, rows=ROWS, **options):
    benchmark = tiny.write_jsonl("own.jsonl", rows)
    Evaluation(
        model=folder, benchmark=benchmark, output="out.jsonl", precision="fp32", **{"max_new_tokens": 12} | options
    ).run()
    return tiny.read_jsonl("out.jsonl")


def test_one_checker_serves_fit_evaluate_and_grade(llama, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("parity.py").write_text("def check(response, row):\n    return len(response) % 2 == row['rule']['parity']\n")
    held_out = [row | {"question": f"Ben has {n}."} for n, row in enumerate(ROWS)]
    files = tiny.write_jsonl("train.jsonl", ROWS), tiny.write_jsonl("held.jsonl", held_out)
    data = [f"--data.problems={files[0]}", f"--data.validation_problems={files[1]}", "--data.checker=parity.check"]
    main(["fit", f"--model.policy={llama}", *data, "--data.max_new_tokens=40", "--trainer.precision=32-true"])
    [before] = Path().glob("runs/*/accuracy/before.jsonl")
    measured = tiny.read_jsonl(before)
    main(
        [
            "evaluate",
            f"--model={llama}",
            f"--benchmark={files[1]}",
            "--checker=parity.check",
            "--output=e.jsonl",
            "--max_new_tokens=40",
            "--precision=fp32",
        ]
    )
    main(["grade", "--responses=e.jsonl", "--output=g.jsonl", "--checker=parity.check"])
    evaluated = tiny.read_jsonl("e.jsonl")
    expected = [bool(row["response"]) and has_parity(row["response"], row) for row in evaluated]
    assert set(expected) == {True, False}
    for rows in (measured, evaluated, tiny.read_jsonl("g.jsonl")):
        assert [row["correct"] for row in rows] == expected
        assert all(row["grader"].startswith("parity.check") for row in rows)


def test_another_checker_does_not_reuse_verdicts(llama):
    def trained_on(checker):
        data = CGPODataModule(llama, problems=ROWS, checker=checker, max_new_tokens=40, candidates=0)
        data.build("rows.jsonl", dtype=torch.float32)
        return {row["question"] for row in tiny.read_jsonl("rows.jsonl")}

    assert trained_on(has_parity).isdisjoint(trained_on(lacks_parity))


@pytest.mark.parametrize(
    ("checker", "message"), [(lambda _, row: row["nothing"], "raised KeyError"), (lambda *_: "no", "returned 'no'")]
)
def test_a_checker_that_fails_names_the_row(llama, checker, message):
    with pytest.raises(CGPOError, match=rf"own.jsonl, line \d+: the checker .* {message}"):
        evaluate(llama, checker=checker)


def test_evaluate_asks_again_only_where_it_got_no_verdict(llama):
    def judge(response, row):
        with open("calls", "a") as file:
            file.write(".")
        return None if row["rule"]["parity"] and Path("outage").exists() else 0.5

    Path("outage").touch()
    missing = [row["score"] for row in evaluate(llama, checker=judge, cache_dir="own")].count(None)
    Path("outage").unlink()
    Path("calls").unlink()
    assert {row["score"] for row in evaluate(llama, checker=judge, cache_dir="own") if row["response"]} == {0.5}
    assert len(Path("calls").read_text()) == missing > 0 and list(Path("own").glob("verdicts-*"))


def test_a_response_ends_before_its_stop_string(llama):
    rows = tiny.make_problems(6)
    whole = [row["response"] for row in evaluate(llama, rows, max_new_tokens=40)]
    stop = next(text[n : n + 2] for text in whole for n in range(6, len(text) - 2) if text[n : n + 2].isalpha())
    for text, row in zip(whole, evaluate(llama, rows, max_new_tokens=40, stop=[stop]), strict=True):
        assert text.startswith(row["response"]) and row["response"].startswith(before := text.partition(stop)[0])
        assert len(row["response"]) < len(before) + len(" assistant")  # the token in which the stop begins is kept
        assert not (row["cut_off"] and stop in text)


def test_samples_keep_their_system_message(llama):
    problems = [row | {"system": "Be brief."} for row in tiny.make_problems(4)]
    options = {"reward": LogitsReward(), "max_new_tokens": 12}
    CGPODataModule(llama, problems=problems, **options).build("first.jsonl", "samples.jsonl", dtype=torch.float32)
    CGPODataModule(llama, samples="samples.jsonl", **options).build("again.jsonl", dtype=torch.float32)
    first, again = ([row["prefix_ids"] for row in tiny.read_jsonl(f"{name}.jsonl")] for name in ("first", "again"))
    assert first == again and "Be brief." in tiny.make_tokenizer().decode(again[0])


def test_a_models_own_code_runs_only_when_trusted(llama, monkeypatch):
    folder = Path(shutil.copytree(llama, "custom"))
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute()))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with pytest.raises(CGPOError, match="trust_remote_code"):
        ModelSource(str(folder)).load(tiny.FP32)
    assert type(ModelSource(str(folder), trust_remote_code=True).load(tiny.FP32)).__name__ == "Model"
