import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from cgpo_lightning import CGPODataModule, CGPOError, RunCheckpoint
from cgpo_lightning.export.model import export
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.sampling.interface import Decoding, Request
from cgpo_lightning.sampling.responder import make_sampler

PAIRS = tiny.make_pairs(4)
STANDALONE = """
import sys
sys.modules["cgpo_lightning"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
for folder in sys.argv[1:]:
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()) and model.lm_head.weight is model.model.embed_tokens.weight
    chat = [{"role": "user", "content": "Why?"}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    print(model.generation_config.eos_token_id, model.generate(**inputs, max_new_tokens=30)[0].tolist())
"""


def test_the_export_alone_gives_the_same_prompt_stops_and_greedy_output(models):
    # BOS must not appear twice; an export must keep its chat template and its stops.
    expected = []
    for name, folder, template in (("chat", models("llama"), None), ("alpaca", models("llama", chat=False), "alpaca")):
        module = tiny.fit(folder, PAIRS, None, {"template": template}, max_steps=2)
        module.export(name)
        policy = module.trainer.datamodule.corpus.responder(tiny.FP32)
        [prompt] = policy.prompt_ids([Problem("Why?")])
        [completion] = make_sampler(module.model).sample(
            [Request(prompt, 30, 0)], Decoding(stop_ids=policy.stop_ids, temperature=0)
        )
        expected.append(f"{sorted(policy.stop_ids)} {prompt.tolist() + completion.ids}")
    assert str(tiny.STOP_IDS) in expected[0]
    output = tiny.finish(tiny.start("-c", STANDALONE, "chat", "alpaca", cold=True))
    assert all(line in output for line in expected), output


@pytest.mark.parametrize("kind", ["qwen2_moe", "gpt2", "lfm2"])
def test_the_export_is_the_trained_model_in_the_dtype_it_computed_in(models, kind):
    module = tiny.fit(models(kind), PAIRS, max_steps=2, precision="bf16-mixed")
    module.export("model")
    loaded = tiny.named_weights(tiny.plain_model("model", "auto"))
    assert {weight.dtype for weight in loaded.values()} == {torch.bfloat16}
    tiny.assert_is_rounded(loaded, tiny.weights(module))


