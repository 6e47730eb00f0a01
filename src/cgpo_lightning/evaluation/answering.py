"""A policy's responses to problems, as the rows of a results file."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cgpo_lightning.errors import require
from cgpo_lightning.sampling.interface import Decoding, Request
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.cache import derive_seed
from cgpo_lightning.storage.shards import Advance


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
        precision = {
            "precision": str(responder.placement.dtype).removeprefix("torch."),
            "quantization": responder.quantization,
        }
        prompting = {name: value for name, value in vars(responder.prompter.prompting).items() if name != "template"}
        return {"template": responder.prompter.name, "settings": sampling | precision | prompting}

    def __call__(
        self, responder: Responder, questions: Sequence[Question], advance: Advance = int
    ) -> list[dict[str, Any]]:
        """A prompt that fills the context gets an empty response, which counts as cut off and as wrong."""
        rows = [{"problem_id": q.problem_id, "sample": q.sample, "response": "", "cut_off": True} for q in questions]
        requests = {
            i: Request(q.prompt_ids, limit, derive_seed(self.seed, q.problem_id, q.sample, "answer"))
            for i, q in enumerate(questions)
            if (limit := responder.response_limit(len(q.prompt_ids), self.max_new_tokens)) > 0
        }
        decoding = Decoding(stop_ids=responder.stop_ids, temperature=self.temperature, top_p=self.top_p)
        for i, completion in zip(requests, responder.sample(list(requests.values()), decoding, advance), strict=True):
            text = responder.response_text(questions[i].prompt_ids, completion.ids)
            rows[i] |= {"response": text, "cut_off": completion.finish == "length"}
        return rows
