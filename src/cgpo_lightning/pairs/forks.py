"""The second stage: where each response is forked, the candidate tokens there, and a reward for each of them."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from cgpo_lightning import method
from cgpo_lightning.errors import require
from cgpo_lightning.pairs.samples import teacher_force
from cgpo_lightning.rewards import Fork, Reward
from cgpo_lightning.sampling.draw import softmax, top_tokens
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.shards import Advance

_FORKS_PER_CALL = 256


def fork_positions(rule: method.ForkRule | None, confidences: list[float], where: str) -> list[int]:
    """What the rule picks for one response, checked and in order."""
    picked = np.ravel((rule or method.least_confident)(confidences)).tolist()
    require(
        all(type(position) is int and 0 <= position < len(confidences) for position in picked),
        f"{where}: the fork rule gave {picked}. It must give whole numbers from 0 to {len(confidences) - 1} here.",
    )
    return sorted(set(picked))


@torch.no_grad()
def find_candidates(responder: Responder, prefixes: list[list[int]], temperature: float, count: int) -> pa.Table:
    """The most probable tokens after each prefix, from one forward pass."""
    found = {}
    for index, _, states in teacher_force(responder.model, prefixes, [[0]] * len(prefixes), temperature):
        [found[index]] = top_tokens(softmax(responder.model.head.logits(states), temperature), count)
    ids, probabilities = zip(*(found[index] for index in range(len(prefixes))), strict=True)
    return pa.table({"candidate_ids": ids, "candidate_probabilities": probabilities})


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
