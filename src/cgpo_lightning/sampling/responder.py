"""The model that answers problems: its prompts, its stops, and a sampler whose weights load on first use."""

import textwrap
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from cgpo_lightning.errors import require
from cgpo_lightning.log import log
from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.memory import release_memory
from cgpo_lightning.models.source import RECIPE_FILE, ModelSource, Placement, Quantization
from cgpo_lightning.models.tree import Ids
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.problems.prompter import Prompter
from cgpo_lightning.problems.templates import Prompting
from cgpo_lightning.sampling.decode import DecodeLoop
from cgpo_lightning.sampling.generate import GenerateLoop
from cgpo_lightning.sampling.interface import STOP_WINDOW, Completion, Decoding, Key, Request, Sampler, usage_of
from cgpo_lightning.sampling.triton_cache import decodes_with_triton


def make_sampler(model: LanguageModel, slots: int | None = None, *, graphs: bool = True) -> Sampler:
    if not model.on_tree:
        return GenerateLoop(model, slots)
    if not decodes_with_triton(model):
        return DecodeLoop(model, slots)
    # A graph cannot hold work that waits for the host, as routing to experts and 8-bit outliers do.
    static = not any("expert" in name for name, _ in model.named_modules()) and not hasattr(model.hf, "hf_quantizer")
    graphs = graphs and static and not model.placement.spread
    return DecodeLoop(model, slots, graphs=graphs, steps_per_check=8)


@dataclass
class _Group:
    key: Any
    completions: list[Completion | None] = field(default_factory=list)
    open: int = 1
    """Its unfinished requests, and one more until all of them have been read."""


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
        encoded: dict[str, np.ndarray] | None = None,
    ) -> None:
        """`encoded` keeps each prompt's ids, for the responders of later rounds and validations."""
        self.encoded = encoded
        self.source, self.placement, self.slots, self.quantization = source, placement, slots, quantization
        self.tokenizer = source.tokenizer
        prompting = prompting if isinstance(prompting, Prompting) else Prompting(template=prompting)
        self.prompter = Prompter(self.tokenizer, prompting.inheriting(source.json(RECIPE_FILE)))
        self.max_length = min(max_length or source.context_length, source.context_length)
        self.stop_ids = source.eos_ids | {i for i in [self.prompter.end_of_turn_id] if i is not None}
        self.slots_used: int | None = None
        self.usage = Counter[str]()
        """What has been generated for callers that do not keep count themselves, as `usage_of` gives it."""
        self._pieces: dict[int, str] = {}

    @property
    def end_id(self) -> int | None:
        """The token that closes a finished response."""
        return self.tokenizer.eos_token_id if self.prompter.end_of_turn_id is None else self.prompter.end_of_turn_id

    @property
    def precision(self) -> str:
        return str(self.placement.dtype).removeprefix("torch.")

    def identity(self, cache: Path) -> tuple[object, ...]:
        """All that its samples depend on, besides the prompts and the sampling options."""
        precision = str(self.placement.dtype), self.quantization
        return self.source.identity(cache), precision, sorted(self.stop_ids), self.max_length, *self.prompter.stops

    def confirm(self) -> None:
        """Call this before responses are stored. A server may have been given other weights since they were begun."""

    def prompt_ids(self, problems: Sequence[Problem]) -> Iterator[np.ndarray]:
        for start in range(0, len(problems), 256):
            batch = problems[start : start + 256]
            texts = [self.prompter.text(problem) for problem in batch]
            encoded = {} if self.encoded is None else self.encoded
            new = {text: problem for text, problem in zip(texts, batch, strict=True) if text not in encoded}
            for (text, problem), ids in zip(new.items(), self.prompter.encode([*new]) if new else (), strict=True):
                require(ids, f"{problem.where}: the tokenizer of {self.source.name} makes no tokens of this question.")
                self.check_ids(ids, problem.where)
                encoded[text] = np.array(ids, dtype=np.int32)
            yield from (encoded[text] for text in texts)

    @cached_property
    def model(self) -> LanguageModel:
        weights = self.source.load(self.placement, quantization=self.quantization)
        return LanguageModel(weights, self.placement).requires_grad_(False).choose_path()

    @cached_property
    def sampler(self) -> Sampler:
        return make_sampler(self.model, self.slots)

    def stream(
        self, groups: Iterable[tuple[Key, Iterable[Request | None]] | None], decoding: Decoding
    ) -> Iterator[tuple[Key, list[Completion | None]]]:
        """Yield each group of requests once all of them are complete. A request of None has no completion.

        Groups are read only as the sampler has room, so the next ones start while the last rows of these finish.
        A group of None says that none is ready now, as in `Requests`.
        """
        if stops := tuple(self.prompter.stops):
            decoding = replace(decoding, stops=stops, has_stop=lambda ids: any(map(self.text(ids).__contains__, stops)))
        finished = deque[_Group]()

        def settle(group: _Group) -> None:
            group.open -= 1
            if not group.open:
                finished.append(group)

        def requests() -> Iterator[tuple[tuple[_Group, int, Request], Request] | None]:
            for entry in groups:
                if entry is None:
                    yield None
                    continue
                group = _Group(entry[0])
                for place, request in enumerate(entry[1]):
                    group.completions.append(None)
                    if request:
                        group.open += 1
                        yield (group, place, request), request
                settle(group)

        waiting = requests()
        if first := next(waiting, None):  # no weights load for nothing
            self.slots_used = self.sampler.slots
            for (group, place, request), completion in self.sampler.stream(chain([first], waiting), decoding):
                if stops:
                    self._cut_at_stop(request, completion)
                group.completions[place] = completion
                settle(group)
                while finished:
                    yield finished[0].key, finished.popleft().completions
        yield from ((group.key, group.completions) for group in finished)

    def sample(self, requests: Iterable[Request], decoding: Decoding) -> list[Completion]:
        """The completions in the order of the requests. They are counted in `usage`."""
        [(_, completions)] = self.stream([(None, requests)], decoding)
        self.usage.update(usage_of(completions))
        return [completion for completion in completions if completion]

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
        del completion.ids[kept:], completion.confidences[kept:], completion.alternatives[kept:]
        completion.finish = "stop"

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

    def closed(self, ids: list[int], finish: str) -> list[int]:
        """A response that ended at a stop string gets the end token, so that the model learns to end there."""
        return [*ids, self.end_id] if finish == "stop" and self.end_id is not None else ids

    def response_text(self, prompt_ids: Ids, ids: Ids) -> str:
        """A response as a grader needs it: if the prompt opened a thought, the text says so."""
        return self.prompter.with_thought_marked(self.continuation_text(prompt_ids, ids))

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

    @contextmanager
    def decoding(self) -> Iterator[Callable[[], object]]:
        """A block after which the weights are freed. It gives the function in which an idle rank waits."""
        try:
            yield tuple
        finally:
            self.release()

    def release(self) -> None:
        """Free the weights. They load again if they are needed."""
        vars(self).pop("sampler", None)
        if vars(self).pop("model", None):
            release_memory()
