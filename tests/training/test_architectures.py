"""Any model that starts training ends with an export that loads."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from fake_cuda import Meter
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import cgpo_lightning
from cgpo_lightning import CGPODataModule, CGPOError, CGPOModule, stopping
from cgpo_lightning.cli import main
from cgpo_lightning.models.quantization import import_bitsandbytes
from cgpo_lightning.models.source import ModelSource
from cgpo_lightning.runs.fitting import Fit
from cgpo_lightning.training.options import ModelOptions

PAIRS = tiny.make_pairs(4)
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = dict.fromkeys(("q_lora_rank", "kv_lora_rank", "moe_intermediate_size"), 16) | {"num_key_value_heads": 4}
LATENT |= dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8)
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
ON_THE_TREE = {
    "granite": {"logits_scaling": 4.0},
    "granitemoe": EXPERTS | {"logits_scaling": 2.0},
    "cohere2": {},
    "gemma3_text": {"head_dim": 8},
    "phi3": {},
    "mixtral": EXPERTS,
    "qwen2_moe": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "deepseek_v3": LATENT
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
}
PLAIN = {
    "lfm2": {},
    "gpt_oss": EXPERTS | {"head_dim": 8},
    "qwen3_5_text": LINEAR | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]},
}


def assert_exports_what_it_trained(folder, atol=2e-3, **options):
    module = CGPOModule(folder, learning_rate=3e-3, warmup_ratio=0, **options)
    run = cgpo_lightning.fit(module, CGPODataModule(folder, pairs=PAIRS), tiny.make_trainer(max_epochs=2)).run
    ids = torch.tensor([PAIRS[0]["prefix_ids"] + PAIRS[0]["chosen_ids"]])
    with torch.no_grad(), module.model.own_attention():
        trained, exported = module.model.hf(ids).logits, tiny.plain_model(run.model)(ids).logits
        start = ModelSource(folder).load(tiny.FP32)(ids).logits
    torch.testing.assert_close(exported, trained, atol=atol, rtol=0)
    assert (trained - start).abs().max() > 2 * atol
    assert "quantization_config" not in json.loads((run.model / "config.json").read_text())
    return module.model


@pytest.mark.gpu
@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("kind", ON_THE_TREE | PLAIN)
def test_an_export_gives_the_trained_models_logits(models, kind, lora_rank):
    model = assert_exports_what_it_trained(models(kind, **(ON_THE_TREE | PLAIN)[kind]), lora_rank=lora_rank)
    assert model.on_tree == (kind in ON_THE_TREE)


def test_a_model_stored_in_four_bits_trains_with_adapters_and_is_otherwise_refused(models):
    import_bitsandbytes()
    dense, config = (
        models(hidden_size=64, intermediate_size=128, initializer_range=0.05),
        BitsAndBytesConfig(load_in_4bit=True),
    )
    AutoModelForCausalLM.from_pretrained(dense, quantization_config=config, device_map="cpu").save_pretrained("small")
    tiny.make_tokenizer().save_pretrained("small")
    with pytest.raises(CGPOError, match=r"stored in 4bit. Set model.quantization=4bit"):
        assert_exports_what_it_trained("small")
    assert_exports_what_it_trained("small", atol=0.02, lora_rank=4, quantization="4bit")


def test_a_model_stored_in_mxfp4_is_trained_and_exported_dense():
    tiny.save_model(folder := Path("stored"), "gpt_oss", torch.bfloat16, **PLAIN["gpt_oss"])
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 123, dtype=torch.uint8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert_exports_what_it_trained(str(folder))


def test_a_weight_that_no_export_could_hold_is_refused_before_the_first_step(llama):
    class WithAHead(CGPOModule):
        def configure_model(self):
            super().configure_model()
            self.model.hf.extra = torch.nn.Linear(2, 2)

    with pytest.raises(CGPOError, match=r"no weight extra\.weight"):
        cgpo_lightning.fit(WithAHead(llama), CGPODataModule(llama, pairs=PAIRS), trainer := tiny.make_trainer())
    assert trainer.global_step == 0


@pytest.mark.parametrize("kind", PLAIN)
def test_the_plain_paths_memory_is_known_within_a_fifth(models, kind, capsys):
    folder, length = models(kind, hidden_size=128, intermediate_size=256, **PLAIN[kind]), 384
    model = tiny.fast_model(folder)
    with Meter(torch.Tensor) as meter:
        for weight in model.parameters():
            meter.sizes[id(weight.untyped_storage())] = weight.untyped_storage().nbytes()
        model.branch_logprobs(model.continuations([[5]] * 2, [[6] * length, [7] * length])).sum().backward()
    memory = Fit.of(ModelSource(folder), ModelOptions(), length, 4, 2**40, 1, False).memory
    assert memory.activations(2 * length, 0, checkpointing=False) == pytest.approx(meter.peak, rel=0.2)
    main(["plan", f"--model.policy={folder}", "--data.problems=arithmetic:4", "--data.max_new_tokens=8", "--gpu=h100"])
    assert "It takes the plain path, since it" in capsys.readouterr().out.partition("billion weights")[2]


def test_training_goes_on_where_compiling_fails(llama, monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError("no luck")

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda forward, **_: compile(forward, backend=fail))
    monkeypatch.setattr("cgpo_lightning.callbacks.checks.missing_compiler", lambda _: None)
    tried, plain = (tiny.fit(llama, PAIRS, {"compile": compiles}, max_steps=1) for compiles in (True, False))
    assert tiny.relative_error(tiny.weights(tried), tiny.weights(plain)) == 0
    assert "".join(capsys.readouterr()).count("so training goes on without") == 1


def test_one_element_of_a_slurm_array_is_requeued_alone(monkeypatch):
    for name, value in (("JOB_ID", "7"), ("ARRAY_JOB_ID", "7"), ("ARRAY_TASK_ID", "3")):
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr(stopping.subprocess, "run", lambda command, **_: commands.append(command))
    commands = []
    stopping.exit_for(stopping.signal.SIGUSR1, first_rank=True)
    assert commands == [["scontrol", "requeue", "7_3"]]
