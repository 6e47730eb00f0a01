"""What all reward models share: loading, and scoring a fork's candidates on one prefix tree."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from cgpo_lightning.models.backbone import Backbone
from cgpo_lightning.models.source import ModelSource, Placement, Quantization
from cgpo_lightning.problems.literal import LiteralEncoder
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.rewards.interface import Fork, Reward, Scores


@dataclass(kw_only=True)
class ModelReward(Reward):
    model: str
    """A hub id or a folder. Its vocabulary may differ from the policy's, since it is given text."""
    quantization: Quantization | None = None
    """Load it in 8 or 4 bits, with bitsandbytes."""

    trained_length: ClassVar[int] = 2**20
    """A preset's limit in tokens, where it was trained on less than its context. A longer fork is dropped."""

    @abstractmethod
    def encode(self, fork: Fork) -> list[list[int]]:
        """A sequence for each candidate, ending at the position where its score is read."""

    @abstractmethod
    def load(self, placement: Placement) -> Backbone: ...

    @abstractmethod
    def read(self, network: Any, sequences: list[list[int]]) -> Tensor:
        """Each sequence's fp32 score. A difference of logits ranks as the probability does, and does not saturate."""

    @cached_property
    def source(self) -> ModelSource:
        return ModelSource(self.model)

    @cached_property
    def literal(self) -> LiteralEncoder:
        return LiteralEncoder(self.source.tokenizer)

    def check(self, problems: Sequence[Problem]) -> None:
        _ = self.source.config, self.source.tokenizer

    def identity(self, cache: Path) -> Any:
        return super().identity(cache), self.source.identity(cache)

    @torch.no_grad()
    def score(self, forks: Sequence[Fork]) -> list[Scores]:
        placement = forks[0].responder.placement
        if "_network" not in vars(self):
            self._network = self.load(placement)
        encoded = [self.encode(fork) for fork in forks]
        longest = min(self.source.context_length, self.trained_length)
        fitting = [i for i, group in enumerate(encoded) if max(map(len, group)) <= longest]
        scores: list[Scores] = [None] * len(forks)
        for batch in self._network.split([encoded[i] for i in fitting], self._network.inference_budget):
            values = self.read(self._network, [ids for i in batch for ids in encoded[fitting[i]]])
            for i, row in zip(batch, values.view(len(batch), -1).tolist(), strict=True):
                scores[fitting[i]] = row
        return scores

    def release(self) -> None:
        vars(self).pop("_network", None)


def last_states(network: Backbone, sequences: list[list[int]]) -> Tensor:
    return network.states(network.pack(sequences, [1] * len(sequences)))
