import contextlib
import math
import os
import shutil
from pathlib import Path

import psutil
import pytest
import tiny
import torch
from plugins import ByToken, WithOwnParameter

from cgpo_lightning import RunCheckpoint
from cgpo_lightning.cli import main
from cgpo_lightning.export.model import export
from cgpo_lightning.export.weights import rounded
from cgpo_lightning.storage.cache import derive_seed

pytestmark = pytest.mark.xdist_group("two ranks")
PAIRS = tiny.make_pairs(7)
STRATEGIES = ["fsdp", "ddp"]


@pytest.fixture(scope="module")
def wide(models):
    return models("llama", dtype=torch.bfloat16, hidden_size=64, intermediate_size=128, initializer_range=0.02)


@pytest.fixture(scope="module")
def results(tmp_path_factory, llama, wide, models):
    folder = tmp_path_factory.mktemp("ranks")
    with contextlib.chdir(folder):
        for count in (1, 3, 7):
            tiny.write_jsonl(f"{count}.jsonl", PAIRS[:count])
        saver = {"callbacks": [RunCheckpoint()], "enable_checkpointing": True}
        one = tiny.fit(llama, "7.jsonl", None, {"cache_dir": "one"}, max_steps=1, gradient_clip_val=0.05, **saver)
        script = (
            Path(tiny.__file__).with_name("two_ranks.py"),
            llama,
            wide,
            models("lfm2"),
            one.trainer.datamodule.run.checkpoints / "step-1.ckpt",
        )
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        tiny.finish(tiny.start(*torchrun, *script))
        return torch.load("results.pt", weights_only=False) | {"folder": folder}


def assert_equals_one_process(result, folder, pairs, clip=0.05, first_step=0):
    _, gradients, weights = tiny.plain_dpo(folder, pairs, clip=clip)
    assert tiny.relative_error(result["gradients"][0], gradients[first_step]) < 1e-4
    assert tiny.relative_error(result["weights"], weights, tiny.named_weights(tiny.plain_model(folder))) < 1e-3


@pytest.mark.parametrize("count", [1, 3, 7])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_ranks_give_the_gradients_and_the_update_of_one(results, llama, strategy, count):
    # Scoring the reference must work on shards; the split of a step must not change its gradient; clipping by norm must
    # work on shards; uneven shares must not hang; tied weights must stay tied.
    result, pairs = results[f"{strategy}-{count}"], PAIRS[:count]
    assert_equals_one_process(result, llama, pairs)
    assert result["reference"] == pytest.approx(
        tiny.plain_logprobs(tiny.plain_model(llama), pairs).detach().numpy(), abs=1e-3
    )
    norm = torch.nn.utils.get_total_norm(result["gradients"][0].values()).item()
    assert tiny.metric(result["run"], "train/grad_norm")[0] == pytest.approx(norm, rel=1e-5)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_subclasss_own_parameters_train_on_two_ranks_as_on_one(results, llama, strategy):
    result = results[f"{strategy}-own"]
    one = tiny.fit(llama, PAIRS, kind=WithOwnParameter, max_steps=3, gradient_clip_val=0.05)
    assert result["of each rank"] == [pytest.approx([one.scale.item(), *one.offset.tolist()], abs=1e-6)] * 2
    assert tiny.metric(result["run"], "train/grad_norm") == pytest.approx(tiny.metric(one, "train/grad_norm"), rel=1e-4)
    assert (
        WithOwnParameter.load_from_checkpoint(result["run"] / "checkpoints/step-3.ckpt").scale
        == result["of each rank"][0][0]
    )


def test_a_sharded_resident_reference_and_the_plain_path_agree_too(results, llama, models):
    assert_equals_one_process(results["resident"], llama, PAIRS)
    assert_equals_one_process(results["hybrid"], models("lfm2"), PAIRS[:3], clip=None)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_checkpoint_resumes_on_another_number_of_ranks(results, llama, strategy):
    assert_equals_one_process(results[f"{strategy}-from-one"], llama, PAIRS, first_step=1)
    seen, checkpoint = tiny.Gradients(), results[f"{strategy}-7"]["run"] / "checkpoints/step-1.ckpt"
    shutil.copy(results["folder"] / "7.jsonl", ".")
    module = tiny.fit(llama, "7.jsonl", max_steps=3, gradient_clip_val=0.05, ckpt_path=checkpoint, callbacks=[seen])
    assert_equals_one_process({"gradients": seen.steps, "weights": tiny.weights(module)}, llama, PAIRS, first_step=1)


