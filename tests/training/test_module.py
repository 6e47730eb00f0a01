import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import tiny
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from safetensors.torch import save_file

from cgpo_lightning import CGPODataModule, CGPOError
from cgpo_lightning.callbacks.checks import check_trainer
from cgpo_lightning.training.scoring import micro_batches
from cgpo_lightning.training.steps import StepOrder

PAIRS = tiny.make_pairs(7)


def references():
    return len(list(Path("cache/cgpo_lightning").glob("reference-*")))


@pytest.mark.parametrize("reference", ["cached", "resident"])
@pytest.mark.parametrize(("precision", "bound"), [("32-true", 1e-5), ("bf16-mixed", 1e-2)])
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_first_loss_is_ln_2_and_then_it_falls(llama, reference, precision, bound, lora_rank):
    # Rewards must be zero before any update.
    options = {"reference": reference, "lora_rank": lora_rank, "token_budget": 64}
    module = tiny.fit(llama, PAIRS, options, {"pairs_per_step": 4}, max_steps=6, precision=precision)
    losses = tiny.metric(module, "train/loss")
    assert abs(losses[0] - math.log(2)) < bound and losses[-1] < 0.68


def test_a_resident_reference_trains_as_a_cached_one(llama):
    cached, resident = (tiny.fit(llama, PAIRS, {"reference": mode}, max_steps=3) for mode in ("cached", "resident"))
    assert tiny.metric(resident, "train/loss") == pytest.approx(tiny.metric(cached, "train/loss"), abs=1e-5)


@pytest.mark.parametrize(("kind", "option"), [("llama", "attention_dropout"), ("gpt2", "resid_pdrop")])
def test_dropout_is_off_and_the_exported_config_keeps_it(models, kind, option):
    # With dropout on, one pair would score differently twice.
    module = tiny.fit(models(kind, **{option: 0.5}), PAIRS, max_steps=1).train()
    [batch] = micro_batches(module.trainer.datamodule.train_dataloader().make(0), module.model)
    assert torch.equal(module.model.branch_logprobs(batch.inputs), module.model.branch_logprobs(batch.inputs))
    module.export("model")
    assert getattr(tiny.plain_model("model").config, option) == 0.5


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_reference_scores_and_rotary_frequencies_stay_fp32_inside_a_step(llama, precision):
    # Lightning can round a batch to bf16; rounded rotary frequencies make training differ from inference.
    seen = []

    def poison(trainer, module):
        module.trainer.datamodule.store.reference[:] = -100.3

    def look(trainer, module, step, _):
        seen.append((torch.tensor(step.examples[0].reference[0]), module.model.hf.model.rotary_emb.inv_freq))

    tiny.fit(
        llama,
        PAIRS,
        max_steps=2,
        precision=precision,
        callbacks=[LambdaCallback(on_train_start=poison, on_train_batch_start=look)],
    )
    assert torch.equal(seen[1][0], torch.tensor(-100.3))
    assert torch.equal(seen[1][1], tiny.plain_model(llama).model.rotary_emb.inv_freq)


def test_a_tiny_rate_moves_a_bf16_checkpoint(models):
    # bf16 weights would round a small update away.
    folder = models("llama", dtype=torch.bfloat16, initializer_range=0.02)
    module = tiny.fit(folder, PAIRS, {"learning_rate": 5e-7}, max_steps=20, precision="bf16-mixed")
    start, name = tiny.saved_weights(folder), "model.layers.0.mlp.up_proj.weight"
    assert (tiny.weights(module)[name] != start[name]).float().mean() > 0.99
    assert {state["exp_avg"].dtype for state in module.trainer.optimizers[0].state.values()} == {torch.float32}


def test_the_reference_is_scored_again_only_if_it_could_differ(llama):
    # A cached reference must never be stale.
    folder = str(shutil.copytree(llama, "policy"))
    tiny.fit(folder, PAIRS, max_steps=1)
    tiny.fit(folder, PAIRS, {"beta": 0.5}, max_steps=1)
    assert references() == 1
    tiny.fit(folder, PAIRS, max_steps=1, precision="bf16-mixed")
    tiny.fit(folder, [PAIRS[0] | {"chosen_ids": [9]}, *PAIRS[1:]], max_steps=1)
    weights = {name: weight.clone() for name, weight in tiny.saved_weights(folder).items()}
    weights["model.norm.weight"][0] += 1
    save_file(weights, "policy/model.safetensors")
    assert tiny.metric(tiny.fit(folder, PAIRS, max_steps=1), "train/loss") == pytest.approx([math.log(2)], abs=1e-5)
    assert references() == 4


def test_new_pairs_after_training_are_scored_by_the_initial_weights(llama):
    # A cached reference must never be stale.
    module, others = tiny.fit(llama, PAIRS, max_steps=3), tiny.make_pairs(3, seed=1)
    data = CGPODataModule(llama, pairs=tiny.write_jsonl("others.jsonl", others))
    [metrics] = tiny.make_trainer().validate(module, datamodule=data, verbose=False)
    expected = tiny.plain_logprobs(tiny.plain_model(llama), others).detach().numpy()
    assert data.store.reference == pytest.approx(expected, abs=1e-3) and metrics["val/margin"] != 0


