import json
import re
from pathlib import Path

import fake_cuda
import pytest
import tiny
import torch
import yaml
from transformers import AutoConfig

from cgpo_lightning import CGPOError
from cgpo_lightning.callbacks import checks
from cgpo_lightning.cli import main
from cgpo_lightning.commands.parsing import shipped_configs
from cgpo_lightning.commands.planning import PlanCommand
from cgpo_lightning.commands.training import Command
from cgpo_lightning.models.footprint import Shape
from cgpo_lightning.models.source import ModelSource
from cgpo_lightning.runs.fitting import MODES
from cgpo_lightning.training.ranks import Ranks

RECIPES = {
    "deepseek-coder-7b": "DeepSeek-7B",
    "deepseekmath-7b-sft": "DeepSeek-7B",
    "metamath-llama-8b": "Llama-8B",
    "metamath-mistral-7b": "Mistral-7B",
    "qwen1.5-32b-sft": "Qwen-32B",
    "qwen2-7b-sft": "R1-7B",
    "r1-distill-qwen-1.5b": "R1-1.5B",
    "r1-distill-qwen-7b": "R1-7B",
}


def without_weights(shape):
    fake_cuda.make_config(shape).save_pretrained(shape)
    tiny.make_tokenizer().save_pretrained(shape)
    return shape


def recipe(name):
    options = [f"--config=paper/{name}", f"--model.policy={without_weights(RECIPES[name])}"]
    return [*options, f"--data.reward.model={without_weights('Llama-8B')}", "--data.problems=arithmetic:200"]


def plan(*options):
    main(["plan", *options, "--output=plan.json"])
    return json.loads(Path("plan.json").read_text())


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_fits_or_is_refused_with_a_remedy_that_fits(name, monkeypatch):
    def check(gpus, *more):
        """`fit`'s first check, as it is on these H100s."""
        command = Command("fit", [*recipe(name), *more, "--trainer.precision=bf16-mixed"])
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "device_count", lambda: gpus)
            patch.setattr(torch.cuda, "get_device_properties", lambda _: type("H100", (), {"total_memory": 85e9}))
            command.config.trainer.accelerator = "cuda"
            strategy = checks.CGPOStrategy() if command._needs_fsdp([]) else command.trainer.strategy
        monkeypatch.setattr(checks, "free_memory", lambda _: 78.6 * 2**30)
        monkeypatch.setattr(Ranks, "of", lambda _: Ranks(torch.device("cuda"), 0, gpus))
        monkeypatch.setattr(Ranks, "require_shared", lambda *_: None)
        monkeypatch.setattr(Ranks, "gather", lambda _, value: [value])
        strategy.precision_plugin = command.trainer.precision_plugin
        command.trainer.state.fn, command.trainer._accelerator_connector.strategy = "fit", strategy
        checks.check_memory(command.trainer, command.datamodule.start(command.settings(), command.trainer), builds=True)

    check(8)  # FSDP is chosen where it is needed
    if name == "r1-distill-qwen-1.5b":
        check(1)
        return
    with pytest.raises(CGPOError, match="Training needs") as refusal:
        check(1)
    [remedy] = re.findall(r"Add --config (\S+),", str(refusal.value))
    assert remedy == ("hardware/lora" if "32b" in name else "hardware/one-gpu")
    check(1, f"--config={remedy}")


def test_the_modes_are_the_shipped_overlays():
    for path in (shipped_configs() / "hardware").glob("*.yaml"):
        model = yaml.safe_load(path.read_text()).get("model", {})
        assert MODES[f"hardware/{path.stem}"] == {name: value for name, value in model.items() if value}


def test_a_plan_needs_no_weights_and_gives_stages_modes_disk_and_cost(capsys):
    refused = plan(*recipe("metamath-mistral-7b"), "--gpu=H100", "--price=2.5")
    assert "It does not fit. Add --config hardware/one-gpu" in (text := capsys.readouterr().out)
    assert not refused["fits"] and refused["cheapest_mode"] == "hardware/one-gpu" and "Assumed: responses of" in text
    assert refused["static_gib"] == pytest.approx(7.2417e9 * 18 / 2**30, rel=1e-3)
    assert [stage["name"] for stage in refused["stages"]][:5] == [
        "samples",
        "reward",
        "branches",
        "reference",
        "training",
    ]
    assert refused["stages"][0]["tokens"] == 200 * 200 and refused["cost"] == pytest.approx(2.5 * refused["hours"])
    sharded = plan(*recipe("metamath-mistral-7b"), "--gpu=h100", "--gpus=8")
    assert sharded["fits"] and sharded["strategy"] == "fsdp" and 13.5 < sharded["peak_gib"] < sharded["usable_gib"]
    assert "Add --data.quantization=4bit" in plan(*recipe("qwen1.5-32b-sft"), "--gpu=a100-40")["remedy"]
    assert not Path("runs").exists()


def test_a_probe_measures_lengths_the_solve_rate_and_the_speed(llama, monkeypatch):
    tiny.replace_grader(monkeypatch, lambda texts: [n % 4 == 0 for n in range(len(texts))])
    options = [f"--model.policy={llama}", "--data.problems=arithmetic:150", "--data.max_new_tokens=3"]
    probed = plan(*options, "--data.validation_problems=arithmetic:validation:9", "--probe=8", "--data.recipe=Verified")
    assert probed["measured"][1:] == ["responses of 3 tokens", "25% of samples right", "the speed of one device"]
    assert re.match("Of 8 sampled responses, 2 were right and . were cut off.*Raise data.max_new", probed["probe"])
    assert probed["fits"] and probed["stages"][0]["tokens"] == pytest.approx(450, rel=0.2)
    assert "the speed of one device" not in plan(*options, "--probe=2", "--gpu=h100")["measured"]


def test_ready_made_pairs_are_measured_and_bad_options_are_named(llama, capsys):
    pairs = tiny.make_pairs(9)
    options = [f"--model.policy={llama}", f"--data.pairs={tiny.write_jsonl('pairs.jsonl', pairs)}"]
    reference = plan(*options)["stages"][0]
    assert reference["tokens"] == pytest.approx(sum(len(ids) for pair in pairs for ids in pair.values()))
    for option, message in (("--gpu=h1000", "Use one of cpu, b200"), ("--probe=3", "needs data.problems")):
        with pytest.raises(SystemExit):
            plan(*options, option)
        assert message in capsys.readouterr().err
    assert PlanCommand("plan", [*options, "--trainer.devices=[0,3]", "--gpu=l4"]).count_devices(1) == 2


def test_a_job_too_large_for_the_host_is_refused_before_anything_is_built(monkeypatch, capsys):
    monkeypatch.setattr(checks, "host_memory", lambda: 32 * 2**30)
    monkeypatch.setattr(ModelSource, "load", lambda *_, **__: pytest.fail("weights were loaded"))
    with pytest.raises(SystemExit):
        main(["fit", *recipe("metamath-mistral-7b"), "--trainer.precision=bf16-mixed"])
    assert "Add --config hardware/lora" in capsys.readouterr().err and not list(Path().glob("runs/*"))


@pytest.mark.parametrize("kind", ["gemma3n_text", "gemma4_text", "mixtral", "gpt2", "mamba"])
def test_the_shape_of_models_with_unusual_configs_is_known(kind):
    shape = Shape.of(AutoConfig.for_model(kind))
    assert all(type(size) is int and size > 0 for size in vars(shape).values())
    assert kind != "mixtral" or shape.inner_width == 2 * 14336
