"""Rewards rank the candidate tokens at a fork. Subclass `Reward` for your own."""

from cgpo_lightning.rewards.classifier import ClassifierReward
from cgpo_lightning.rewards.interface import Fork, Reward
from cgpo_lightning.rewards.logits import LogitsReward
from cgpo_lightning.rewards.qwen_prm import QwenMathPRM
from cgpo_lightning.rewards.rollout import RolloutReward
from cgpo_lightning.rewards.step_tag import ASPRMD, ASPRML, MathShepherd, StepTagReward
from cgpo_lightning.rewards.teacher import TeacherReward

__all__ = [
    "ASPRMD",
    "ASPRML",
    "ClassifierReward",
    "Fork",
    "LogitsReward",
    "MathShepherd",
    "QwenMathPRM",
    "Reward",
    "RolloutReward",
    "StepTagReward",
    "TeacherReward",
]
