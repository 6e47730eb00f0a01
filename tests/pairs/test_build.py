import importlib
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from plugins import ByToken

from cgpo_lightning import CGPODataModule, CGPOError
from cgpo_lightning.rewards import LogitsReward, Reward
from cgpo_lightning.sampling.draw import draw
from cgpo_lightning.sampling.interface import Decoding
from cgpo_lightning.storage.cache import derive_seed

OPTIONS = {"max_new_tokens": 24, "stop_quantile": 0.1, "shard_size": 8}


def build(folder, problems=None, **options):
    """The summary, the pairs and the sampled responses."""
    problems = tiny.write_jsonl("problems.jsonl", problems or tiny.make_problems(20))
    data = CGPODataModule(folder, **{"problems": problems, "reward": ByToken()} | OPTIONS | options)
    summary = data.build("pairs.jsonl", "responses.jsonl", dtype=torch.float32)
    return summary, tiny.read_jsonl("pairs.jsonl"), tiny.read_jsonl("responses.jsonl")


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
@torch.no_grad()
def test_pairs_obey_the_method_when_recomputed_with_a_plain_forward_pass(models, kind):
    # A branch must not get an EOS that it never had.
    summary, pairs, responses = build(models(kind), tiny.make_problems(40))
    model, tokenizer = tiny.plain_model(models(kind)), tiny.make_tokenizer()

    def logits(ids):
        return model(torch.tensor([ids])).logits[0]

    def confidences(prompt, ids):
        return (logits(prompt + ids)[len(prompt) - 1 : -1] / 0.7).softmax(-1)[range(len(ids)), ids]

    def prompt(row):
        return tokenizer.encode(f"user: {row['question']}<|end|>\nassistant: ")

    threshold = np.quantile(torch.cat([confidences(prompt(row), row["response_ids"]) for row in responses]), 0.1)
    assert summary.threshold == pytest.approx(threshold, rel=1e-3)
    assert summary.kept + sum(summary.dropped.values()) == summary.responses == 40
    assert summary.cut_off == sum(row["response_ids"][-1] not in tiny.STOP_IDS for row in responses) > 0

    endings = set()
    for pair in pairs:
        fork = confidences(prompt(pair), pair["response_ids"]).argmin().item()
        assert pair["prefix_ids"] == prompt(pair) + pair["response_ids"][:fork]
        candidates = logits(pair["prefix_ids"])[-1].topk(8).indices.tolist()
        assert pair["candidate_ids"] == candidates
        for side, pick in (("chosen", max), ("rejected", min)):
            branch = [pick(candidates, key=lambda token: token % 3)]
            seed = derive_seed(derive_seed(42, pair["problem_id"], 0, 0, "fork"), "branch", side)
            while not (
                ending := "eos" if branch[-1] in tiny.STOP_IDS else "length" if fork + len(branch) == 24 else None
            ):
                counters = torch.tensor([seed]), torch.tensor([len(branch) - 1])
                last = logits(pair["prefix_ids"] + branch)[-1:]
                token, confidence = draw(last, *counters, Decoding(stop_ids=frozenset(), temperature=0.7))
                if confidence < summary.threshold:
                    break
                branch.append(token.item())
            assert pair[f"{side}_ids"] == branch
            endings.add(ending)
        assert "".join(pair["response_tokens"]).replace("\ufffd", "") == tokenizer.decode(pair["response_ids"]).replace(
            "\ufffd", ""
        )
    assert endings == {"eos", "length", None}


@pytest.mark.parametrize(
    ("change", "rebuilt"),
    [
        ({"pairs_per_step": 3, "validation_fraction": 0.5}, []),
        ({"stop_quantile": 0.3}, ["branches"]),
        ({"branches": "full"}, ["branches"]),
        ({"reward": LogitsReward()}, ["forks", "branches"]),
        ({"candidates": 4}, ["forks", "branches"]),
        ({"problems": [row | {"answer": "0"} for row in tiny.make_problems(20)]}, ["forks", "branches"]),
        ({"temperature": 1.0}, ["samples", "forks", "branches"]),
        ({"seed": 1}, ["samples", "forks", "branches"]),
        ({"template": "alpaca"}, ["samples", "forks", "branches"]),
    ],
)
def test_a_change_rebuilds_only_the_stages_that_depend_on_it(llama, change, rebuilt):
    build(llama)
    assert [stage for stage, rows in build(llama, **change)[0].computed.items() if rows] == rebuilt


