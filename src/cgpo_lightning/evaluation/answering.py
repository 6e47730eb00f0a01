"""A policy's responses to problems, as the rows of a results file."""

from collections.abc import Generator, Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cgpo_lightning.errors import require
from cgpo_lightning.sampling.interface import Decoding, Request, usage_of
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.cache import derive_seed


@dataclass(frozen=True, slots=True)
class Question:
    problem_id: str
    prompt_ids: np.ndarray
    sample: int = 0


@dataclass(frozen=True, kw_only=True)
class Answering:
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        require(self.max_new_tokens >= 1, f"max_new_tokens={self.max_new_tokens} must be 1 or more.")
        require(self.temperature >= 0, f"temperature={self.temperature} must be 0 (greedy) or more.")
        require(0 < self.top_p <= 1, f"top_p={self.top_p} must be above 0 and at most 1.")

    def settings(self, responder: Responder) -> dict[str, Any]:
        """The columns of a results file that say how its responses were made."""
        sampling = asdict(self) | {"seed": self.seed if self.temperature else None}
        precision = {"precision": responder.precision, "quantization": responder.quantization}
        prompting = {name: value for name, value in vars(responder.prompter.prompting).items() if name != "template"}
        return {"template": responder.prompter.name, "settings": sampling | precision | prompting}

    def __call__(
        self, responder: Responder, questions: Iterable[tuple[int, Question]]
    ) -> Generator[tuple[int, dict[str, Any]]]:
        """Each question's index and row, as they finish.

        A prompt that fills the context gets an empty response, which counts as cut off and as wrong.
        """

        def request(question: Question) -> Request | None:
            limit = responder.response_limit(len(question.prompt_ids), self.max_new_tokens)
            seed = derive_seed(self.seed, question.problem_id, question.sample, "answer")
            return Request(question.prompt_ids, limit, seed) if limit > 0 else None

        decoding = Decoding(
            stop_ids=responder.stop_ids, temperature=self.temperature, top_p=self.top_p, confidences=False
        )
        for (index, question), [done] in responder.stream((((i, q), [request(q)]) for i, q in questions), decoding):
            responder.usage.update(usage_of([done]))
            text = responder.response_text(question.prompt_ids, done.ids) if done else ""
            row = {"problem_id": question.problem_id, "sample": question.sample, "response": text}
            yield index, row | {"cut_off": not done or done.finish == "length"}
