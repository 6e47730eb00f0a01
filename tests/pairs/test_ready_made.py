import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch

from cgpo_lightning import CGPODataModule, CGPOError
from cgpo_lightning.rewards import LogitsReward

TOKENIZER = tiny.make_tokenizer()


def convert(folder, rows, **options):
    data = CGPODataModule(folder, pairs=tiny.write_jsonl("in.jsonl", rows), **options)
    return data.build("out.jsonl", dtype=torch.float32), tiny.read_jsonl("out.jsonl")


def texts(pair):
    return [TOKENIZER.decode(pair[f"{part}_ids"]) for part in ("prefix", "chosen", "rejected")]


def test_ids_reach_the_model_as_they_are_though_their_text_encodes_otherwise(llama):
    # A prompt must not tokenize differently once its answer is joined on.
    letters = [TOKENIZER.convert_tokens_to_ids(letter) for letter in "apples"]
    pair = {"prefix_ids": letters[:3], "chosen_ids": letters[3:], "rejected_ids": letters[4:]}
    assert TOKENIZER.encode("apples", add_special_tokens=False) != letters
    module = tiny.fit(llama, [pair | {"prompt": "app", "chosen": "les", "rejected": "es"}], max_steps=1)
    expected = tiny.plain_logprobs(tiny.plain_model(llama), [pair])[0].tolist()
    assert [tiny.metric(module, f"train/{side}_logprob")[0] for side in ("chosen", "rejected")] == pytest.approx(
        expected, abs=1e-4
    )


def test_plain_text_gets_no_template_and_no_eos_and_a_merged_token_goes_to_the_branch(llama):
    # A prompt must not tokenize differently once its answer is joined on; a branch must not get an EOS that it never
    # had.
    [pair] = convert(llama, [{"prompt": "Ada has ", "chosen": "more apples", "rejected": "more sum"}])[1]
    assert texts(pair) == ["<s>Ada has", " more apples", " more sum"]


@pytest.mark.parametrize("implicit", [False, True])
def test_chat_messages_end_with_one_closing_token(llama, implicit):
    user = [{"role": "user", "content": "Why?"}]
    row = {
        side: user * implicit + [{"role": "assistant", "content": text}]
        for side, text in (("chosen", "1"), ("rejected", "7"))
    }
    [pair] = convert(llama, [row if implicit else row | {"prompt": user}])[1]
    prefix, chosen, rejected = texts(pair)
    assert [prefix + chosen, prefix + rejected] == [f"<s>user: Why?<|end|>\nassistant: {text}<|end|>" for text in "17"]


@pytest.mark.parametrize(("branches", "column"), [("step", "chosen"), ("full", "full_chosen")])
def test_step_dpo_rows_use_its_training_template_and_no_eos(llama, branches, column):
    for row, pair in zip(
        tiny.STEP_DPO, convert(llama, tiny.STEP_DPO, template="alpaca", branches=branches)[1], strict=True
    ):
        prefix, chosen, _ = texts(pair)
        assert prefix.endswith(f"{row['prompt']}\n\n### Response:\n{row['initial_reason_steps']}")
        assert prefix.count("step by step") == 1 and chosen == row[column]


@torch.no_grad()
def test_recut_pairs_follow_the_policys_own_confidence(llama):
    model, whole = tiny.plain_model(llama), convert(llama, tiny.STEP_DPO, template="alpaca")[1]
    summary, cut = convert(llama, tiny.STEP_DPO, template="alpaca", branches="recut", stop_quantile=0.2, shard_size=4)

    def confidences(before, ids):
        logits = model(torch.tensor([before + ids])).logits[0, len(before) - 1 : -1]
        return (logits / 0.7).softmax(-1)[range(len(ids)), ids].numpy()

    steps = [confidences(p["prefix_ids"][: p["prompt_length"]], p["prefix_ids"][p["prompt_length"] :]) for p in whole]
    sides = [{side: confidences(p["prefix_ids"], p[side]) for side in ("chosen_ids", "rejected_ids")} for p in whole]
    threshold = np.quantile(np.concatenate([*steps, *(values for both in sides for values in both.values())]), 0.2)
    assert summary.threshold == pytest.approx(threshold, rel=1e-3)
    expected = []
    for pair, step, both in zip(whole, steps, sides, strict=True):
        branches = [pair[side][: 1 + np.argmax(np.r_[values[1:], 0] < threshold)] for side, values in both.items()]
        if branches[0] != branches[1]:
            expected.append([pair["prefix_ids"][: pair["prompt_length"] + step.argmin()], *branches])
    assert [[pair[f"{part}_ids"] for part in ("prefix", "chosen", "rejected")] for pair in cut] == expected
    assert summary.dropped.get("with identical branches", 0) == 6 - len(expected)


def test_unusable_pairs_are_dropped_with_a_count_and_none_left_is_an_error(llama):
    # Truncation must not leave an empty branch.
    [good] = tiny.make_pairs(1)
    bad = [good | {"prefix_ids": [5] * 512}, good | {"chosen_ids": []}, good | {"chosen_ids": good["rejected_ids"]}]
    summary, pairs = convert(llama, [*bad, good])
    assert len(pairs) == 1
    assert summary.dropped == {"over-long": 1, "with an empty branch": 1, "with identical branches": 1}
    with pytest.raises(CGPOError, match="No pairs are left"):
        convert(llama, bad)


def test_a_built_file_survives_a_round_trip_through_both_formats(llama):
    CGPODataModule(llama, problems="arithmetic:5", reward=LogitsReward(), max_new_tokens=8).build("a.parquet")
    CGPODataModule(llama, pairs="a.parquet").build("b.jsonl")
    CGPODataModule(llama, pairs="b.jsonl").build("c.parquet")
    assert pq.read_table("a.parquet").to_pylist() == pq.read_table("c.parquet").to_pylist()