def test_samples_that_were_made_again_differently_do_not_get_the_old_rewards(llama):
    build(llama)
    shard = next(Path("cache").glob("*/samples-*/*.parquet"))
    rows = (table := pq.read_table(shard)).to_pylist()
    rows[0]["candidate_ids"].reverse()
    pq.write_table(table.from_pylist(rows, table.schema), shard)
    summary, pairs, _ = build(llama)
    assert summary.computed["forks"] == 20
    assert all(pair["candidate_rewards"] == [token % 3 for token in pair["candidate_ids"]] for pair in pairs)


def test_editing_a_rewards_source_rebuilds_the_forks(llama, monkeypatch):
    monkeypatch.syspath_prepend(".")
    source = (
        "from cgpo_lightning.rewards import *\nclass Own(Reward):\n  def score(_, forks): return [%s for f in forks]"
    )
    firsts = []
    for scores in ("f.candidate_ids", "[-i for i in f.candidate_ids]"):
        Path("own_reward.py").write_text(source % scores)
        sys.modules.pop("own_reward", None)
        importlib.invalidate_caches()
        summary, pairs, _ = build(llama, reward=importlib.import_module("own_reward").Own())
        firsts.append([(pair["chosen_ids"][0], pair["rejected_ids"][0]) for pair in pairs])
    assert summary.computed == {"samples": 0, "forks": 20, "branches": 20}
    assert firsts[0] == [first[::-1] for first in firsts[1]]


def test_editing_the_choice_of_branches_rebuilds_them(llama, monkeypatch):
    build(llama)
    monkeypatch.setattr("cgpo_lightning.method.best_and_worst", lambda rewards: (3, 1))
    summary, pairs, _ = build(llama)
    assert summary.computed == {"samples": 0, "forks": 0, "branches": 20}
    assert all([p["chosen_ids"][0], p["rejected_ids"][0]] == p["candidate_ids"][3:0:-2] for p in pairs)


@pytest.mark.parametrize(
    ("picked", "message"), [(99, "line 1: the fork rule gave .99"), (0.5, "whole"), ([], "20 with no place")]
)
def test_a_fork_rule_must_name_positions(llama, picked, message):
    with pytest.raises(CGPOError, match=message):
        build(llama, fork_rule=lambda confidences: picked)


def test_repeated_rows_and_samples_differ_and_other_rows_do_not_matter(llama):
    problems = tiny.make_problems(3)
    responses = build(llama, problems + problems[:1], samples_per_problem=2)[2]
    assert len({tuple(row["response_ids"]) for row in responses}) == 8
    assert build(llama, problems[2:], reward=LogitsReward())[2][0] == responses[4]


def test_full_branches_are_whole_responses_off_the_same_forks(llama):
    for step, full in zip(build(llama)[1], build(llama, branches="full")[1], strict=True):
        assert len(full["prefix_ids"]) == full["prompt_length"]
        for side in ("chosen_ids", "rejected_ids"):
            short, long = step["prefix_ids"] + step[side], full["prefix_ids"] + full[side]
            assert long[: len(short)] == short
            assert long[-1] in tiny.STOP_IDS or len(full[side]) == 24
    assert CGPODataModule(llama, pairs="pairs.jsonl", branches="full").build("again.jsonl").dropped == {}


