import pytest
import tiny
import torch

from cgpo_lightning import CGPODataModule
from cgpo_lightning.rewards import TeacherReward


@pytest.mark.parametrize("same_vocabulary", [True, False])
@torch.no_grad()
def test_candidates_differ_in_score_as_in_the_teachers_log_probability(llama, same_vocabulary):
    folder = tiny.save_model("teacher", seed=1)
    tokenizer = tiny.make_tokenizer(**{} if same_vocabulary else {"text": "Another text makes other merges, so far"})
    tokenizer.save_pretrained(folder)
    data = CGPODataModule(llama, problems=tiny.make_problems(6), reward=TeacherReward(model=folder), max_new_tokens=8)
    data.build("pairs.jsonl", dtype=torch.float32)
    teacher, policy = tiny.plain_model(folder), data.corpus.responder(tiny.FP32)
    tokenizer = data.corpus.options.reward.source.tokenizer
    for pair in tiny.read_jsonl("pairs.jsonl"):
        prompt, response = pair["prefix_ids"][: pair["prompt_length"]], pair["prefix_ids"][pair["prompt_length"] :]
        expected = []
        for token in pair["candidate_ids"]:
            text = policy.text(prompt) + policy.continuation_text(prompt, [*response, token])
            ids = tokenizer.encode(text, add_special_tokens=False) + [tiny.END_OF_TURN] * (token in tiny.STOP_IDS)
            ids = [*pair["prefix_ids"], token] if same_vocabulary else ids
            expected.append(tiny.plain_logprob(teacher, ids[:1], ids[1:]).item())
        gaps = [[score - scores[0] for score in scores] for scores in (pair["candidate_rewards"], expected)]
        assert gaps[0] == pytest.approx(gaps[1], abs=2e-3)
