import shutil
import zlib
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import tiny
import torch
from lightning.pytorch.callbacks import LambdaCallback
from server_mock import Server

import cgpo_lightning
from cgpo_lightning import CGPODataModule, CGPOError, CGPOModule
from cgpo_lightning.cli import main
from cgpo_lightning.evaluation.evaluate import Evaluation
from cgpo_lightning.models.source import ModelSource
from cgpo_lightning.rewards import RolloutReward
from cgpo_lightning.sampling import client, probe, server
from cgpo_lightning.sampling.interface import Decoding, Request
from cgpo_lightning.sampling.remote import RemoteResponder
from cgpo_lightning.sampling.responder import Responder


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(client, "RETRY", client.RETRY.new(total=2, backoff_factor=0, backoff_jitter=0))
    monkeypatch.setattr(probe, "_TOKENS", 6)
    tiny.replace_grader(
        monkeypatch, lambda texts: [bool(text) and zlib.crc32(text.encode()) % 2 == 0 for text in texts]
    )


def remote(mock, folder, slots=3):
    return RemoteResponder(f"{mock.url}/v1/", Path("cache"), ModelSource(folder), None, tiny.FP32, slots=slots)


def evaluate(folder, url=None, **options):
    options = {"benchmark": "arithmetic:8", "max_new_tokens": 6, "output": "out.jsonl", "server": url} | options
    Evaluation(model=str(folder), precision=None if url else "fp32", **options).run(tiny.CPU)
    return [row["response"] for row in tiny.read_jsonl("out.jsonl")]


@pytest.mark.parametrize("kind", ["vllm", "sglang", "llamacpp"])
@pytest.mark.parametrize("threshold", [0, 0.05])
def test_greedy_tokens_confidences_and_stops_are_those_of_the_built_in_sampler(llama, monkeypatch, kind, threshold):
    monkeypatch.setattr(server, "_FIRST_PART", 2)
    local = Responder(ModelSource(llama), None, tiny.FP32)
    requests = [Request(pair["prefix_ids"], 20, seed=0) for pair in tiny.make_pairs(8)]
    decoding = Decoding(stop_ids=local.stop_ids, temperature=0, threshold=threshold, top_tokens=0 if threshold else 4)
    with Server(llama, kind) as mock:
        actual, expected = remote(mock, llama).sample(requests, decoding), local.sample(requests, decoding)
    tiny.assert_same_rows(list(map(vars, actual)), list(map(vars, expected)))
    assert 1 < mock.most_busy <= 3 and any(c.finish == "threshold" for c in actual) == bool(threshold)


def test_a_build_with_rollouts_outlasts_hiccups_and_goes_on_from_its_last_shard_after_an_outage(llama):
    def build(cache):
        options = {"problems": tiny.make_problems(6), "max_new_tokens": 8, "shard_size": 2, "candidates": 2}
        data = CGPODataModule(
            llama, **options, reward=RolloutReward(2), server=mock.url, decode_slots=1, cache_dir=cache
        )
        summary = data.build("pairs.jsonl", dtype=torch.float32)
        return tiny.read_jsonl("pairs.jsonl"), summary

    with Server(llama) as mock, pytest.MonkeyPatch.context() as patch:
        patch.setattr("cgpo_lightning.grading.grader.marks_an_answer", lambda _: True)
        expected, whole = build("first")
        mock.bodies, mock.fault = [], lambda: "drop" if len(mock.bodies) > 11 else None
        with pytest.raises(CGPOError, match=r"does not answer.*Finished shards are kept"):
            build("second")
        mock.bodies, mock.fault = [], lambda: {6: 503, 13: "drop", 20: 429}.get(len(mock.bodies))
        actual, rest = build("second")
    tiny.assert_same_rows(actual, expected)
    assert (rest.computed["samples"], rest.generated_tokens) == (4, whole.generated_tokens)


def test_other_weights_are_refused_also_if_they_come_with_a_restart(llama, models):
    request, other = Request([5, 6, 7], 4, seed=0), tiny.plain_model(models(seed=1))
    with Server(llama) as mock:

        def restart():
            mock.model, mock.fault = other, lambda: None
            return "drop"

        responder = remote(mock, llama)
        responder.sample([request], decoding := Decoding(stop_ids=frozenset(), temperature=1))
        mock.fault = restart
        for sampler in (responder, remote(mock, llama)):
            with pytest.raises(CGPOError, match="does not hold the policy"):
                sampler.sample([request], decoding)


