"""Rounds are epochs of one `fit`, with one optimizer and one schedule."""

import contextlib
import itertools
import math
import signal
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import tiny
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, Timer, WeightAveraging
from plugins import IPO

import cgpo_lightning
from cgpo_lightning import CGPODataModule, CGPOError, CGPOModule, RunCheckpoint
from cgpo_lightning.cli import main
from cgpo_lightning.models.source import ModelSource
from cgpo_lightning.recipes import Recipe, Start
from cgpo_lightning.rewards import LogitsReward
from cgpo_lightning.runs import accuracy
from cgpo_lightning.stopping import Stopped
from cgpo_lightning.training.model import TrainableModel

PAPER = {"problems": "arithmetic:12", "reward": LogitsReward(), "max_new_tokens": 5, "rounds": 3, "pairs_per_step": 2}
VALIDATED = {"validation_problems": "arithmetic:validation:3"}


def run(llama, data=None, model=None, kind=CGPOModule, ckpt_path=None, callbacks=(), **trainer):
    """Three rounds of two steps."""
    module = kind(llama, **{"learning_rate": 1e-3, "warmup_ratio": 0} | (model or {}))
    options = {"max_epochs": 1, "enable_checkpointing": True, "callbacks": [*callbacks, RunCheckpoint()]} | trainer
    data = CGPODataModule(llama, **PAPER | (data or {}))
    return module, cgpo_lightning.fit(module, data, tiny.make_trainer(**options), ckpt_path)


def questions(result):
    return [pq.read_table(path)["question"].to_pylist() for path in result.run.all_pairs()]