def test_the_card_has_the_licence_the_prompt_the_changed_settings_and_a_snippet_that_runs(llama, tmp_path, capsys):
    policy = shutil.copytree(llama, "policy")
    Path(policy, "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    tiny.fit(policy, PAIRS, {"beta": 0.25}, {"template": "<b>{question}\n```"}, max_steps=1).export("model")
    card = Path("model/README.md").read_text()
    assert "license: apache-2.0\n" in card and "# A Llama model trained with CGPO" in card
    assert "    <s><b>{question}\n    ```\n" in card and "Training pairs: local data" in card
    assert "model.beta: 0.25" in card and not re.search("weight_decay|nll_weight|temperature|pairs_per_step", card)
    assert not any(str(tmp_path.parent).encode() in file.read_bytes() for file in Path("model").iterdir())
    capsys.readouterr()
    exec(re.search(r"(?ms)^(`{3,})python\n(.*?)^\1$", card)[2].replace("path/to/this/folder", "model"), {})
    assert capsys.readouterr().out


def test_an_export_replaces_nothing_and_needs_the_model_it_came_from(llama, models):
    module = tiny.fit(
        str(shutil.copytree(llama, "policy")),
        PAIRS,
        max_steps=1,
        callbacks=[RunCheckpoint()],
        enable_checkpointing=True,
    )
    checkpoint = str(module.trainer.datamodule.run.checkpoints / "step-1.ckpt")
    with pytest.raises(CGPOError, match="not empty"):
        export(checkpoint, "policy")
    with pytest.raises(CGPOError, match="is not the model"):
        export(checkpoint, "model", policy=models("qwen2"))
    Path("policy").rename("moved")
    export(checkpoint, "model", policy="moved")
    assert tiny.relative_error(tiny.named_weights(tiny.plain_model("model")), tiny.weights(module)) == 0


def margin(folder, start):
    gains = (
        tiny.plain_logprobs(tiny.plain_model(folder), PAIRS) - tiny.plain_logprobs(tiny.plain_model(start), PAIRS)
    ).detach()
    return (gains[:, 0] - gains[:, 1]).mean().item()


@pytest.mark.parametrize("options", [{"learning_rate": 5e-7}, {"learning_rate": 1e-5, "lora_rank": 4}], ids=str)
def test_a_bf16_export_keeps_the_margin_that_an_fp32_run_gains(models, options):
    folder = models("llama", dtype=torch.bfloat16, hidden_size=128, intermediate_size=256, initializer_range=0.02)
    tiny.fit(folder, PAIRS, options, max_steps=32).export("fp32")
    module = tiny.fit(folder, PAIRS, options, max_steps=32, precision="bf16-mixed")
    for name in ("bf16", "again"):
        module.export(name)
    assert {weight.dtype for weight in tiny.saved_weights("bf16").values()} == {torch.bfloat16}
    assert margin("bf16", folder) / margin("fp32", folder) == pytest.approx(1, abs=0.1)
    assert tiny.relative_error(tiny.saved_weights("again"), tiny.saved_weights("bf16")) == 0


def test_after_likelihood_training_the_export_is_what_training_computed_with(llama):
    module = tiny.fit(llama, PAIRS, {"nll_weight": 1}, max_steps=2, precision="bf16-mixed")
    module.export("model")
    assert (
        tiny.relative_error(tiny.saved_weights("model"), {n: w.bfloat16() for n, w in tiny.weights(module).items()})
        == 0
    )


def test_the_export_is_the_sources_own_files(llama):
    source = Path(shutil.copytree(llama, "policy"))
    config = json.loads((source / "config.json").read_text())
    del config["rope_parameters"]
    (source / "config.json").write_text(
        json.dumps({"rope_theta": 750000.0, "torch_dtype": config.pop("dtype")} | config)
    )
    for name in ("tokenizer.model", "preprocessor_config.json", "training_args.bin"):
        (source / name).write_text("{}")
    extra = {"mtp.fc.weight": torch.ones(2)}
    save_file({name: w.clone() for name, w in tiny.saved_weights(source).items()} | extra, source / "model.safetensors")
    tiny.fit("policy", PAIRS, max_steps=1, precision="bf16-mixed").export("model")
    dtypes = {"torch_dtype": "bfloat16"}
    assert (
        json.loads(Path("model/config.json").read_text()) == json.loads((source / "config.json").read_text()) | dtypes
    )
    for name in (
        "tokenizer.json",
        "tokenizer_config.json",
        "tokenizer.model",
        "preprocessor_config.json",
        "chat_template.jinja",
    ):
        assert Path("model", name).read_bytes() == (source / name).read_bytes()
    assert tiny.saved_weights("model").keys() == tiny.saved_weights(source).keys()
    assert not Path("model/training_args.bin").exists()


TOWER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
WRAPPERS = {
    "gemma3": ({}, TOWER),
    "mistral3": ({"model_type": "mistral"}, TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": (
        LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
        {"depth": 1, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32},
    ),
}


@pytest.mark.parametrize("kind", WRAPPERS)
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_model_with_a_vision_tower_trains_and_keeps_its_class_and_its_tower(kind, lora_rank):
    text, tower = WRAPPERS[kind]
    shape = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "head_dim": 16,
    }
    text = shape | {"num_key_value_heads": 2, "vocab_size": tiny.VOCABULARY, "pad_token_id": None} | text
    AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(kind, text_config=text, vision_config=tower)
    ).save_pretrained("policy")
    tiny.make_tokenizer().save_pretrained("policy")
    module = tiny.fit("policy", PAIRS, {"lora_rank": lora_rank, "weight_decay": 0.1}, max_steps=2)
    module.export("model")
    before, after = tiny.saved_weights("policy"), tiny.saved_weights("model")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert before.keys() == after.keys() and changed and not any(re.search("vis|projector", name) for name in changed)
    assert Path("model/config.json").read_text() == Path("policy/config.json").read_text()
    prefix, branch = PAIRS[0]["prefix_ids"], PAIRS[0]["chosen_ids"]
    trained = module.model.branch_logprobs(module.model.continuations([prefix], [branch])).item()
    assert tiny.plain_logprob(
        AutoModelForImageTextToText.from_pretrained("model"), prefix, branch
    ).item() == pytest.approx(trained, abs=1e-3)


@pytest.mark.parametrize(
    "template", ["alpaca", "qwen2-boxed", "chat-boxed", 'chat:It\'s "{question}" {% x %} {{ y }}\n']
)
@pytest.mark.parametrize("system", [None, [{"role": "system", "content": "Be brief."}]])
def test_the_exports_chat_template_renders_the_trained_prompt(llama, template, system):
    problem, source = Problem("Why?", earlier_messages=system), llama
    expected = CGPODataModule(llama, template=template).corpus.responder(tiny.FP32).prompter
    for name, own in (("model", template), ("trained again", None)):
        tiny.fit(source, PAIRS, None, {"template": own}, max_steps=1).export(source := name)
        chat = [*(system or ()), {"role": "user", "content": "Why?"}]
        served = AutoTokenizer.from_pretrained(name).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        ours = CGPODataModule(name).corpus.responder(tiny.FP32).prompter
        assert [served] == ours.encode([ours.text(problem)]) == expected.encode([expected.text(problem)])


def test_a_model_with_only_a_sentencepiece_tokenizer_trains(llama):
    import sentencepiece

    source = Path(shutil.copytree(llama, "policy", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja")))
    with (source / "tokenizer.model").open("wb") as file:
        lines = iter(f"Ada has {n} apples, and the sum of 1 and 2 is what?" for n in range(200))
        options = {"vocab_size": 310, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **options)
    (source / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    tiny.fit("policy", PAIRS, None, {"template": "alpaca"}, max_steps=1).export("model")
    assert AutoTokenizer.from_pretrained("model").encode("Ada has") == AutoTokenizer.from_pretrained("policy").encode(
        "Ada has"
    )
