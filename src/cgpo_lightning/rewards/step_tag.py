"""Process reward models that are language models: at a step tag, they predict a "good" or a "bad" token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from torch import Tensor

from cgpo_lightning.errors import require
from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.source import Placement
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.rewards.interface import Fork
from cgpo_lightning.rewards.model import ModelReward, last_states


@dataclass(kw_only=True)
class StepTagReward(ModelReward):
    """Any step-tag model, by its three tokens. Each is an id, or text with its leading space."""

    tag: int | str
    """The token that closes a step. The logits are read at its own position."""
    good: int | str
    """The token predicted there for a good step."""
    bad: int | str
    """The token predicted there for a bad step."""
    separator: str = ""
    """What stands between the question and the response."""
    whole_prompt: bool = False
    """Give the policy's prompt, template included, in place of the bare question."""
    add_bos: bool = True
    """Start with the BOS token, if the tokenizer has one."""

    spellings: ClassVar[tuple[str, str, str] | None] = None
    """What a preset's three ids must decode to."""

    @cached_property
    def token_ids(self) -> list[int]:
        tokenizer = self.source.tokenizer
        anchor = tokenizer.encode("a", add_special_tokens=False)  # alone, " ки" is two SentencePiece tokens
        ids = []
        for place, (name, token) in enumerate({"tag": self.tag, "good": self.good, "bad": self.bad}.items()):
            if isinstance(token, str):
                *start, last = tokenizer.encode(f"a{token}", add_special_tokens=False)
                require(start == anchor, f"data.reward.{name}={token!r} is not one token of {self.model}. Give its id.")
                token = last
            known = 0 <= token < min(len(tokenizer), self.source.vocabulary_size)
            require(known, f"data.reward.{name}={token} is outside the vocabulary of {self.model}. Check the model.")
            found = tokenizer.decode([token]).strip()
            require(
                not self.spellings or found == self.spellings[place],
                f"{self.model} decodes the {name} id {token} as {found!r}, which is not {type(self).__name__}'s token. "
                "For another model, use StepTagReward with its own three tokens.",
            )
            ids.append(token)
        require(ids[1] != ids[2], "data.reward.good and data.reward.bad are the same token; give two different ones.")
        return ids

    def check(self, problems: Sequence[Problem]) -> None:
        _ = self.token_ids

    def encode(self, fork: Fork) -> list[list[int]]:
        tokenizer = self.source.tokenizer
        start = self.literal.protect(fork.problem.question)
        if self.whole_prompt:
            start = fork.responder.prompter.text(fork.problem).removeprefix(fork.responder.tokenizer.bos_token or "")
        texts = [start + self.separator + (text.removeprefix(self.separator)) for text in fork.texts]
        bos = [tokenizer.bos_token_id] if self.add_bos and tokenizer.bos_token_id is not None else []
        # The tag goes on as an id: as text it would merge with what stands before it.
        rows = self.literal.encode(texts)
        return [[*bos, *ids, self.token_ids[0]] for ids in rows]

    def load(self, placement: Placement) -> LanguageModel:
        return LanguageModel(self.source.load(placement, quantization=self.quantization), placement).choose_path()

    def read(self, network: LanguageModel, sequences: list[list[int]]) -> Tensor:
        good, bad = network.head.logits_of(last_states(network, sequences), self.token_ids[1:]).unbind(1)
        return good - bad


@dataclass(kw_only=True)
class ASPRML(StepTagReward):
    """ASPRM-L, the paper's reward for maths."""

    model: str = "Lux0926/ASPRM-L"
    tag: int | str = 116624
    good: int | str = 7820
    bad: int | str = 7740
    spellings = ("ки", "к", "и")
    trained_length = 8192


@dataclass(kw_only=True)
class ASPRMD(StepTagReward):
    """ASPRM-D, the paper's reward for code."""

    model: str = "Lux0926/ASPRM-D"
    tag: int | str = 14724
    good: int | str = 898
    bad: int | str = 701
    whole_prompt: bool = True
    spellings = ("ки", "к", "и")
    trained_length = 8192


@dataclass(kw_only=True)
class MathShepherd(StepTagReward):
    """Math-Shepherd's Mistral-7B process reward model."""

    model: str = "peiyi9979/math-shepherd-mistral-7b-prm"
    tag: int | str = 12902
    good: int | str = 648
    bad: int | str = 387
    separator: str = " "
    spellings = ("ки", "+", "-")
    trained_length = 4096