def test_one_optimizer_and_one_schedule_span_the_rounds_and_nothing_is_loaded_between_them(llama, monkeypatch):
    loads, load = [], ModelSource.load
    monkeypatch.setattr(ModelSource, "load", lambda *a, **k: loads.append(None) or load(*a, **k))
    module, result = run(llama)
    expected = [1e-3 * (1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]
    assert tiny.metric(result.run.folder, "train/learning_rate") == pytest.approx(expected)
    assert {int(state["step"]) for state in module.trainer.optimizers[0].state.values()} == {6}
    assert len(loads) == 3 and not result.run.stages.exists()  # for the first round, for training and for the export


def test_a_plain_trainer_runs_every_round_and_resumes_in_a_later_one(llama):
    options = {"data": PAPER, "max_epochs": 1, "enable_checkpointing": True}
    module = tiny.fit(llama, callbacks=[RunCheckpoint(1, keep=9)], **options)
    folder = module.trainer.datamodule.run
    assert tiny.metric(module, "epoch") == [0, 0, 1, 1, 2, 2]
    resumed = tiny.fit(llama, ckpt_path=folder.checkpoint(3), **options)
    assert tiny.relative_error(tiny.weights(resumed), tiny.weights(module)) == 0


@dataclass(frozen=True)
class Idle(Recipe):
    """It gives no rows in the rounds whose numbers are in `idle`."""

    idle: str

    def grow(self, tools):
        for prompt in tools.prompts:
            yield {"dropped": "idle"} if str(len(tools.earlier)) in self.idle else tools.tree(prompt, {(5, 6): True})


@pytest.mark.parametrize("idle", ["0", "1", "2", "01", "12"])
def test_a_round_with_no_rows_is_skipped_and_counted(llama, capsys, idle):
    options = {"data": {"reward": None, "recipe": Idle(idle)}, "ckpt_path": "last"}
    module, result = run(llama, **options)
    assert module.trainer.global_step == 2 * (3 - len(idle))
    assert capsys.readouterr().out.count("(dropped: 4 idle), so it is skipped") == len(idle)
    assert list(map(len, questions(result))) == [0 if str(n) in idle else 4 for n in range(3)]
    assert "<b>3</b> rounds" in result.run.report.read_text() and run(llama, **options)[1].finished_before


def test_a_run_with_no_rows_at_all_is_an_error(llama):
    with pytest.raises(CGPOError, match="No pairs are left"):
        run(llama, {"reward": None, "recipe": Idle("012")})


def test_problems_are_shuffled_into_no_more_rounds_than_they_fill(llama):
    problems = [{"question": f"{topic} {n}"} for n in range(12) for topic in ("Apples", "Books")]
    dealt = questions(run(llama, {"problems": problems, "rounds": 2, "pairs_per_step": 12})[1])
    assert [{question[0] for question in part} for part in dealt] == [{"A", "B"}] * 2
    assert sorted(itertools.chain(*dealt)) == sorted(row["question"] for row in problems)
    assert list(map(len, questions(run(llama, {"problems": "arithmetic:3", "rounds": 6})[1]))) == [1, 1, 1]


def test_the_validation_split_is_made_once(llama):
    data = {"problems": "arithmetic:8", "samples_per_problem": 3, "rounds": 6, "validation_fraction": 0.25}
    rows = [row for path in run(llama, data)[1].run.all_pairs() for row in pq.read_table(path).to_pylist()]
    splits = {(row["question"], row["split"]) for row in rows}
    assert len(splits) == 8 and sum(split == "validation" for _, split in splits) == 2


def test_limits_and_intervals_count_across_the_rounds(llama):
    assert run(llama, max_epochs=None, max_steps=1000)[0].trainer.global_step == 3 * 4 * 2  # the paper's 4 epochs
    _, result = run(llama, max_steps=3)
    assert tiny.metric(result.run.folder, "train/learning_rate") == pytest.approx([1e-3, 0.75e-3, 0.25e-3])
    assert len(result.run.all_pairs()) == 2
    assert list(run(llama, VALIDATED, val_check_interval=3)[1].run.step_results()) == [3, 6]


def test_max_time_covers_the_whole_run(llama, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("lightning.pytorch.callbacks.timer.time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    tick = LambdaCallback(on_train_batch_start=lambda *_: clock.append(clock.pop() + 1))
    assert run(llama, callbacks=[tick, Timer(timedelta(seconds=2.5))])[0].trainer.global_step == 3


def test_an_own_optimizer_scheduler_and_metrics_last_the_whole_run(llama):
    class Own(CGPOModule):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.5)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

        def training_step(self, step, batch_idx):
            self.log("mine", float(self.global_step))
            return super().training_step(step, batch_idx)

        def on_validation_epoch_end(self):
            self.log("checked", float(self.global_step))

    folder = run(llama, VALIDATED, kind=Own)[1].run.folder
    assert tiny.metric(folder, "train/learning_rate") == [0.5, 0.5, 0.25, 0.25, 0.125, 0.125]
    assert (tiny.metric(folder, "mine"), tiny.metric(folder, "checked")) == ([0, 1, 2, 3, 4, 5], [2, 4, 6])


def test_a_scheduler_that_needs_the_number_of_steps_asks_for_max_steps(llama):
    class Cycling(CGPOModule):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    with pytest.raises(CGPOError, match=r"For OneCycleLR, set trainer\.max_steps"):
        run(llama, kind=Cycling)
    assert run(llama, kind=Cycling, max_steps=5)[0].trainer.global_step == 5


def test_a_run_that_stopped_early_stays_finished(llama):
    def stopped():
        stop = EarlyStopping("val/accuracy", mode="max", patience=1, min_delta=2)
        return run(llama, VALIDATED, callbacks=[stop], ckpt_path="last")

    module, result = stopped()
    result.run.report.unlink()  # as if it had been killed before the end
    assert module.trainer.global_step == stopped()[0].trainer.global_step == 4 and stopped()[1].finished_before


def signal_at_call(monkeypatch, owner, name, call, number=signal.SIGTERM):
    """The signal comes in that call of the function, which swallows whatever it raises."""
    calls, function = itertools.count(1), getattr(owner, name)

    def signalling(*arguments, **options):
        with contextlib.suppress(BaseException):
            if next(calls) == call:
                signal.raise_signal(number)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, signalling)


def assert_resumes_as_unbroken(llama, data, saved, callbacks=list):
    assert max(Path("runs").glob("*/checkpoints/*")).name == f"step-{saved}.ckpt"
    resumed = run(llama, data, callbacks=callbacks(), ckpt_path="last")[1].run
    unbroken = run(llama, data, callbacks=callbacks(), default_root_dir="unbroken")[1].run
    assert tiny.relative_error(tiny.saved_weights(resumed.model), tiny.saved_weights(unbroken.model)) == 0
    for column in ("step", "train/loss", "val/accuracy"):
        assert tiny.metric(resumed.folder, column) == tiny.metric(unbroken.folder, column)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_a_checkpoint_is_written_stops_the_run(llama, monkeypatch, number):
    signal_at_call(monkeypatch, torch.distributed.checkpoint, "save", 1, number)
    with pytest.raises(SystemExit, match=str(128 + number)):
        run(llama)
    assert_resumes_as_unbroken(llama, None, saved=2)


def test_a_signal_that_a_users_code_swallows_stops_the_growing_of_a_round(llama, monkeypatch):
    signal_at_call(monkeypatch, LogitsReward, "score", 2)
    with pytest.raises(Stopped):
        run(llama)
    assert_resumes_as_unbroken(llama, None, saved=2)


@pytest.mark.parametrize("callbacks", [list, lambda: [WeightAveraging()]], ids=["plain", "averaged"])
@pytest.mark.parametrize("step", [2, 6])
def test_a_signal_in_a_validation_saves_at_once_and_the_validation_is_made_up(llama, monkeypatch, step, callbacks):
    signal_at_call(monkeypatch, accuracy, "measure", 1 + step // 2)
    with pytest.raises(SystemExit, match="143"):
        run(llama, VALIDATED, callbacks=callbacks())
    assert not list(Path("runs").glob(f"*/accuracy/step-{step}.jsonl"))
    assert_resumes_as_unbroken(llama, VALIDATED, step, callbacks)


def test_print_config_shows_what_will_run(llama, capsys):
    main(["fit", f"--model.policy={llama}", "--data.problems=arithmetic:8", "--data.reward=ASPRML", "--print_config"])
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["data"]["recipe"], config["data"]["candidates"], config["data"]["rounds"]) == ("Paper", 8, 1)
    assert (config["model"]["learning_rate"], config["trainer"]["max_epochs"]) == (5e-7, 4)
    assert not Path("runs").exists()


def test_an_option_that_the_recipe_does_not_read_is_refused(llama):
    with pytest.raises(CGPOError, match=r"Idle does not read data\.reward"):
        run(llama, {"recipe": Idle("")})


@pytest.mark.parametrize(("kind", "scored"), [(CGPOModule, 2), (IPO, 5)])
def test_the_reference_scores_only_what_the_loss_reads(llama, monkeypatch, kind, scored):
    trees = [{"prefix_ids": [3, n], "branch_ids": [[4, 5]], "branch_labels": [True]} for n in range(3)]
    counts, score = [], TrainableModel.branch_logprobs
    monkeypatch.setattr(TrainableModel, "branch_logprobs", lambda m, i: counts.append(len(s := score(m, i))) or s)
    module = tiny.fit(llama, [*trees, *tiny.make_pairs(1)], {"nll_weight": 1}, kind=kind, max_steps=1)
    assert sum(counts) == scored and tiny.metric(module, "train/chosen_reward") == pytest.approx([0], abs=1e-5)


def test_the_loss_sees_each_token_and_a_branchs_weight_and_score(llama):
    row = {"prefix_ids": [3, 4], "branch_ids": [[5, 6, 7], [8]], "branch_labels": [True, True]}
    seen, plain = [], tiny.plain_model(llama)

    class Watching(CGPOModule):
        def loss(self, branches):
            seen.append(branches)
            return super().loss(branches)

    rows = [row | {"branch_weights": [3, 0], "branch_scores": [0.5, 0.25]}]
    module = tiny.fit(llama, rows, {"nll_weight": 1}, kind=Watching, max_steps=1)
    tokens = [tiny.plain_logprob(plain, [3, 4, 5, 6][:n], [n + 3]).item() for n in (2, 3, 4)]
    expected = torch.tensor([tokens, [tiny.plain_logprob(plain, [3, 4], [8]).item(), 0, 0]])
    torch.testing.assert_close(seen[0].token_logprobs, expected, atol=1e-4, rtol=0)
    assert (seen[0].weight.tolist(), seen[0].score.tolist()) == ([3, 0], [0.5, 0.25])
    assert tiny.metric(module, "train/loss") == pytest.approx([-sum(tokens) / 2], abs=1e-4)
    with pytest.raises(CGPOError, match="one finite number for each branch"):
        tiny.fit(llama, [row | {"branch_weights": [1]}], max_steps=1)


@dataclass(frozen=True)
class Chain(Recipe):
    """Each response forks the one before it, a token later, at the runner-up."""

    budget: int | None = None

    def explorer(self, prompt):
        response = yield Start()
        for _ in range(3):
            if response.alternatives:
                response = yield Start([*response.ids[: response.given], list(response.alternatives[0])[1]])

    def grow(self, tools):
        explored = tools.explore(self.explorer, tools.prompts, budget=self.budget, temperature=0, alternatives=2)
        for prompt, responses in filter(lambda found: found[1], explored):
            yield tools.tree(prompt, {tuple(response.ids): True for response in responses})


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
@torch.no_grad()
def test_a_recipe_can_fork_a_fork(models, kind):
    data = CGPODataModule(models(kind), problems=tiny.make_problems(5), recipe=Chain(), max_new_tokens=20)
    data.build("rows.jsonl", dtype=torch.float32)
    model, rows = tiny.plain_model(models(kind)), tiny.read_jsonl("rows.jsonl")
    for row in rows:
        for forked, ids in enumerate(row["branch_ids"]):
            logits = model(torch.tensor([row["prefix_ids"] + ids])).logits[0, len(row["prefix_ids"]) - 1 : -1]
            assert ids == [ranked[int(n < forked)] for n, ranked in enumerate(logits.topk(2).indices.tolist())]
    assert max(len(row["branch_ids"]) for row in rows) == 4


@pytest.mark.parametrize("budget", [60, 150, 400])
def test_exploring_never_overruns_its_budget(llama, budget):
    data = CGPODataModule(llama, problems=tiny.make_problems(20), recipe=Chain(budget), max_new_tokens=20)
    assert data.build("rows.jsonl").generated_tokens == budget