def test_a_sharded_checkpoint_exports_in_one_process_and_stays_tied(results):
    # Tied weights must stay tied; a model saved from shards must load.
    export(str(results["fsdp-7"]["run"] / "checkpoints/step-3.ckpt"), "model")
    model = tiny.plain_model("model")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert tiny.relative_error(tiny.named_weights(model), results["fsdp-7"]["weights"]) == 0


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_bf16_on_two_ranks_casts_as_on_one(results, wide, strategy):
    # Rewards must be zero before any update; Lightning can round a batch to bf16; rounded rotary frequencies make
    # training differ from inference.
    result, seen = results[f"{strategy}-bf16"], tiny.Gradients()
    one = tiny.fit(wide, PAIRS, {"token_budget": 50}, max_steps=1, precision="bf16-mixed", callbacks=[seen])
    assert result["reference"] == pytest.approx(one.trainer.datamodule.store.reference, abs=0.02)
    assert tiny.relative_error(result["gradients"][0], seen.steps[0]) < 0.01
    assert tiny.metric(result["run"], "train/loss")[0] == pytest.approx(math.log(2), abs=1e-3)
    assert {weight.dtype for weight in result["weights"].values()} == {torch.float32}
    assert torch.equal(result["inv_freq"], tiny.plain_model(wide).model.rotary_emb.inv_freq)
    exported = tiny.saved_weights(results["folder"] / f"{strategy}-export")
    start = tiny.saved_weights(wide)
    expected = {n: rounded(start[n], w, torch.bfloat16, derive_seed(42, n)) for n, w in result["weights"].items()}
    assert tiny.relative_error(exported, expected) == 0


@pytest.mark.parametrize("optimizer", ["adamw_8bit", "adamw_8bit_stochastic"])
def test_sharded_8_bit_state_resumes_exactly(results, optimizer):
    # 8-bit state must survive sharding and saving.
    assert tiny.relative_error(results[f"{optimizer}-resumed"]["weights"], results[optimizer]["weights"]) == 0
    assert tiny.metric(results[optimizer]["run"], "train/loss")[-1] < 0.69


@pytest.mark.parametrize("name", ["copy", "idle", "lora", "lockstep", "lockstep-idle"])
def test_accuracy_on_a_sharded_policy_decodes_as_one_process(results, llama, name):
    data = {
        "validation_problems": f"arithmetic:{1 if 'idle' in name else 5}",
        "max_new_tokens": 40,
        "validation_fraction": 0.2,
    }
    one, two = (
        tiny.fit(llama, PAIRS, {"lora_rank": 2 * (name == "lora")}, data, max_steps=3),
        results[f"accuracy-{name}"],
    )
    for step in ("before", "step-3"):
        assert tiny.read_jsonl(two["run"] / f"accuracy/{step}.jsonl") == tiny.read_jsonl(
            one.trainer.datamodule.run.results(step)
        )
    assert tiny.metric(two["run"], "val/loss") == pytest.approx(tiny.metric(one, "val/loss"), abs=1e-3)


def test_unshared_folders_and_sharded_qlora_are_refused(results):
    assert "Rank 1 does not see rank 0's data.cache_dir" in results["unshared"]
    assert "cannot be sharded" in results["qlora"]


def test_a_build_that_outlasts_the_collective_time_out_succeeds(results):
    # A long or failed build must not hang the other ranks.
    assert len(tiny.metric(results["slow-build"]["run"], "train/loss")) == 1


def command(folder, *more):
    data = [
        "--data.problems=arithmetic:8",
        "--data.reward=plugins.Scripted",
        "--data.max_new_tokens=6",
        "--data.shard_size=2",
    ]
    trainer = ["--trainer.max_steps=4", "--trainer.precision=32-true", "--trainer.callbacks+=plugins.Interrupt"]
    return ["fit", f"--model.policy={folder}", "--model.learning_rate=1e-3", *data, *trainer, "--ckpt_path=last", *more]


def start_two(folder, **env):
    return tiny.start(
        "-m", "cgpo_lightning", *command(folder, "--trainer.strategy=fsdp", "--trainer.devices=2"), env=env
    )


@pytest.mark.parametrize("rank", "01")
def test_a_rank_that_fails_while_building_ends_the_job_with_its_error(llama, rank):
    # A long or failed build must not hang the other ranks.
    process = start_two(llama, FAIL_ON_RANK=rank, SLEEP="300")
    assert "this reward broke" in tiny.finish(process, code=None) and process.returncode
    others = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == os.getcwd() and p.pid != os.getpid()]
    assert not [p for p in psutil.wait_procs(others, timeout=20)[1] if p.status() != psutil.STATUS_ZOMBIE]


def test_sigterm_to_one_rank_saves_and_one_process_finishes_the_run(llama):
    process = start_two(llama, INTERRUPT="SIGTERM 2 step 1")
    assert "Stopped at step 2" in tiny.finish(process, code=None) and process.returncode
    main(command(llama))
    main(command(llama, "--trainer.default_root_dir=unbroken"))
    [resumed], [unbroken] = (list(Path(root).glob("*/model")) for root in ("runs", "unbroken"))
    assert tiny.relative_error(*map(tiny.saved_weights, (resumed, unbroken, llama))) < 1e-3


def test_ranks_that_decode_in_lockstep_grow_the_rounds_of_one_process(results, llama):
    rounds = {"problems": "arithmetic:9", "reward": ByToken(), "max_new_tokens": 9, "rounds": 3}
    one = tiny.fit(llama, None, None, rounds, max_epochs=1)
    assert (
        tiny.relative_error(results["lockstep-rounds"]["weights"], tiny.weights(one), tiny.saved_weights(llama)) < 1e-2
    )
