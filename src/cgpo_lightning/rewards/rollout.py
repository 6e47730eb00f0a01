"""A reward that needs only the answers: play each candidate out, and see how often it ends well."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from cgpo_lightning.errors import require
from cgpo_lightning.grading import Grader, can_be_right, require_gradable
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.rewards.interface import Fork, Reward, Scores
from cgpo_lightning.rewards.playing import Trial, continue_forks, scored
from cgpo_lightning.sampling.interface import Completion, Decoding, usage_of
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.cache import derive_seed


@dataclass
class RolloutReward(Reward):
    """A candidate's score is the mean score of its rollouts: with known answers or tests, the share that is right."""

    rollouts: int = 4
    """Responses sampled to the end from each candidate. More of them rank better, and cost in proportion."""

    uses_policy = True

    def __post_init__(self) -> None:
        require(self.rollouts >= 1, f"data.reward.rollouts={self.rollouts} scores nothing; use 1 or more.")

    def check(self, problems: Sequence[Problem]) -> None:
        require_gradable(problems, "RolloutReward")

    def score(self, forks: Sequence[Fork]) -> list[Scores]:
        responder, found = forks[0].responder, {}
        for index, scores, usage in self.play(responder, enumerate(forks)):
            found[index] = scores
            responder.usage.update(usage)
        return [found[index] for index in range(len(forks))]

    def play(
        self, responder: Responder, forks: Iterable[tuple[int, Fork]], cache_dir: str | None = None
    ) -> Iterator[tuple[int, list[float], Counter[str]]]:
        """Each fork's index, its scores and what was generated for it, in the order in which the forks finish."""
        waiting = iter(forks)
        if not (first := next(waiting, None)):
            return
        decoding = Decoding(stop_ids=responder.stop_ids, temperature=first[1].temperature, confidences=False)
        planned = ((index, fork, self._trials(fork)) for index, fork in chain([first], waiting))
        self._grader.cache_dir = cache_dir
        for index, fork, rollouts, found in scored(continue_forks(responder, planned, decoding), self._grader, _text):
            scores = np.array(found, dtype=float).reshape(-1, self.rollouts)  # no verdict becomes NaN
            require(
                not np.isnan(scores).all(1).any(),
                f"{fork.problem.where}: the checker gave no verdict on any rollout of a candidate. Run again once it "
                "can judge them; its verdicts so far are kept.",
            )
            yield index, np.nanmean(scores, 1).tolist(), usage_of(rollouts)

    def _trials(self, fork: Fork) -> list[Trial]:
        candidates = enumerate(fork.candidate_ids)
        return [(place, derive_seed(fork.seed, token, n)) for place, token in candidates for n in range(self.rollouts)]

    @cached_property
    def _grader(self) -> Grader:
        return Grader()

    def release(self) -> None:
        if grader := vars(self).pop("_grader", None):
            grader.close()


def _text(fork: Fork, rollout: Completion) -> str:
    """What is graded. It is empty, and so wrong, if the rollout was cut off before it marked an answer."""
    text = fork.responder.response_text(fork.prompt_ids, fork.response_ids + rollout.ids)
    return text if can_be_right(text, fork.problem.gold, cut_off=rollout.finish == "length") else ""
