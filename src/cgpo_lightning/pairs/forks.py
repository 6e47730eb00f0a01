"""The second stage: a reward for each candidate."""

import math
from collections.abc import Sequence

import pyarrow as pa

from cgpo_lightning.errors import require
from cgpo_lightning.rewards import Fork, Reward
from cgpo_lightning.storage.shards import Advance

_FORKS_PER_CALL = 256


def score_forks(forks: Sequence[Fork], reward: Reward, advance: Advance) -> pa.Table:
    name, rewards = type(reward).__name__, []
    for start in range(0, len(forks), _FORKS_PER_CALL):
        batch = forks[start : start + _FORKS_PER_CALL]
        scored = list(reward.score(batch))
        require(len(scored) == len(batch), f"{name}.score gave {len(scored)} results for {len(batch)} forks.")
        for fork, scores in zip(batch, scored, strict=True):
            values = None if scores is None else [float(score) for score in scores]
            require(
                values is None or (len(values) == len(fork.candidate_ids) and all(map(math.isfinite, values))),
                f"{fork.problem.where}: {name} gave {values}. It must give one finite score for each candidate.",
            )
            rewards.append(values)
        advance(len(batch))
    return pa.table({"rewards": pa.array(rewards, pa.list_(pa.float64()))})
