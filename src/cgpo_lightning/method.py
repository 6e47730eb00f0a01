"""The rules of CGPO: where to fork, which branches to keep, where a branch ends, and the loss.

Each is a pure function and stands only here. The cache is keyed by what these rules return, so an edit takes effect
on the next build.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

ForkRule = Callable[[list[float]], int | Sequence[int]]
"""Takes the confidence of each token of a response, and returns the position to fork at, or any number of them."""


def least_confident(confidences: Sequence[float]) -> int:
    """Eq. 4: fork at the least confident token, the earliest on a tie."""
    return int(np.argmin(confidences))


def best_and_worst(rewards: Sequence[float]) -> tuple[int, int] | None:
    """The candidates that start the chosen and the rejected branch, or None if all rewards are equal.

    Candidates come most probable first, so a tie goes to the more probable one.
    """
    best, worst = int(np.argmax(rewards)), int(np.argmin(rewards))
    return None if best == worst else (best, worst)


def preferred_rollout(right: Sequence[bool]) -> tuple[int, int] | None:
    """For the recipe Verified: the chosen and the rejected candidate, from the verdicts on their greedy rollouts.

    Candidates come most probable first. A greedy rollout involves no chance, so
    candidates of equal worth give no pair. Nor is there one where the model favours a right candidate already.
    """
    return (right.index(True), 0) if True in right and not right[0] else None


def step_length(confidences: Sequence[float], threshold: float) -> int:
    """Eq. 3: a branch ends before its first token under the threshold. Its own first token is exempt."""
    return next((i for i, value in enumerate(confidences) if i and value < threshold), len(confidences))


@dataclass(frozen=True, kw_only=True)
class Branches:
    """Scored branches off some prefixes. Each tensor holds one value for each branch, in no promised order."""

    logprob: Tensor
    """The policy's fp32 log-probability of the branch, summed over its tokens. It carries the gradient."""
    reference: Tensor
    """The same under the frozen reference, or NaN where the module says that its loss does not read it."""
    length: Tensor
    """The number of tokens."""
    label: Tensor
    """True for a chosen branch, and False for a rejected one."""
    prefix: Tensor
    """Which prefix the branch continues, counted from 0."""
    prefix_count: int
    pair_indices: Tensor  # (2, pairs)
    token_logprobs: Tensor = field(default_factory=lambda: torch.zeros(()))
    """(branches, tokens) The terms of `logprob`, with 0 past a branch's end."""
    weight: Tensor = field(default_factory=lambda: torch.ones(()))
    """What the built-in losses multiply the branch's term by. It is 1 unless the row gives one."""
    score: Tensor = field(default_factory=lambda: torch.zeros(()))
    """How good the branch is. Unless the row gives one, it is 1 for a chosen branch and 0 for a rejected one."""

    @property
    def log_ratio(self) -> Tensor:
        return self.logprob - self.reference

    def pairs(self) -> tuple[Branches, Branches]:
        """The chosen and the rejected side of every pair. Each chosen branch meets each rejected one of its prefix."""
        names = ("logprob", "reference", "length", "label", "prefix", "token_logprobs", "weight", "score")
        columns = {name: values for name in names if (values := getattr(self, name)).ndim}
        chosen, rejected = (replace(self, **{n: v[side] for n, v in columns.items()}) for side in self.pair_indices)
        return chosen, rejected

    def mean_by_prefix(self, values: Tensor, where: Tensor | None = None) -> Tensor:  # -> (prefix_count,)
        """Average `values` over each prefix's branches, or over those that `where` marks. With none, the mean is 0."""
        weights = torch.ones_like(values) if where is None else where.to(values.dtype)
        zeros = values.new_zeros(self.prefix_count)
        return zeros.index_add(0, self.prefix, values * weights) / zeros.index_add(0, self.prefix, weights).clamp(min=1)


def preference_loss(branches: Branches, *, beta: float, label_smoothing: float = 0.0) -> Tensor:  # -> (prefix_count,)
    """Eq. 8 to 13: the DPO loss of each prefix."""
    chosen, rejected = branches.pairs()
    margin = beta * (chosen.log_ratio - rejected.log_ratio)
    losses = -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)
    return chosen.mean_by_prefix(losses * chosen.weight * rejected.weight)


def likelihood_loss(branches: Branches) -> Tensor:  # -> (prefix_count,)
    """The negative log-likelihood per token of each prefix's chosen branches. It is not part of the paper's loss."""
    return branches.mean_by_prefix(-branches.weight * branches.logprob / branches.length, where=branches.label)
