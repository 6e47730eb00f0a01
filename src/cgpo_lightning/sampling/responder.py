"""The model that answers problems: its prompts, its stops, and a sampler whose weights load on first use."""

import textwrap
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from cgpo_lightning.errors import require
from cgpo_lightning.log import log
from cgpo_lightning.models.attention import BLOCKED
from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.memory import release_memory
from cgpo_lightning.models.source import RECIPE_FILE, ModelSource, Placement, Quantization
from cgpo_lightning.models.tree import Ids
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.problems.prompter import Prompter
from cgpo_lightning.problems.templates import Prompting
from cgpo_lightning.sampling.decode import DecodeLoop
from cgpo_lightning.sampling.generate import GenerateLoop
from cgpo_lightning.sampling.interface import STOP_WINDOW, Completion, Decoding, Request, Sampler


def make_sampler(model: LanguageModel, slots: int | None = None, *, graphs: bool = True) -> Sampler:
    config = model.hf.config.get_text_config()
    if not model.on_tree or (model.kernel != BLOCKED and getattr(config, "attn_logit_softcapping", None)):
        return GenerateLoop(model, slots)  # the flash kernel that decodes has no soft-cap
    if model.kernel == BLOCKED:
        return DecodeLoop(model, slots)
    # A graph cannot hold work that waits for the host, as routing to experts and 8-bit outliers do.
    static = not any("expert" in name for name, _ in model.named_modules()) and not hasattr(model.hf, "hf_quantizer")
    graphs = graphs and static and not model.placement.spread
    return DecodeLoop(model, slots, graphs=graphs, steps_per_check=4)


