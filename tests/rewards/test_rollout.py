from types import SimpleNamespace

import pytest
import tiny

from cgpo_lightning import CGPOError
from cgpo_lightning.models.source import ModelSource
from cgpo_lightning.problems.checker import CheckedRow
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.rewards import Fork, RolloutReward
from cgpo_lightning.sampling.interface import Completion
from cgpo_lightning.sampling.responder import Responder


def make_fork(responder, gold, response, candidates, tokens_left=6):
    def encode(text):
        return responder.tokenizer.encode(text, add_special_tokens=False)

    ids = {"prompt_ids": encode("Ada has apples."), "response_ids": encode(response)}
    ids["candidate_ids"] = [token for text in candidates for token in encode(text)]
    return Fork(
        problem=Problem("Q", gold),
        **ids,
        candidate_probabilities=[],
        responder=responder,
        temperature=1,
        tokens_left=tokens_left,
        seed=0,
    )


def test_a_score_is_the_share_of_rollouts_that_reach_the_answer(llama):
    responder = Responder(ModelSource(llama), None, tiny.FP32)
    two, three = responder.tokenizer.convert_tokens_to_ids(["2", "3"])

    def stream(keyed, _):
        keys, requests = zip(*keyed, strict=True)
        assert len({request.seed for request in requests}) == len(requests) == 8  # none for the EOS
        return [(key, Completion([two if n % 4 else three, tiny.EOS], [], "eos")) for n, key in enumerate(keys)]

    responder.sampler = SimpleNamespace(stream=stream, slots=1)
    reward = RolloutReward(rollouts=4)
    forks = [make_fork(responder, {"answer": "412"}, "The answer is 4", ["1", "5", "</s>"])]
    forks.append(make_fork(responder, {"answer": "4"}, "The answer is 4", ["1", ".", "</s>"], tokens_left=0))
    assert reward.score(forks) == [[0.75, 0, 0], [0, 1, 1]]
    reward.release()


def test_a_checkers_scores_are_averaged_and_an_outage_is_no_score(llama):
    responder = Responder(ModelSource(llama), None, tiny.FP32)

    def scores(checker):
        return RolloutReward().score([make_fork(responder, CheckedRow(checker, {}, ""), "4", "12", tokens_left=0)])

    assert scores(lambda response, _: int(response) / 100) == [[0.41, 0.42]]
    with pytest.raises(CGPOError, match="no verdict on any rollout"):
        scores(lambda response, _: response == "41" or None)


def test_a_forks_rollouts_share_one_prefill(llama):
    responder, sizes = Responder(ModelSource(llama), None, tiny.FP32, slots=2), []
    fork = make_fork(responder, {"answer": "1"}, " the sum is then", "1234")
    responder.model.hf.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    RolloutReward().score([fork])
    assert 0 <= sizes[0] - len(fork.prompt_ids + fork.response_ids) < 8 and max(sizes[1:]) == 2


def test_a_problem_without_an_answer_is_refused_by_row():
    with pytest.raises(CGPOError, match="line 7 has no answer"):
        RolloutReward().check([Problem("Q", where="line 7")])
