"""A reward that needs only the answers: play each candidate out, and see how often it ends well."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from tqdm.auto import tqdm

from cgpo_lightning.errors import require
from cgpo_lightning.grading import Grader, can_be_right, require_gradable
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.rewards.interface import Fork, Reward, Scores
from cgpo_lightning.sampling.interface import Decoding, Request
from cgpo_lightning.storage.cache import derive_seed


@dataclass
class RolloutReward(Reward):
    """A candidate's score is the share of its rollouts that reach the known answer, or pass the problem's tests."""

    rollouts: int = 4
    """Responses sampled to the end from each candidate. More of them rank better, and cost in proportion."""

    uses_policy = True

    def __post_init__(self) -> None:
        require(self.rollouts >= 1, f"data.reward.rollouts={self.rollouts} scores nothing; use 1 or more.")

    def check(self, problems: Sequence[Problem]) -> None:
        require_gradable(problems, "RolloutReward")

    def score(self, forks: Sequence[Fork]) -> list[Scores]:
        responder = forks[0].responder
        trials = [(fork, token, n) for fork in forks for token in fork.candidate_ids for n in range(self.rollouts)]
        requests = {
            index: Request(
                np.array([*fork.prompt_ids, *fork.response_ids, token], dtype=np.int32),
                fork.tokens_left,
                derive_seed(fork.seed, token, n),
                len(fork.response_ids) + 1,
            )
            for index, (fork, token, n) in enumerate(trials)
            if fork.tokens_left > 0 and token not in responder.stop_ids
        }
        decoding = Decoding(stop_ids=responder.stop_ids, temperature=forks[0].temperature)
        with tqdm(desc="rollouts", total=len(requests), leave=False, disable=None) as bar:
            completions = responder.sample(list(requests.values()), decoding, bar.update)
        endings, responses, possible = dict(zip(requests, completions, strict=True)), [], []
        for index, (fork, token, _) in enumerate(trials):
            ids = [*fork.response_ids, token, *(endings[index].ids if index in endings else ())]
            responses.append(responder.response_text(fork.prompt_ids, ids))
            cut_off = endings[index].finish == "length" if index in endings else token not in responder.stop_ids
            possible.append(can_be_right(responses[-1], fork.problem.gold, cut_off=cut_off))
        correct = np.logical_and(self._grader.grade(responses, [fork.problem.gold for fork, _, _ in trials]), possible)
        return correct.reshape(len(forks), -1, self.rollouts).mean(-1).tolist()

    @cached_property
    def _grader(self) -> Grader:
        return Grader()

    def release(self) -> None:
        if grader := vars(self).pop("_grader", None):
            grader.close()
