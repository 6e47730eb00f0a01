"""The verified recipe, its rounds, and the choice of the best step."""

import json
import shutil
import signal
import zlib
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from plugins import Interrupt

import cgpo_lightning
from cgpo_lightning import CGPODataModule, CGPOError, CGPOModule, RunCheckpoint, method
from cgpo_lightning.cli import main
from cgpo_lightning.evaluation.statistics import accuracy, best_by_cross_validation
from cgpo_lightning.grading import can_be_right
from cgpo_lightning.recipes import Verified
from cgpo_lightning.rewards import LogitsReward
from cgpo_lightning.runs import accuracy as measuring

READY_MADE = {
    "pairs": tiny.make_pairs(4),
    "problems": None,
    "rounds": 1,
    "validation_problems": "arithmetic:20",
    "max_new_tokens": 3,
}


def is_right(text):
    return bool(text) and zlib.crc32(text.encode()) % 2 == 0


@pytest.fixture(autouse=True)
def a_random_model_is_sometimes_right(monkeypatch):
    tiny.replace_grader(monkeypatch, lambda texts: list(map(is_right, texts)))


@torch.no_grad()
def greedy(model, ids, limit):
    while ids[-1] not in tiny.STOP_IDS and len(ids) < limit:
        ids = [*ids, model(torch.tensor([ids])).logits[0, -1].argmax().item()]
    return ids


def test_the_rows_are_what_a_plain_loop_over_the_recipe_gives(llama):
    data = CGPODataModule(llama, recipe=Verified(), problems=tiny.make_problems(60), max_new_tokens=40, shard_size=16)
    summary = data.build("rows.jsonl", "samples.jsonl", dtype=torch.float32)
    rows, model, responder = tiny.read_jsonl("rows.jsonl"), tiny.plain_model(llama), data.corpus.responder(tiny.FP32)
    solved, tokens, pairs = {"always": 0, "sometimes": 0, "never": 0}, 0, 0
    for sample in tiny.read_jsonl("samples.jsonl"):
        prompt, ids = (
            responder.tokenizer.encode(f"user: {sample['question']}<|end|>\nassistant: "),
            sample["response_ids"],
        )

        def right(response, prompt=prompt):
            return response[-1] in tiny.STOP_IDS and is_right(responder.continuation_text(prompt, response))

        responses, tokens = [ids], tokens + len(ids)
        if not right(ids):
            probabilities = (model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / 0.3).softmax(-1)
            fork = probabilities[range(len(ids)), ids].argmin().item()
            others = [token for token in probabilities[fork].topk(3).indices.tolist() if token != ids[fork]][:2]
            responses += [greedy(model, [*prompt, *ids[:fork], t], len(prompt) + 40)[len(prompt) :] for t in others]
            tokens += sum(len(response) - fork - 1 for response in responses[1:])
        own = [row for row in rows if row["question"] == sample["question"]]
        assert [branch for row in own for branch in row.get("branch_ids", ())] == list(filter(right, responses))
        solved["always" if right(ids) else "sometimes" if own else "never"] += 1
        for pair in own[1:]:
            ends = [
                greedy(model, pair["prefix_ids"] + pair[f"{s}_ids"], len(prompt) + 40) for s in ("chosen", "rejected")
            ]
            assert [right(end[len(prompt) :]) for end in ends] == [True, False]
            assert len(pair["chosen_ids"]) == len(pair["rejected_ids"]) <= 8 and pair["fork"] == fork
            pairs += 1
    assert (summary.solved, summary.generated_tokens) == (solved, tokens) and pairs and all(solved.values())
    again = CGPODataModule(llama, recipe=Verified(), problems=tiny.make_problems(60), max_new_tokens=40, shard_size=16)
    warm = again.build("again.jsonl", dtype=torch.float32)
    assert not any(warm.computed.values()) and (warm.generated_tokens, warm.rollouts) == (tokens, summary.rollouts)


@pytest.mark.parametrize(
    ("right", "choice"),
    [([False, False, True], (2, 0)), ([True, False], None), ([True, True], None), ([False, False], None)],
)
def test_a_pair_needs_a_wrong_favourite_and_a_right_alternative(right, choice):
    assert method.preferred_rollout(right) == choice


