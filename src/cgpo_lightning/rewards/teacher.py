"""A larger language model as a reward."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from torch import Tensor

from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.source import Placement
from cgpo_lightning.models.tree import common_length
from cgpo_lightning.rewards.interface import Fork
from cgpo_lightning.rewards.model import ModelReward
from cgpo_lightning.sampling.responder import Responder


class _Candidate(list[int]):
    shared: int
    """How many of its first tokens all the candidates of its fork have. Only the rest are scored."""


@dataclass(kw_only=True)
class TeacherReward(ModelReward):
    """A candidate's score is the teacher's log-probability of it. The teacher is prompted as the policy is."""

    def encode(self, fork: Fork) -> list[list[int]]:
        if "_teacher" not in vars(self):
            prompting = replace(fork.responder.prompter.prompting, template_args=None)  # those are the policy's own
            self._teacher = Responder(self.source, prompting, fork.responder.placement)
            self._same_ids = self.source.tokenizer.get_vocab() == fork.responder.tokenizer.get_vocab()
        teacher, prompt = self._teacher, self._teacher.prompter.text(fork.problem)
        if self._same_ids:
            [start] = teacher.prompter.encode([prompt])
            rows = [[*start, *fork.response_ids, token] for token in fork.candidate_ids]
        else:  # a candidate may merge with the text before it, so each response is encoded whole
            rows = teacher.prompter.encode([prompt + self.literal.protect(text) for text in fork.texts])
            ends = (token in fork.responder.stop_ids for token in fork.candidate_ids)
            rows = [teacher.closed(ids, "stop" if end else "") for ids, end in zip(rows, ends, strict=True)]
        shared = reduce(lambda a, b: a[: common_length(a, b)], rows, min(rows, key=len)[:-1])
        candidates = list(map(_Candidate, rows))
        for candidate in candidates:
            candidate.shared = max(1, len(shared))
        return list(candidates)

    def load(self, placement: Placement) -> LanguageModel:
        return LanguageModel(self.source.load(placement, quantization=self.quantization), placement).choose_path()

    def read(self, network: LanguageModel, sequences: Sequence[_Candidate]) -> Tensor:  # type: ignore[override]
        prefixes, rests = zip(*(np.split(ids, [ids.shared]) for ids in sequences), strict=True)
        return network.branch_logprobs(network.continuations(prefixes, rests))

    def release(self) -> None:
        super().release()
        for name in ("_teacher", "_same_ids"):  # they are no part of its identity
            vars(self).pop(name, None)
