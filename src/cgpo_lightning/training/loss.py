"""The objective, and the learning rate's schedule."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from cgpo_lightning.training.options import ModelOptions

PAIR_METRICS = (
    "loss",
    "chosen_reward",
    "rejected_reward",
    "chosen_logprob",
    "rejected_logprob",
    "margin",
    "preference_accuracy",
)


def pair_metrics(logprobs: Tensor, reference: Tensor, chosen_lengths: Tensor, options: ModelOptions) -> Tensor:
    """(B, 2), (B, 2), (B,) -> (B, len(PAIR_METRICS)), unreduced. Column 0 is the chosen branch, and the loss."""
    rewards = options.beta * (logprobs - reference)
    margin = rewards[:, 0] - rewards[:, 1]  # β Δ of Eq. 8
    smoothing = options.label_smoothing
    loss = -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)
    loss = loss - options.nll_weight * logprobs[:, 0] / chosen_lengths
    return torch.column_stack([loss, rewards, logprobs, margin, margin > 0])


def learning_rate(step: int, total_steps: int, options: ModelOptions) -> float:
    """The rate of the step that follows `step` finished ones. Being a function of the step, it has no state to save."""
    warmup = min(math.ceil(round(options.warmup_ratio * total_steps, 6)), total_steps - 1)
    if step < warmup:
        return options.learning_rate * step / warmup
    if options.schedule == "constant":
        return options.learning_rate
    return options.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (total_steps - warmup))) / 2
