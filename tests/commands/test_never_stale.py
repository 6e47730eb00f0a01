"""A run knows its inputs by content."""

import contextlib
import importlib
import json
import linecache
import random
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import save_file

from cgpo_lightning import CGPODataModule
from cgpo_lightning.cli import main
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.rewards import Reward
from cgpo_lightning.storage.fingerprint import fingerprint

PLUGINS = {
    "own_helper.py": "def worth(token):\n    return token % 5\n",
    "own_lazy.py": "SIGN = 1\n",
    "own_lazier.py": "SCALE = 1\n",
    "own_task.py": """
import own_helper
lazy from own_lazier import SCALE
from cgpo_lightning import CGPOModule
from cgpo_lightning.rewards import Reward

SHIFT = 0

class Own(Reward):
    def __init__(self, weights: list[int]):
        self.weights = weights

    def score(self, forks):
        from own_lazy import SIGN
        worth = own_helper.worth
        return [[SIGN * self.weights[i % 2] * worth(SCALE * i + SHIFT) for i in f.candidate_ids] for f in forks]

class Scaled(CGPOModule):
    def loss(self, branches):
        return super().loss(branches) + 0.0 * branches.mean_by_prefix(branches.logprob)

def rule(confidences):
    return len(confidences) // 2
""",
}
CONFIG = {
    "model": {"class_path": "own_task.Scaled", "init_args": {"policy": "policy", "learning_rate": 1e-3, "beta": 0.1}},
    "data": {
        "problems": "train.jsonl",
        "validation_problems": "held.jsonl",
        "reward": {"class_path": "own_task.Own", "init_args": {"weights": [1, 2]}},
        "fork_rule": "own_task.rule",
        "max_new_tokens": 6,
        "temperature": 0.7,
    },
    "trainer": {"max_steps": 4, "precision": "32-true", "enable_progress_bar": False},
    "checkpoint": {"every_n_steps": 2},
}


def replace(name, old, new):
    def change():
        text = Path(name).read_text()
        assert old in text
        Path(name).write_text(text.replace(old, new))

    return change


def change_a_weight():
    weights = {name: weight.clone() for name, weight in tiny.saved_weights("policy").items()}
    weights["model.norm.weight"] *= 2
    save_file(weights, "policy/model.safetensors")


CHANGES = {
    "data.problems": replace("train.jsonl", "apples", "pears"),
    "data.validation_problems": replace("held.jsonl", '"answer": "', '"answer": "1'),
    "data.reward (a list)": replace("config.yaml", "[1, 2]", "[-1, 2]"),
    "data.reward (its source)": replace("own_task.py", "[[SIGN", "[[-SIGN"),
    "data.reward (a constant)": replace("own_task.py", "SHIFT = 0", "SHIFT = 2"),
    "data.reward (a helper)": replace("own_helper.py", "% 5", "% 3"),
    "data.reward (imported late)": replace("own_lazy.py", "1", "-1"),
    "data.reward (imported lazily)": replace("own_lazier.py", "1", "2"),
    "data.fork_rule": replace("own_task.py", "// 2", "// 3"),
    "the module": replace("own_task.py", "0.0 *", "0.5 *"),
    "chat template": replace("policy/chat_template.jinja", "assistant: ", "reply: "),
    "stop tokens": replace("policy/generation_config.json", "40,", "".join(f"{n}," for n in range(100, 200))),
    "policy's weights": change_a_weight,
    "model.beta": replace("config.yaml", '"beta": 0.1', '"beta": 0.5'),
    "data.temperature": replace("config.yaml", "0.7", "1.5"),
    "data.max_new_tokens": replace("config.yaml", '"max_new_tokens": 6', '"max_new_tokens": 3'),
    "nothing": replace("own_task.py", "SHIFT = 0", "# A comment and a blank line change no result.\n\nSHIFT = 0"),
}


def fit(*more):
    """As a new process would run it. Returns the newest run's export and outcome."""
    for name in PLUGINS:
        sys.modules.pop(Path(name).stem, None)
    importlib.invalidate_caches()
    linecache.clearcache()
    main(["fit", "--config=config.yaml", *more])
    root = "fresh" if "--trainer.default_root_dir=fresh" in more else "runs"
    run = max(
        Path(root).iterdir(),
        key=lambda run: (run / "report.html").stat().st_mtime_ns if (run / "report.html").exists() else 0,
    )
    return tiny.saved_weights(run / "model"), json.loads((run / "outcome.json").read_text())