def test_activation_checkpointing_reruns_blocks_before_and_after_validation_and_changes_nothing(llama):
    # transformers' own checkpointing is off in eval mode.
    calls, counts = [], []
    counter = LambdaCallback(
        on_train_start=lambda _, m: m.model.blocks[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1)),
        on_train_batch_start=lambda *_: calls.clear(),
        on_train_batch_end=lambda *_: counts.append(len(calls)),
    )
    data = {"validation_fraction": 0.3}
    module = tiny.fit(llama, PAIRS, {"activation_checkpointing": True}, data, max_epochs=2, callbacks=[counter])
    assert counts == [2, 2] and len(tiny.metric(module, "val/loss")) == 2
    assert (
        tiny.relative_error(tiny.weights(module), tiny.weights(tiny.fit(llama, PAIRS, None, data, max_epochs=2))) < 1e-7
    )


def test_an_epoch_has_every_pair_once_and_the_default_is_four_epochs(llama):
    steps = []
    record = LambdaCallback(on_train_batch_start=lambda t, m, step, _: steps.append(step.indices.tolist()))
    module = tiny.fit(
        llama, PAIRS, {"schedule": "cosine", "warmup_ratio": 0.1}, {"pairs_per_step": 3}, callbacks=[record]
    )
    assert [len(step) for step in steps] == [3, 3, 1] * 4
    assert (
        all(sorted(i for step in steps[n : n + 3] for i in step) == list(range(7)) for n in range(0, 12, 3))
        and steps[:3] != steps[3:6]
    )
    assert tiny.metric(module, "train/learning_rate")[:3] == pytest.approx([0, 5e-4, 1e-3])


def test_the_split_and_the_grouped_order_keep_a_problem_together(llama):
    pairs = [pair | {"problem_id": str(n % 8)} for n, pair in enumerate(tiny.make_pairs(32))]
    module = tiny.fit(llama, pairs, None, {"validation_fraction": 0.25}, max_steps=1)
    rows = pq.read_table(module.trainer.datamodule.run.pairs).to_pylist()
    assert len({(row["problem_id"], row["split"]) for row in rows}) == 8
    assert sum(row["split"] == "validation" for row in rows) == 8 and all(row["reference_chosen"] < 0 for row in rows)
    order = StepOrder(module.trainer.datamodule.store, 4, 0, by_problem=True)
    assert all(len(set(order[step] % 8)) == 1 for step in range(12))


@pytest.mark.parametrize(
    ("trainer", "model", "message"),
    [
        ({"accumulate_grad_batches": 2}, {}, "accumulate_grad_batches=2 .*data.pairs_per_step"),
        ({"precision": "bf16-true"}, {}, "precision=bf16-true"),
        ({"precision": "16-true"}, {}, "precision=16-true"),
        ({"limit_train_batches": 1}, {}, "limit_train_batches"),
        ({"max_epochs": -1}, {}, "needs an end"),
        ({}, {"optimizer": "adamw_8bit_stochastic"}, "needs trainer.precision=bf16-mixed"),
        ({}, {"quantization": "4bit"}, "Set model.lora_rank"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_any_work(llama, trainer, model, message):
    with pytest.raises(CGPOError, match=message):
        tiny.fit(llama, PAIRS, model, **trainer)
    assert not Path("runs").exists()


@pytest.mark.parametrize("strategy", [FSDPStrategy, ModelParallelStrategy])
def test_fsdp1_and_tensor_parallelism_are_refused_with_the_class_to_use(strategy):
    with pytest.raises(CGPOError, match="CGPOStrategy"):
        check_trainer(SimpleNamespace(precision="32-true", strategy=strategy()))


def test_a_diverged_step_stops_the_run(llama):
    def break_a_weight(trainer, module):
        module.model.hf.model.norm.weight.data[0] = math.nan

    with pytest.raises(CGPOError, match="not finite at step 1"):
        tiny.fit(llama, PAIRS, max_steps=2, callbacks=[LambdaCallback(on_train_start=break_a_weight)])


@pytest.mark.parametrize("tied", [True, False])
def test_the_embedding_and_the_head_get_their_gradients_in_bf16(models, tied):
    folder, seen = models("llama", initializer_range=0.05, tie_word_embeddings=tied), tiny.Gradients()
    pairs = tiny.make_pairs(7)
    tiny.fit(folder, pairs, {"token_budget": 60}, max_steps=1, precision="bf16-mixed", callbacks=[seen])
    expected = tiny.plain_dpo(folder, pairs, steps=1)[1][0]
    assert seen.steps[0].keys() == expected.keys()
    for name in expected.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        assert (seen.steps[0][name] - expected[name]).norm() < 0.03 * expected[name].norm()


def test_a_step_that_was_cut_short_leaves_nothing_to_the_next_fit(llama):
    def fail(trainer, module, *_):
        failed.append(module)
        raise MemoryError

    failed, pairs, options = [], tiny.make_pairs(3), {"max_steps": 1, "precision": "bf16-mixed"}
    with pytest.raises(MemoryError):
        tiny.fit(llama, pairs, callbacks=[LambdaCallback(on_before_optimizer_step=fail)], **options)
    again, fresh = tiny.Gradients(), tiny.Gradients()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(callbacks=[again], **options, **quiet).fit(failed[0], datamodule=failed[0].trainer.datamodule)
    tiny.fit(llama, pairs, callbacks=[fresh], **options)
    assert tiny.relative_error(again.steps[0], fresh.steps[0]) == 0
