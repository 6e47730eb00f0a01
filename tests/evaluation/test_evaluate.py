import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch

from cgpo_lightning import CGPOError
from cgpo_lightning.cli import main
from cgpo_lightning.evaluation.benchmarks import read_benchmark
from cgpo_lightning.evaluation.evaluate import Evaluation
from cgpo_lightning.grading import sandbox
from cgpo_lightning.models.source import ModelSource
from cgpo_lightning.storage.shards import Stage


def evaluate(folder, benchmark, **options):
    options = {"max_new_tokens": 12, "precision": "fp32", "output": "results.jsonl"} | options
    Evaluation(model=folder, benchmark=benchmark, **options).run()
    return tiny.read_jsonl(options["output"])


def test_results_keep_the_rows_and_hold_generates_greedy_output(llama, capsys):
    problems = [{"Question": row["question"], "answer": row["answer"], "level": 3} for row in tiny.make_problems(6)]
    rows = evaluate(llama, tiny.write_jsonl("own.jsonl", [*problems, {"Question": "x " * 600, "answer": "1"}]))
    model, tokenizer = tiny.plain_model(llama), tiny.make_tokenizer()
    for problem, row in zip(problems, rows, strict=False):
        ids = tokenizer(f"user: {problem['Question']}<|end|>\nassistant: ", return_tensors="pt")
        new = model.generate(**ids, max_new_tokens=12, eos_token_id=tiny.STOP_IDS)[
            0, ids["input_ids"].shape[1] :
        ].tolist()
        assert row["cut_off"] == (new[-1] not in tiny.STOP_IDS)
        assert row["response"] == tokenizer.decode(new if row["cut_off"] else new[:-1])
        assert row.items() >= problem.items() and isinstance(row["correct"], bool)
    assert (rows[-1]["response"], rows[-1]["correct"]) == ("", False)
    assert "1 had a prompt that fills" in capsys.readouterr().out


def test_a_stopped_evaluation_goes_on_from_its_last_shard(llama, monkeypatch):
    write, calls = Stage.write, []

    def stop_once(self, span, table):
        calls.append(span.start)
        if len(calls) == 2:
            raise KeyboardInterrupt
        write(self, span, table)

    expected = evaluate(llama, "arithmetic:3", reasoning=True, cache_dir="other")
    monkeypatch.setattr(Stage, "write", stop_once)
    with pytest.raises(KeyboardInterrupt):
        evaluate(llama, "arithmetic:3", reasoning=True, shard_size=5)
    assert evaluate(llama, "arithmetic:3", reasoning=True, shard_size=5) == expected
    assert sorted([calls[0], *calls[2:]]) == [0, 5, 10] and [row["sample"] for row in expected] == [0, 1, 2, 3] * 3
    assert len({row["response"] for row in expected[:4]}) > 1


def test_generating_here_and_grading_elsewhere_gives_the_same_file(llama):
    assert "correct" not in evaluate(llama, "arithmetic:4", grade=False, output="responses.jsonl")[0]
    main(["grade", "--responses=responses.jsonl", "--output=graded.jsonl"])
    assert tiny.read_jsonl("graded.jsonl") == evaluate(llama, "arithmetic:4")


def test_an_export_brings_its_template_and_a_mismatch_is_reported(llama, capsys):
    # A prompt other than the trained one changes the score.
    tiny.fit(llama, tiny.make_pairs(2), None, {"template": "alpaca"}, max_steps=1).export("model")
    assert {row["template"] for row in evaluate("model", "arithmetic:4")} == {"alpaca"}
    with pytest.raises(CGPOError, match="differs from 'alpaca'"):
        evaluate("model", "arithmetic:4", template="chat")
    evaluate(llama, "arithmetic:4", output="base.jsonl")
    capsys.readouterr()
    main(["compare", "base.jsonl", "results.jsonl"])
    assert "template" in capsys.readouterr().out


def test_without_a_sandbox_code_is_refused_before_anything_is_generated(llama, monkeypatch):
    row = {"query": "Add.", "prompt": "", "entry_point": "f", "test": "def check(f): pass"}
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sandbox, "ISOLATIONS", ("bubblewrap",))
    sandbox.check_sandbox.cache_clear()
    monkeypatch.setattr(ModelSource, "load", lambda *_, **__: pytest.fail("weights were loaded"))
    with pytest.raises(CGPOError, match="bubblewrap"):
        evaluate(llama, tiny.write_jsonl("code.jsonl", [row]))


