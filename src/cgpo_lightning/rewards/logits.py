"""Table 3's "Logits": no reward at all."""

from collections.abc import Sequence

from cgpo_lightning.rewards.interface import Fork, Reward, Scores


class LogitsReward(Reward):
    """Prefers the most probable candidate to the least probable. An ablation, which can cost accuracy."""

    def score(self, forks: Sequence[Fork]) -> list[Scores]:
        return [fork.candidate_probabilities for fork in forks]