@pytest.mark.parametrize("name", CHANGES)
def test_after_any_one_change_a_resumed_or_cached_run_equals_a_fresh_one_or_is_refused(
    llama, monkeypatch, capsys, name
):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(".")
    rng = random.Random(name)
    shutil.copytree(llama, "policy")
    problems = rng.sample(tiny.make_problems(30), 8)
    tiny.write_jsonl("train.jsonl", problems[:6])
    tiny.write_jsonl("held.jsonl", problems[6:])
    for file, text in (PLUGINS | {"config.yaml": json.dumps(CONFIG | {"seed_everything": rng.randrange(99)})}).items():
        Path(file).write_text(text)
    before = fit()
    [run] = Path("runs").iterdir()
    if rng.random() < 0.5:  # as if it had been stopped half-way
        shutil.rmtree(run / "checkpoints/step-4.ckpt")
    config = (run / "config.yaml").read_text()
    CHANGES[name]()
    fresh, results = fit("--trainer.default_root_dir=fresh", "--data.cache_dir=empty"), []
    assert (tiny.relative_error(fresh[0], before[0]) > 0) == (name not in ("nothing", "data.validation_problems"))
    with contextlib.suppress(SystemExit):
        results.append(fit("--ckpt_path=last"))
    assert results or (name != "nothing" and name.partition(" (")[0] in capsys.readouterr().err)
    assert (run / "config.yaml").read_text() == config
    for weights, outcome in (*results, fit()):
        assert tiny.relative_error(weights, fresh[0]) == 0 and outcome == fresh[1]


class Holding(Reward):
    def __init__(self, thing):
        self.thing = thing

    def score(self, forks):
        return [fork.candidate_ids for fork in forks]


def with_one_change(kind, changed):
    torch.manual_seed(0)
    array, layer = np.zeros(100_000), torch.nn.Linear(300, 300)
    array[50_000] = layer.weight.data[150, 150] = changed
    return {"array": array, "module": layer, "tensor": layer.weight.bfloat16(), "closure": lambda: changed}[kind]


@pytest.mark.parametrize("kind", ["array", "module", "tensor", "closure"])
def test_scores_are_reused_just_while_what_the_reward_holds_is_the_same(llama, kind):
    def scored(changed):
        reward = Holding(with_one_change(kind, changed))
        return (
            CGPODataModule(llama, problems="arithmetic:2", reward=reward, max_new_tokens=3)
            .build("p.jsonl")
            .computed["forks"]
        )

    assert [scored(0), scored(0), scored(1)] == [2, 0, 2]


def test_what_cannot_be_identified_is_not_reused_and_can_still_resume(llama, capsys):
    for _ in range(2):
        data = CGPODataModule(llama, problems="arithmetic:2", reward=Holding(threading.Lock()), max_new_tokens=3)
        assert data.build("pairs.jsonl").computed["forks"] == 2
    assert "not reused, since it holds a lock" in capsys.readouterr().out
    assert len({fingerprint([threading.Lock(), n], strict=False) for n in (1, 1, 2)}) == 2


def test_a_template_that_prints_the_date_gives_the_same_prompt_every_day(llama):
    responder = CGPODataModule(llama).corpus.responder(tiny.FP32)
    responder.tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}" + tiny.CHAT
    assert responder.prompter.text(Problem("Why?")).startswith("26 Jul 2024")


def test_compare_refuses_other_answers_and_names_other_settings(llama, capsys):
    def evaluate(name, answer, *more):
        problems = tiny.write_jsonl(
            f"{name}-problems.jsonl", [row | {"answer": answer} for row in tiny.make_problems(9)]
        )
        main(
            [
                "evaluate",
                f"--model={llama}",
                f"--benchmark={problems}",
                f"--output={name}.jsonl",
                "--max_new_tokens=4",
                *more,
            ]
        )

    evaluate("base", "7")
    evaluate("golds", "8")
    evaluate("other", "7", "--max_new_tokens=2", "--temperature=1")
    with pytest.raises(SystemExit):
        main(["compare", "base.jsonl", "golds.jsonl"])
    assert "different gold answers, on 9" in capsys.readouterr().err
    tiny.write_jsonl("base.jsonl", [row | {"correct": True} for row in tiny.read_jsonl("base.jsonl")])
    main(["compare", "base.jsonl", "other.jsonl"])
    output = capsys.readouterr().out
    assert "max_new_tokens '2' and the base '4'" in output and "temperature" in output and "worse" not in output


def test_fit_and_evaluate_default_to_the_same_length():
    from cgpo_lightning.evaluation.evaluate import Evaluation

    evaluation = Evaluation(model="m", benchmark="arithmetic", output="out.jsonl")
    assert evaluation._answering.max_new_tokens == CGPODataModule("m").corpus.options.max_new_tokens


def test_an_installed_reward_is_known_by_its_files(monkeypatch, tmp_path):
    monkeypatch.setattr("cgpo_lightning.storage.source_code._LIBRARIES", [tmp_path])
    monkeypatch.syspath_prepend(tmp_path)
    Path("installed_reward.py").write_text("class Own:\n    def score(self): return 1\n")
    kind = importlib.import_module("installed_reward").Own
    before = fingerprint(kind)
    Path("installed_reward.py").write_text("class Own:\n    def score(self): return -1\n")
    assert fingerprint(kind) != before
