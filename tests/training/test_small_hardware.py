import pytest
import tiny
import torch
from peft import PeftModel

from cgpo_lightning import CGPOError, RunCheckpoint
from cgpo_lightning.checkpoints import read_weights
from cgpo_lightning.export.model import export

PAIRS = tiny.make_pairs(6)
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def wide(models):
    """Wide enough for its matrices to get 8-bit state and 4-bit blocks."""
    return models("llama", dtype=torch.bfloat16, hidden_size=64, intermediate_size=128, initializer_range=0.02)


@pytest.fixture(autouse=True)
def uncompiled_torchao():
    with torch.compiler.set_stance("force_eager"):  # it would compile its update for each shape
        yield


def test_stochastic_rounding_keeps_the_movement_of_a_tiny_rate(wide):
    def movement(optimizer):
        module = tiny.fit(
            wide, PAIRS, {"learning_rate": 5e-7, "optimizer": optimizer}, max_steps=40, precision="bf16-mixed"
        )
        start = tiny.saved_weights(wide)
        return torch.cat(
            [(w.detach().float() - start[n]).flatten() for n, w in tiny.weights(module).items() if w.ndim > 1]
        ), module

    (ideal, _), (rounded, module) = movement("adamw"), movement("adamw_8bit_stochastic")
    assert tiny.weights(module)[UP].dtype == torch.bfloat16
    assert (rounded @ ideal / (ideal @ ideal)).item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adamw_8bit"},
        {"optimizer": "adamw_8bit_stochastic"},
        {"lora_rank": 4},
        {"lora_rank": 4, "quantization": "4bit"},
    ],
    ids=str,
)
def test_each_mode_resumes_exactly_and_exports_from_its_checkpoint(wide, options):
    def fit(**more):
        saver = {"callbacks": [RunCheckpoint(keep=9)], "enable_checkpointing": True}
        return tiny.fit(wide, PAIRS, options, max_steps=4, precision="bf16-mixed", **saver, **more)

    unbroken = fit()
    folder = unbroken.trainer.datamodule.run.checkpoints
    assert tiny.relative_error(tiny.weights(fit(ckpt_path=folder / "step-2.ckpt")), tiny.weights(unbroken)) == 0
    assert tiny.metric(unbroken, "train/loss")[-1] < 0.69
    assert all(("lora_" in name) == ("lora_rank" in options) for name in dict(read_weights(folder / "step-4.ckpt")))
    unbroken.export("live")
    export(str(folder / "step-4.ckpt"), "stored")
    assert tiny.relative_error(tiny.saved_weights("stored"), tiny.saved_weights("live")) == 0


def test_qloras_gradients_are_unchanged_by_a_validation_pass(wide):
    steps = []
    for validations in (0, 1.0):
        steps.append(tiny.Gradients())
        data = (
            {"validation_fraction": 0.3, "validation_problems": "arithmetic:2", "max_new_tokens": 3}
            if validations
            else {"validation_fraction": 0.3}
        )
        options = {"lora_rank": 4, "quantization": "4bit"}
        tiny.fit(
            wide,
            PAIRS,
            options,
            data,
            max_epochs=2,
            limit_val_batches=validations,
            precision="bf16-mixed",
            callbacks=steps[-1:],
        )
    assert tiny.relative_error(steps[1].steps[1], steps[0].steps[1]) == 0


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_merged_model_does_what_its_adapter_does(wide, precision):
    tiny.fit(wide, PAIRS, {"lora_rank": 4, "learning_rate": 3e-2}, max_steps=3, precision=precision).export("model")
    base = tiny.plain_logprobs(tiny.plain_model(wide), PAIRS)
    adapted = tiny.plain_logprobs(PeftModel.from_pretrained(tiny.plain_model(wide), "model/adapter"), PAIRS)
    merged = tiny.plain_logprobs(tiny.plain_model("model"), PAIRS)
    assert (merged - adapted).abs().mean() < 0.01 * (adapted - base).abs().mean()
    with pytest.raises(CGPOError, match="holds an adapter"):
        # An adapter as the policy would leave the wrong reference.
        tiny.fit("model/adapter", PAIRS)
