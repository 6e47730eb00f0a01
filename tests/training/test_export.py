import shutil
from pathlib import Path

import pytest
import tiny
import torch

from cgpo_lightning import CGPOError, RunCheckpoint
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.sampling.interface import Decoding, Request
from cgpo_lightning.sampling.responder import make_sampler
from cgpo_lightning.training.export import export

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
        policy = module.trainer.datamodule.responder(tiny.FP32)
        [prompt] = policy.prompt_ids([Problem("Why?")])
        [completion] = make_sampler(module.model).sample(
            [Request(prompt, 30, 0)], Decoding(stop_ids=policy.stop_ids, temperature=0)
        )
        expected.append(f"{sorted(policy.stop_ids)} {prompt.tolist() + completion.ids}")
    assert str(tiny.STOP_IDS) in expected[0]
    output = tiny.finish(tiny.start("-c", STANDALONE, "chat", "alpaca"))
    assert all(line in output for line in expected), output


@pytest.mark.parametrize("kind", ["qwen2_moe", "gpt2", "lfm2"])
def test_the_export_is_the_trained_model_in_the_dtype_it_computed_in(models, kind):
    module = tiny.fit(models(kind), PAIRS, max_steps=2, precision="bf16-mixed")
    module.export("model")
    loaded = tiny.named_weights(tiny.plain_model("model", "auto"))
    assert {weight.dtype for weight in loaded.values()} == {torch.bfloat16}
    assert tiny.relative_error(loaded, {name: w.bfloat16() for name, w in tiny.weights(module).items()}) == 0


def test_the_card_has_the_recipe_and_no_local_path(llama, tmp_path):
    tiny.fit(llama, PAIRS, {"beta": 0.25}, {"template": "<b>{question}\n```"}, max_steps=1).export("model")
    card = Path("model/README.md").read_text()
    assert "model.beta: 0.25" in card and "\n```" not in card
    assert not any(str(tmp_path.parent).encode() in file.read_bytes() for file in Path("model").iterdir())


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