def test_named_benchmarks_read_their_real_layouts(monkeypatch):
    def load_dataset(name, *config, split):
        assert split == "test"
        return {
            "openai/gsm8k": [{"question": "Q", "answer": "So.\n#### 1,000"}],
            "EleutherAI/hendrycks_math": [{"problem": config and config[0], "solution": "So $\\boxed{2}$."}],
            "HuggingFaceH4/MATH-500": [{"problem": "Q", "solution": "\\boxed{1}", "answer": "\\frac12"}],
            "opencompass/LiveMathBench": [{"question": "Q", "answer": "3"}],
            "newfacade/LeetCodeDataset": [{"query": "Q", "prompt": "", "entry_point": "f", "test": ""}],
        }[name]

    code = {
        "question_content": "Q",
        "starter_code": "",
        "public_test_cases": "[]",
        "private_test_cases": "[]",
        "metadata": "{}",
    }
    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, repo_type: tiny.write_jsonl(name, [code]))
    counts = {
        "GSM8K": 1,
        "math": 7,
        "MATH-500": 1,
        "cnmo24": 2,
        "leetcode": 1,
        "livecodebench-v6": 6,
        "arithmetic": 1000,
    }
    read = {name: list(read_benchmark(name)) for name in counts}
    assert {name: sum(bool(problem.gold) for problem in problems) for name, problems in read.items()} == counts
    assert read["MATH-500"][0].answer == "\\frac12" and "数学问题" in read["cnmo24"][1].question
    assert "# YOUR CODE HERE" in read["livecodebench-v6"][0].question


def test_a_run_that_collapses_says_so_in_its_last_lines_and_its_card(models, capsys):
    # The margin can grow while the model collapses.
    folder, tokenizer = shutil.copytree(models("llama", initializer_range=0.02), "policy"), tiny.make_tokenizer()
    model = tiny.plain_model(folder)
    rows = torch.tensor([tokenizer.encode(f"Q {n} A:7</s>") for n in range(30, 60)])
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):  # teach it to answer 7
        model(rows, labels=rows).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    held_out = tiny.write_jsonl("held.jsonl", [{"question": str(n), "answer": "7"} for n in range(30, 60)])
    pairs = tiny.write_jsonl("pairs.jsonl", [{"prompt": "99", "chosen": "3", "rejected": "7"}])
    options = [f"--data.pairs={pairs}", f"--data.validation_problems={held_out}", "--data.template=Q {question} A:"]
    options += ["--model.warmup_ratio=0", "--trainer.max_epochs=1"]  # so that no step is as good as the start
    main(["fit", f"--model.policy={folder}", *options, "--model.learning_rate=0.1", "--data.max_new_tokens=4"])
    [run] = Path("runs").iterdir()
    assert tiny.metric(run, "val/accuracy")[0] == 1
    assert "Do not use this model" in capsys.readouterr().out.splitlines()[-1]
    assert "Do not use this model" in (run / "model/README.md").read_text()
    final = evaluate(str(run / "model"), held_out, max_new_tokens=4, precision=None)
    assert [row["response"] for row in final] == [
        row["response"] for row in tiny.read_jsonl(run / "accuracy/after.jsonl")
    ]
    assert json.loads((run / "outcome.json").read_text())["significantly_worse"]


def test_with_lora_the_final_figure_is_that_of_the_merged_export(llama):
    options = [
        f"--data.pairs={tiny.write_jsonl('pairs.jsonl', tiny.make_pairs(4))}",
        "--data.validation_problems=arithmetic:6",
    ]
    main(["fit", f"--model.policy={llama}", "--config=hardware/lora", *options, "--data.max_new_tokens=12"])
    [run] = Path("runs").iterdir()
    final = evaluate(str(run / "model"), "arithmetic:6", precision=None)
    assert [row["response"] for row in final] == [
        row["response"] for row in tiny.read_jsonl(run / "accuracy/after.jsonl")
    ]
