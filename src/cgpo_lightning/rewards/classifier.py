"""Any Hugging Face sequence classifier as a reward."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from cgpo_lightning.errors import require
from cgpo_lightning.models.backbone import Backbone
from cgpo_lightning.models.source import Placement
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.rewards.interface import Fork
from cgpo_lightning.rewards.model import ModelReward, last_states


@dataclass(kw_only=True)
class ClassifierReward(ModelReward):
    """Reads the question and the response as a chat if the tokenizer has a chat template, else as a text pair."""

    good_label: int = 1
    """With several labels, the one that means a good response."""

    def check(self, problems: Sequence[Problem]) -> None:
        super().check(problems)
        labels = self.source.config.num_labels
        require(
            labels == 1 or 0 <= self.good_label < labels,
            f"data.reward.good_label={self.good_label}, but {self.model} has the labels 0 to {labels - 1}.",
        )

    def encode(self, fork: Fork) -> list[list[int]]:
        tokenizer, question = self.source.tokenizer, fork.problem.question
        if not tokenizer.chat_template:
            return tokenizer([question] * len(fork.texts), fork.texts, verbose=False, split_special_tokens=True)[
                "input_ids"
            ]
        chats = [
            [{"role": "user", "content": self.literal.protect(question)}, {"role": "assistant", "content": text}]
            for text in fork.texts
        ]
        texts = tokenizer.apply_chat_template(chats, tokenize=False)
        return self.literal.encode(texts)

    def load(self, placement: Placement) -> Backbone:
        kind = AutoModelForSequenceClassification
        network = Backbone(self.source.load(placement, quantization=self.quantization, model_class=kind), placement)
        if not _is_decoder(network):
            return network
        network.hf.score.float()
        return network.choose_path()

    def read(self, network: Backbone, sequences: list[list[int]]) -> Tensor:
        if _is_decoder(network):  # it reads the last token that is not padding
            pad = network.hf.config.pad_token_id
            sequences = [ids[: max(i for i, token in enumerate(ids) if token != pad) + 1] for ids in sequences]
            logits = network.hf.score(last_states(network, sequences).float())
        else:  # an encoder sees ahead, so nothing can be shared
            logits = network.hf(**self._padded(sequences).to(network.placement.device)).logits.float()
        if logits.shape[1] == 1:
            return logits[:, 0]
        others = torch.arange(logits.shape[1], device=logits.device) != self.good_label
        return logits[:, self.good_label] - logits[:, others].logsumexp(1)

    def _padded(self, sequences: list[list[int]]) -> Any:
        tokenizer = self.source.tokenizer
        inputs = {"input_ids": sequences}
        if "token_type_ids" in tokenizer.model_input_names:  # the response starts after the first separator
            starts = [ids.index(tokenizer.sep_token_id) + 1 for ids in sequences]
            inputs["token_type_ids"] = [
                [0] * n + [1] * (len(ids) - n) for n, ids in zip(starts, sequences, strict=True)
            ]
        return tokenizer.pad(inputs, padding_side="right", return_tensors="pt")


def _is_decoder(network: Backbone) -> bool:
    return isinstance(getattr(network.hf, "score", None), nn.Linear)