def test_a_later_round_is_refused_until_the_server_holds_its_weights(llama, capsys):
    with Server(llama) as mock:
        mock.dev_mode = False
        options = [f"--model.policy={llama}", "--data.problems=arithmetic:12", "--data.max_new_tokens=12"]
        options += ["--data.reward=LogitsReward", "--model.warmup_ratio=0", "--model.nll_weight=1"]
        options += ["--model.learning_rate=2e-5", "--trainer.precision=32-true", f"--data.server={mock.url}"]
        with pytest.raises(SystemExit):
            main(command := ["fit", *options, "--data.rounds=2", "--ckpt_path=last"])
        [weights] = Path("runs").glob("*/.sampler")
        error = capsys.readouterr().err
        assert "still holds the weights that it had before" in error and f"Serve {weights.resolve()} there" in error
        mock.model = tiny.plain_model(shutil.copytree(weights, "served"))
        main(command)
    assert "Round 2 of 2" in capsys.readouterr().out
    assert mock.url not in "".join(path.read_text() for path in weights.parent.glob("model/[cR]*[nd]"))


@pytest.mark.parametrize(
    ("kind", "sleeps", "lora"), [("vllm", 0, 2), ("vllm", 1, 0), ("sglang", 0, 0), ("sglang", 1, 2)]
)
def test_a_server_follows_the_rounds_by_itself(llama, kind, sleeps, lora):
    def fit(**data):
        data |= {"problems": tiny.make_problems(6), "max_new_tokens": 12, "rounds": 3}
        module, awake = CGPOModule(llama, learning_rate=3e-3, lora_rank=lora), set()
        watch = LambdaCallback(on_train_batch_start=lambda *_: awake.add(not mock.asleep))
        run = cgpo_lightning.fit(module, CGPODataModule(llama, **data), tiny.make_trainer(callbacks=[watch])).run
        return [pq.read_table(path)["tried"].to_pylist() for path in run.all_pairs()], awake

    with Server(llama, kind) as mock:
        searched, awake = fit(server=mock.url, server_sleeps=bool(sleeps))
    assert searched == fit()[0] and any(searched[1] + searched[2]) and awake == {not sleeps}
    assert sleeps or tiny.relative_error(mock.model.state_dict(), tiny.plain_model(llama).state_dict()) == 0


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_servers_limits_are_kept(llama, kind):
    with Server(llama, kind) as mock:
        mock.max_length = 90
        evaluate(llama, mock.url, benchmark="arithmetic:4", max_new_tokens=400, stop=[f"stop {n}" for n in range(6)])
    assert max(len(body["prompt"]) + body["max_tokens"] for body in mock.bodies) == 90 - (kind == "sglang")


def test_responses_of_a_model_that_was_swapped_in_are_not_stored(llama, models):
    def swap():
        mock.model = other if any("logprobs" not in body for body in mock.bodies) else mock.model

    other = tiny.plain_model(models(seed=1))
    data = partial(CGPODataModule, llama, problems=tiny.make_problems(2), max_new_tokens=4)
    for job in (lambda: evaluate(llama, mock.url), lambda: data(server=mock.url).build("pairs.jsonl")):
        with Server(llama) as mock, pytest.raises(CGPOError, match=r"changed its weights|does not hold the policy"):
            mock.fault = swap
            job()
    assert not list(Path("cache").glob("*/*/*.parquet"))


def test_evaluate_needs_no_weights_and_never_reuses_the_responses_of_other_weights(llama, models, monkeypatch):
    bare = Path(shutil.copytree(llama, "bare", ignore=shutil.ignore_patterns("*.safetensors")))
    with Server(llama) as mock:
        mock.key = "secret"
        with pytest.raises(CGPOError, match="Set its key in CGPO_SERVER_KEY"):
            evaluate(bare, mock.url)
        monkeypatch.setenv("CGPO_SERVER_KEY", "secret")
        with pytest.raises(CGPOError, match="give its name there as --server_model"):
            evaluate(bare, mock.url)
        assert evaluate(bare, mock.url, server_model=llama) == evaluate(llama)
        mock.bodies = []
        evaluate(llama, mock.url)
        assert all(body.get("logprobs") for body in mock.bodies)  # only the probe
        mock.model = tiny.plain_model(models(seed=1))
        assert evaluate(llama, mock.url) == evaluate(models(seed=1))


@pytest.mark.parametrize(
    ("kind", "status", "message"),
    [("old", None, "take `return_token_ids`"), ("vllm", 400, "400.*out of order"), ("vllm", 307, "status 307")],
)
def test_a_reply_that_cannot_be_used_is_named(llama, kind, status, message):
    with Server(llama, kind) as mock, pytest.raises(CGPOError, match=message):
        mock.fault = lambda: status
        evaluate(llama, mock.url)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "localhost:8000"}, "must be a URL"),
        ({"url": "http://me:secret@localhost"}, "cannot hold a password"),
        ({"url": "http://localhost", "quantization": "4bit"}, "quantization has no effect"),
        ({"server_model": "m"}, "no effect without server"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(llama, options, message):
    with pytest.raises(CGPOError, match=message):
        evaluate(llama, **options)
