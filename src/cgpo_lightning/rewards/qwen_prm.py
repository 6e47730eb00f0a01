"""Qwen2.5-Math-PRM, without its remote code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
lazy from transformers import Qwen2Model, Qwen2PreTrainedModel

from cgpo_lightning.errors import require
from cgpo_lightning.models.backbone import Backbone
from cgpo_lightning.models.source import Placement
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.problems.templates import BOXED
from cgpo_lightning.rewards.interface import Fork
from cgpo_lightning.rewards.model import ModelReward, last_states

_TAG = "<extra_0>"


def process_reward_class() -> Any:
    """The checkpoint's layout. transformers' auto classes would drop its head, or load a random one, in silence."""

    class Qwen2ForProcessRewardModel(Qwen2PreTrainedModel):
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.model = Qwen2Model(config)
            size = config.hidden_size
            self.score = nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, 2))
            self.post_init()

    return Qwen2ForProcessRewardModel


@dataclass(kw_only=True)
class QwenMathPRM(ModelReward):
    """Qwen2.5-Math-PRM. The response is split into steps at blank lines, and the last step's score is read."""

    model: str = "Qwen/Qwen2.5-Math-PRM-7B"

    def check(self, problems: Sequence[Problem]) -> None:
        require(
            self.source.config.model_type == "qwen2" and _TAG in self.source.tokenizer.get_added_vocab(),
            f"{self.model} is not a Qwen2 model with the step tag {_TAG}. Name a Qwen2.5-Math-PRM checkpoint.",
        )

    def encode(self, fork: Fork) -> list[list[int]]:
        question = self.literal.protect(fork.problem.question)
        start = (
            f"<|im_start|>system\n{BOXED}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        )
        texts = [start + text.replace("\n\n", _TAG) + _TAG for text in fork.texts]
        return self.literal.encode(texts)

    def load(self, placement: Placement) -> Backbone:
        model = self.source.load(placement, quantization=self.quantization, model_class=process_reward_class())
        model.score.float()
        return Backbone(model, placement).choose_path()

    def read(self, network: Backbone, sequences: list[list[int]]) -> Tensor:
        bad, good = network.hf.score(last_states(network, sequences).float()).unbind(1)
        return good - bad