@pytest.mark.parametrize(
    ("text", "possible"),
    [
        ("Ada has 7 apples and then she", False),
        ("3 + 4 = 7", False),
        ("The answer is 7", False),  # more digits may have been about to follow
        ("The answer is 7. To check this, we", True),
        ("So \\boxed{7} and then", True),
        ("<think>\\boxed{7}</think> Ada has 7 and", False),
    ],
)
def test_a_response_that_was_cut_off_must_mark_its_answer(text, possible):
    assert can_be_right(text, {"answer": "7"}, cut_off=True) == possible
    assert can_be_right(text, {"answer": "7"}, cut_off=False)


def test_whole_responses_as_pairs_need_a_right_and_a_wrong_one(llama):
    options = ["--data.problems=arithmetic:12", "--data.max_new_tokens=40", "--trainer.precision=32-true"]
    main(["build", f"--model.policy={llama}", *options, "--config=methods/dpo-on-responses", "--output=rows.jsonl"])
    assert {frozenset(row["branch_labels"]) for row in tiny.read_jsonl("rows.jsonl")} == {frozenset([True, False])}


def run(llama, data=None, model=None, ckpt_path=None, **trainer):
    data = CGPODataModule(
        llama, **{"problems": "arithmetic:36", "max_new_tokens": 30, "rounds": 3, "branches": "step"} | (data or {})
    )
    module = CGPOModule(llama, **model or {})
    return module, cgpo_lightning.fit(module, data, tiny.make_trainer(**trainer), ckpt_path)


def test_defaults_follow_the_recipe_and_what_is_given_stays(llama):
    module, _ = run(llama, {"problems": "arithmetic:160", "rounds": None}, {"warmup_ratio": 0.5})
    options, data = module.options, module.trainer.datamodule
    settings = data.state.settings
    assert (options.learning_rate, options.nll_weight, options.warmup_ratio) == (2.3e-4, 1, 0.5)
    assert (settings.data.rounds, settings.epochs, settings.data.pairs_per_step) == (2, 1, 8)
    assert settings.data.temperature == 0.3
    module, _ = run(llama, {"reward": LogitsReward(), "rounds": None, "problems": "arithmetic:2"})
    assert (module.options.learning_rate, module.options.nll_weight, module.trainer.global_step) == (5e-7, 0, 4)
    assert CGPOModule(llama, lora_rank=2).options.learning_rate == 1e-5
    assert run(llama, {"pairs": data.run.pairs, "problems": None, "rounds": None})[0].options.nll_weight == 1
    with pytest.raises(CGPOError, match="would ignore them"):
        run(llama, model={"nll_weight": 0})