@pytest.mark.parametrize("problems", [None, "problems.jsonl"])
def test_our_own_samples_fed_back_give_the_same_threshold_and_pairs(llama, problems):
    summary, pairs, responses = build(llama, samples_per_problem=2)
    options = OPTIONS | {"samples": tiny.write_jsonl("given.jsonl", responses), "samples_per_problem": 2}
    again = CGPODataModule(llama, problems=problems, reward=ByToken(), **options).build(
        "again.jsonl", dtype=torch.float32
    )
    assert again.threshold == pytest.approx(summary.threshold, rel=1e-4) and again.computed["samples"] == 40
    for ours, fed in zip(pairs, tiny.read_jsonl("again.jsonl"), strict=True):
        assert all(ours[key] == fed[key] for key in ("prefix_ids", "candidate_ids", "chosen_ids", "rejected_ids"))


def test_samples_as_text_get_an_eos_only_if_the_engine_stopped(llama):
    rows = [{"question": "Why?", "response": "the sum", "finish_reason": reason} for reason in ("stop", "length")]
    samples = tiny.write_jsonl("given.jsonl", [*rows, {"question": "Why?", "response": ""}])
    summary, pairs, _ = build(llama, [{"question": "Why?"}], samples=samples, reward=LogitsReward())
    assert ["".join(pair["response_tokens"]) for pair in pairs] == ["the sum<|end|>", "the sum"]
    assert (summary.cut_off, summary.dropped) == (1, {"with an empty response": 1})


def test_over_long_and_held_out_problems_are_left_out_and_counted(llama):
    problems = [*tiny.make_problems(5), {"question": "x " * 600}]
    held_out = tiny.write_jsonl("held.jsonl", problems[3:5])
    summary, pairs, _ = build(llama, problems, reward=LogitsReward(), validation_problems=held_out)
    assert summary.dropped == {"over-long": 1, "held out for validation or testing": 2}
    assert [pair["question"] for pair in pairs] == [problem["question"] for problem in problems[:3]]


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ([1.0] * 8, "No pairs are left .*20 with equal rewards"),
        ([np.nan] * 8, "line 1: .*finite"),
        ([1, 2], "each candidate"),
    ],
)
def test_useless_rewards_are_an_error(llama, scores, message):
    class Fixed(Reward):
        def score(self, forks):
            return [scores] * len(forks)

    with pytest.raises(CGPOError, match=message):
        build(llama, reward=Fixed())
    assert not Path("pairs.jsonl").exists()


def start_build(folder, output, *more, **env):
    options = ["--data.problems=arithmetic:24", "--data.reward=plugins.Scripted", "--data.shard_size=4"]
    options += [f"--model.policy={folder}", "--data.max_new_tokens=12", "--trainer.precision=32-true"]
    return tiny.start("-m", "cgpo_lightning", "build", *options, f"--output={output}", *more, env=env)


def calls():
    lines = [line.split() for line in Path("calls.txt").read_text().splitlines()]
    Path("calls.txt").unlink()
    return [process for process, _ in lines], [shard for _, shard in lines]


def test_killed_concurrent_and_multi_rank_builds_all_end_with_the_same_pairs(llama):
    tiny.finish(start_build(llama, "resumed.jsonl", KILL_AT_CALL="4"), code=-signal.SIGKILL)
    finished = calls()[1][:3]
    assert "12 forks, 24 branches" in tiny.finish(start_build(llama, "resumed.jsonl"))
    assert not set(finished) & set(calls()[1])

    shutil.rmtree("cache")
    for process in [start_build(llama, f"{name}.jsonl", SLEEP="1") for name in ("a", "b")]:
        tiny.finish(process)
    assert len(set(shards := calls()[1])) == len(shards) == 6

    shutil.rmtree("cache")
    tiny.finish(start_build(llama, "ranks.jsonl", "--trainer.devices=2", SLEEP="0.5"))
    processes, shards = calls()
    assert (len(set(processes)), len(shards)) == (2, 6)
    assert Path("a.jsonl").read_text() == Path("b.jsonl").read_text()
    for name in ("resumed", "ranks"):
        tiny.assert_same_rows(tiny.read_jsonl(f"{name}.jsonl"), tiny.read_jsonl("a.jsonl"))