class Responder:
    def __init__(
        self,
        source: ModelSource,
        prompting: Prompting | str | None,
        placement: Placement,
        *,
        slots: int | None = None,
        max_length: int | None = None,
        quantization: Quantization | None = None,
    ) -> None:
        self.source, self.placement, self.slots, self.quantization = source, placement, slots, quantization
        self.tokenizer = source.tokenizer
        prompting = prompting if isinstance(prompting, Prompting) else Prompting(template=prompting)
        self.prompter = Prompter(self.tokenizer, prompting.inheriting(source.json(RECIPE_FILE)))
        self.max_length = min(max_length or source.context_length, source.context_length)
        self.stop_ids = source.eos_ids | {i for i in [self.prompter.end_of_turn_id] if i is not None}
        self.slots_used: int | None = None
        self.usage = Counter[str]()
        """The `sequences` and `tokens` generated so far, and how many sequences were `cut_off`."""
        self._pieces: dict[int, str] = {}

    @property
    def end_id(self) -> int | None:
        """The token that closes a finished response."""
        return self.tokenizer.eos_token_id if self.prompter.end_of_turn_id is None else self.prompter.end_of_turn_id

    def identity(self, cache: Path) -> tuple[object, ...]:
        """All that its samples depend on, besides the prompts and the sampling options."""
        precision = str(self.placement.dtype), self.quantization
        return self.source.identity(cache), precision, sorted(self.stop_ids), self.max_length, *self.prompter.stops

    def prompt_ids(self, problems: Sequence[Problem]) -> Iterator[np.ndarray]:
        for start in range(0, len(problems), 256):
            batch = problems[start : start + 256]
            for problem, ids in zip(batch, self.prompter.encode([self.prompter.text(p) for p in batch]), strict=True):
                require(ids, f"{problem.where}: the tokenizer of {self.source.name} makes no tokens of this question.")
                self.check_ids(ids, problem.where)
                yield np.array(ids, dtype=np.int32)

    @cached_property
    def model(self) -> LanguageModel:
        weights = self.source.load(self.placement, quantization=self.quantization)
        return LanguageModel(weights, self.placement).requires_grad_(False).choose_path()

    @cached_property
    def sampler(self) -> Sampler:
        return make_sampler(self.model, self.slots)

    def sample(
        self, requests: Sequence[Request], decoding: Decoding, advance: Callable[[int], object] = int
    ) -> list[Completion]:
        if not requests:
            return []
        if stops := self.prompter.stops:
            decoding = replace(decoding, has_stop=lambda ids: any(map(self.text(ids).__contains__, stops)))
        completions = self.sampler.sample(requests, decoding, advance)
        for request, completion in zip(requests, completions, strict=True) if stops else ():
            self._cut_at_stop(request, completion)
        cut_off, tokens = sum(c.finish == "length" for c in completions), sum(len(c.ids) for c in completions)
        self.usage.update(sequences=len(completions), tokens=tokens, cut_off=cut_off)
        self.slots_used = self.sampler.slots_used
        return completions

    def _cut_at_stop(self, request: Request, completion: Completion) -> None:
        """Keep the tokens that begin before the first stop string. A whole response keeps at least one."""
        prompt, ids = list(request.prompt_ids), completion.ids
        before, begun = prompt[: len(prompt) - request.begun], prompt[len(prompt) - request.begun :][-STOP_WINDOW:]
        text = self.continuation_text(before, [*begun, *ids])
        if (start := min((at for stop in self.prompter.stops if (at := text.find(stop)) >= 0), default=None)) is None:
            return
        kept = bisect_left(
            range(len(ids)), start, key=lambda n: len(self.continuation_text(before, [*begun, *ids[:n]]))
        )
        kept = max(kept, not request.begun)
        if np.argmin(completion.confidences or [0]) >= kept:  # the top tokens were those of a position that is cut away
            completion.top_ids, completion.top_probabilities = [], []
        completion.ids, completion.confidences, completion.finish = ids[:kept], completion.confidences[:kept], "stop"

    def show_prompt(self, problem: Problem) -> None:
        [ids] = self.prompt_ids([problem])
        text = self.text(ids)
        shown = text if len(text) <= 2000 else f"{text[:1000]}\n[...]\n{text[-1000:]}"
        log.info("The first prompt, as the model sees it:\n%s", textwrap.indent(shown, "  | ", lambda _: True))
        if self.prompter.stops:
            log.info("A response stops at %s.", " or ".join(map(repr, self.prompter.stops)))

    def response_limit(self, prompt_length: int, max_new_tokens: int) -> int:
        """How long a response may be. Under 1, the prompt is over-long."""
        return min(max_new_tokens, self.max_length - prompt_length)

    def check_ids(self, ids: Ids, where: str) -> None:
        size = self.source.vocabulary_size
        require(
            not len(ids) or 0 <= min(ids) <= max(ids) < size,
            f"{where}: a token id lies outside the vocabulary of {self.source.name} (0 to {size - 1}). "
            "Make the ids with this model's tokenizer.",
        )

    def text(self, ids: Ids) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def continuation_text(self, before: Ids, ids: Ids) -> str:
        """The text that `ids` add, less a final stop token. Decoded alone, a SentencePiece token loses its space."""
        ids = list(ids[:-1] if len(ids) and ids[-1] in self.stop_ids else ids)
        context = list(before[-4:])
        return self.text(context + ids)[len(self.text(context).rstrip("\ufffd")) :]

    def response_text(self, prompt_ids: Ids, ids: Ids) -> str:
        """A response as a grader needs it: if the prompt opened a thought, the text says so."""
        opened = "<think>" if self.text(prompt_ids[-6:]).rstrip().endswith("<think>") else ""
        return opened + self.continuation_text(prompt_ids, ids)

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        """Each token's text. A character that takes several tokens goes to the last of them."""
        texts, pending = list[str](), list[int]()
        for token in ids:
            if token not in self._pieces:
                self._pieces[token] = self.text([token, token])[len(self.text([token]).rstrip("\ufffd")) :]
            text = self._pieces[token]
            if pending or "\ufffd" in text:
                pending.append(token)
                text = self.text(pending)
                if text.endswith("\ufffd") and len(pending) < 8 and len(texts) < len(ids) - 1:
                    text = ""
                else:
                    pending = []
            texts.append(text)
        return texts

    def release(self) -> None:
        """Free the weights. They load again if they are needed."""
        vars(self).pop("sampler", None)
        if vars(self).pop("model", None):
            release_memory()
