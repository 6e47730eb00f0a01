import json
import zlib
from pathlib import Path

import pytest
import tiny
import yaml

from cgpo_lightning.cli import main
from cgpo_lightning.commands.parsing import shipped_configs
from cgpo_lightning.commands.training import Command


def names(folder):
    return sorted(f"{folder}/{path.stem}" for path in (shipped_configs() / folder).glob("*.yaml"))


def parse(*configs):
    return Command("build", ["--model.policy=unset", *(f"--config={config}" for config in configs), "--output=x.jsonl"])


@pytest.mark.parametrize("overlay", ["quickstart", "wandb", *names("methods"), *names("rewards"), *names("hardware")])
def test_every_overlay_parses_on_a_recipe_and_changes_it(overlay):
    base = "paper/deepseek-coder-7b" if overlay == "rewards/asprm-l" else "paper/qwen2-7b-sft"
    assert parse(base, overlay).config != parse(base).config


@pytest.mark.parametrize("name", names("sweeps"))
def test_every_value_of_every_sweep_parses(name):
    sweep = yaml.safe_load((shipped_configs() / f"{name}.yaml").read_text())
    trial = {key: options["values"][-1] for key, options in sweep["parameters"].items()}
    arguments = sweep["command"][sweep["command"].index("fit") + 1 : -1]
    for key, options in sweep["parameters"].items():
        for value in options["values"]:
            config = Command("build", [*arguments, json.dumps(trial | {key: value}), "--output=x.jsonl"]).config
            assert isinstance(value, int | float) and config.data.validation_problems
            assert config[key.replace("recipe.", "recipe.init_args.")] == value


def test_the_recipes_equal_table_6():
    assert len(names("paper")) == 8
    for name in names("paper"):
        config = parse(name).config
        row = config.model.beta, config.model.learning_rate, config.data.pairs_per_step, config.trainer.max_epochs
        assert row == (0.3 if "32b" in name else 0.1, 5e-7, 128, 4)
        assert (config.data.samples_per_problem or 1) == (4 if "coder" in name else 1)
        assert (config.model.policy == "unset") == (name == "paper/metamath-llama-8b")


@pytest.fixture(scope="module")
def reward_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewards")
    return {
        "ASPRML": tiny.save_step_tag_model(folder / "l", (116624, 7820, 7740), "ки"),
        "ASPRMD": tiny.save_step_tag_model(folder / "d", (14724, 898, 701), "ки"),
        "MathShepherd": tiny.save_step_tag_model(folder / "s", (12902, 648, 387), "+-"),
        "QwenMathPRM": tiny.save_qwen_prm(folder / "q")[0],
    }


LEETCODE = [
    {
        "task_id": f"add-{n}",
        "prompt": "import math",
        "query": f"Add {n}.",
        "response": "",
        "entry_point": "Solution().add",
        "test": "def check(f): pass",
    }
    for n in range(3)
]
RECIPE = "paper/qwen2-7b-sft"


@pytest.mark.parametrize(
    "configs",
    [
        *([name] for name in names("paper")),
        *([RECIPE, name] for name in names("methods")),
        *([RECIPE, f"rewards/{name}"] for name in ("logits", "math-shepherd", "qwen-math-prm")),
        [RECIPE, "methods/dpo-on-cgpo-data", "rewards/math-shepherd", "hardware/qlora"],
    ],
    ids="+".join,
)
def test_every_recipe_and_method_runs_on_rows_in_the_real_layout(llama, reward_models, monkeypatch, configs):
    hub = {"xinlai/Math-Step-DPO-10K": tiny.STEP_DPO, "newfacade/LeetCodeDataset": LEETCODE}
    monkeypatch.setattr("datasets.load_dataset", lambda name, split: hub[name])
    # A random model is never right, which would leave the methods that grade with nothing to train on.
    tiny.replace_grader(monkeypatch, lambda texts: [zlib.crc32(text.encode()) % 2 == 0 for text in texts])
    monkeypatch.setattr("cgpo_lightning.grading.grader.marks_an_answer", lambda _: True)
    config = parse(*configs).config
    reward = config.data.reward and reward_models.get(config.data.reward.class_path.rpartition(".")[2])
    options = [
        f"--model.policy={llama}",
        f"--data.max_new_tokens={8 if config.data.reward else 60}",
        *([f"--data.reward.model={reward}"] if reward else []),
    ]
    main(["fit", *(f"--config={name}" for name in configs), *options, "--trainer.enable_checkpointing=false"])
    [run] = Path("runs").iterdir()
    epochs = 8 if "step-dpo" in configs[-1] else 2 if "paper-rollouts" in configs[-1] else 4
    assert len(tiny.metric(run, "train/loss")) == epochs
    assert json.loads((run / "model/cgpo.json").read_text())["template"] == config.data.template