@pytest.mark.parametrize("reward", [None, LogitsReward()], ids=["verified", "reward"])
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_each_round_samples_new_problems_from_the_trained_weights_which_are_its_reference(
    llama, monkeypatch, reward, lora_rank
):
    monkeypatch.setattr(CGPOModule, "reads_reference", lambda *_: True)
    exports = LambdaCallback(on_train_epoch_start=lambda t, m: m.export(f"start-{t.datamodule.state.round.number}"))
    model = {"learning_rate": 1e-2, "lora_rank": lora_rank}
    _, result = run(llama, {"reward": reward, "pairs_per_step": 4}, model, callbacks=[exports], max_epochs=1)
    rounds = [pq.read_table(path).to_pylist() for path in result.run.all_pairs()]
    questions = [{row["question"] for row in rows} for rows in rounds]
    assert len(rounds) == 3 and sum(map(len, questions)) == len(set.union(*questions))
    for number, rows in enumerate(rounds):
        start = tiny.plain_model(f"start-{number}")
        for row in rows:
            stored = row.get("reference_chosen") or row["reference_branches"][0]
            assert stored == pytest.approx(
                tiny.plain_logprob(start, row["prefix_ids"], row["chosen_ids"]).item(), abs=2e-3
            )
            if row["candidate_ids"] and reward:
                assert row["candidate_ids"][0] == start(torch.tensor([row["prefix_ids"]])).logits[0, -1].argmax()
    steps = [-(-len(rows) // 4) for rows in rounds]
    assert tiny.metric(result.run.folder, "epoch") == [n for n, count in enumerate(steps) for _ in range(count)]
    assert f'data-total="{sum(map(len, rounds))}"' in result.run.report.read_text()


def test_rounds_resume_from_any_step_and_are_cached(llama, capsys):
    options = {
        "data": {"pairs_per_step": 3, "validation_problems": "arithmetic:3"},
        "max_epochs": 2,
        "enable_checkpointing": True,
    }
    _, result = run(llama, callbacks=[RunCheckpoint(1, keep=99)], **options)
    losses, paths = tiny.metric(result.run.folder, "train/loss"), result.run.saved_checkpoints()
    exported, outcome = tiny.saved_weights(result.run.model), result.outcome
    for path in [*paths[:-1:3], paths[-1]]:
        folder = Path(shutil.copytree(result.run.folder, f"copy-{path.stem}"))
        shutil.rmtree(folder / "model")
        _, resumed = run(llama, callbacks=[RunCheckpoint(99)], ckpt_path=folder / "checkpoints" / path.name, **options)
        assert tiny.metric(folder, "train/loss") == losses
        assert tiny.relative_error(tiny.saved_weights(resumed.run.model), exported) == 0 and resumed.outcome == outcome
    assert len(list(Path("cache").glob("*/samples-*"))) == 1  # later rounds belong to the run


def test_rounds_on_two_ranks_survive_a_kill_and_equal_one_process(llama):
    def command(root, *more):
        data = [
            "--data.problems=arithmetic:12",
            "--data.reward=LogitsReward",
            "--data.max_new_tokens=6",
            "--data.rounds=3",
        ]
        trainer = ["--trainer.max_epochs=2", "--trainer.precision=32-true", f"--trainer.default_root_dir={root}"]
        model = [f"--model.policy={llama}", "--model.learning_rate=1e-3", "--model.warmup_ratio=0"]
        return ["fit", *model, *data, *trainer, "--trainer.callbacks+=plugins.Interrupt", "--ckpt_path=last", *more]

    main(command("one"))
    two = ["-m", "cgpo_lightning", *command("two", "--trainer.devices=2", "--data.cache_dir=own")]
    output = tiny.finish(
        tiny.start(*two, "--trainer.strategy=ddp", env={"INTERRUPT": "SIGTERM 4 step 0"}), code=128 + signal.SIGTERM
    )
    assert "Stopped at step 4" in output
    tiny.finish(tiny.start(*two, "--trainer.strategy=fsdp"))
    [one], [two] = (list(Path(root).glob("*/model")) for root in ("one", "two"))
    assert tiny.relative_error(*map(tiny.saved_weights, (two, one, llama))) < 1e-2


def test_rounds_that_cannot_run_are_refused(llama):
    with pytest.raises(CGPOError, match="reference=resident"):
        run(llama, model={"reference": "resident"})
    with pytest.raises(CGPOError, match="use `fit`"):
        CGPODataModule(llama, problems="arithmetic:8", rounds=2).build("pairs.jsonl")


def scripted_run(llama, monkeypatch, accuracies, **trainer):
    """Three steps, with `accuracies` before them and after each."""
    steps, scores, measure = [], iter(accuracies), measuring.measure

    def scripted(*arguments):
        share = next(scores)
        tiny.replace_grader(monkeypatch, lambda texts: [n < share * 20 for n in range(len(texts))])
        return measure(*arguments)

    monkeypatch.setattr(measuring, "measure", scripted)
    watch = LambdaCallback(on_train_batch_end=lambda _, module, *__: steps.append(tiny.weights(module)))
    data = READY_MADE
    callbacks = [watch, *trainer.pop("callbacks", ())]
    return steps, run(
        llama, data, {"learning_rate": 1e-3, "warmup_ratio": 0}, max_epochs=3, callbacks=callbacks, **trainer
    )[1]


def test_the_most_accurate_step_is_exported(llama, monkeypatch, capsys):
    steps, result = scripted_run(llama, monkeypatch, [0, 0, 1, 0])
    assert tiny.relative_error(tiny.saved_weights(result.run.model), steps[1]) == 0
    assert (result.outcome["step"], result.outcome["after"]["value"]) == (2, 1) and "Model: " in capsys.readouterr().out
    assert json.loads((result.run.model / "cgpo.json").read_text())["step"] == 2
    assert all(0 < length <= 3 for length in tiny.metric(result.run.folder, "val/response_tokens"))


def test_a_monitored_checkpoint_callback_decides_the_export(llama, monkeypatch):
    least = ModelCheckpoint(monitor="val/accuracy", mode="min")
    steps, result = scripted_run(llama, monkeypatch, [0, 0.2, 1, 0.5], callbacks=[least], enable_checkpointing=True)
    assert tiny.relative_error(tiny.saved_weights(result.run.model), steps[0]) == 0
    assert result.outcome["after"]["value"] == 0.2


def test_a_run_that_never_beats_the_start_names_no_model(llama, monkeypatch, capsys):
    scripted_run(llama, monkeypatch, [0.5, 0.2, 0.5, 0.1])
    output = capsys.readouterr().out
    assert "has not shown a better model" in output and "Model: " not in output


def test_choosing_among_equally_good_steps_shows_no_gain():
    rng, naive, validated = np.random.default_rng(0), [], []
    for _ in range(200):
        steps = [{str(n): [right] for n, right in enumerate(rng.random(60) < 0.5)} for _ in range(6)]
        naive.append(max(accuracy(step).value for step in steps))
        validated.append(accuracy(best_by_cross_validation(steps)).value)
    assert np.mean(naive) > 0.57 and np.mean(validated) == pytest.approx(0.5, abs=0.02)


def by_step(monkeypatch, accuracies):
    """Options for a run of constant rate whose accuracy at each step is given."""
    measure = measuring.measure

    def scripted(responder, problems, limit, ranks, output, *more):
        share = accuracies[0 if output.stem in ("before", "after") else int(output.stem.removeprefix("step-"))]
        tiny.replace_grader(monkeypatch, lambda texts: [n < share * 20 for n in range(len(texts))])
        return measure(responder, problems, limit, ranks, output, *more)

    monkeypatch.setattr(measuring, "measure", scripted)
    data = READY_MADE
    return {
        "data": data,
        "model": {"learning_rate": 1e-3, "warmup_ratio": 0, "schedule": "constant"},
        "enable_checkpointing": True,
        "ckpt_path": "last",
    }


def test_a_stop_just_before_a_validation_does_not_lose_it(llama, monkeypatch):
    options = by_step(monkeypatch, [0, 0.25, 1, 0.5])
    monkeypatch.setenv("INTERRUPT", "SIGTERM 2 step 0")
    with pytest.raises(SystemExit):
        run(llama, max_epochs=3, callbacks=[Interrupt(), RunCheckpoint()], **options)
    assert run(llama, max_epochs=3, callbacks=[RunCheckpoint()], **options)[1].outcome["step"] == 2


def test_a_run_that_is_made_longer_keeps_its_best_step_and_cannot_be_made_shorter(llama, monkeypatch):
    options = by_step(monkeypatch, [0, 1, 0.25])
    first = tiny.weights(run(llama, max_epochs=1, callbacks=[RunCheckpoint()], **options)[0])
    result = run(llama, max_epochs=2, callbacks=[RunCheckpoint()], **options)[1]
    assert tiny.relative_error(tiny.saved_weights(result.run.model), first) == 0 and result.outcome["step"] == 1
    with pytest.raises(CGPOError, match="past the end"):
        run(llama, max_epochs=1, callbacks=[RunCheckpoint()], **options)


def test_a_run_that_ran_out_of_time_is_not_finished(llama, monkeypatch):
    options = by_step(monkeypatch, [0] * 4)
    assert (
        run(llama, max_epochs=3, max_time={"seconds": 0}, callbacks=[RunCheckpoint()], **options)[1].outcome["step"]
        == 0
    )
    assert run(llama, max_epochs=3, callbacks=[RunCheckpoint()], **options)[1].outcome["step"] == 3


def test_only_pairs_have_a_margin_and_the_data_serves_another_run(llama):
    module, result = run(llama, data={"pairs_per_step": 1}, model={"learning_rate": np.float64(1e-3)})
    rows = [row for path in result.run.all_pairs() for row in pq.read_table(path).to_pylist()]
    assert len(tiny.metric(result.run.folder, "train/margin")) == sum(bool(r["rejected_ids"]) for r in rows) < len(rows)
    again = cgpo_lightning.fit(CGPOModule(llama, learning_rate=1e-3), module.trainer.datamodule, tiny.make_trainer())
    assert again.run != result.run
    assert tiny.metric(again.run.folder, "train/loss") == tiny.metric(result.run.folder, "train/loss")
