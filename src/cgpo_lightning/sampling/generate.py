"""The sampler for models on the plain path: their own `generate`, with our draws and our stops."""

from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.sampling.draw import as_alternatives, attach_top_tokens, draw, runners_up
from cgpo_lightning.sampling.hardware import cache_tokens
from cgpo_lightning.sampling.interface import (
    STEPS_PER_STOP_CHECK,
    STOP_WINDOW,
    Completion,
    Decoding,
    Key,
    Request,
    Requests,
    Sampler,
    complete,
)


class GenerateLoop(Sampler):
    def __init__(self, model: LanguageModel, slots: int | None = None) -> None:
        self.model, self.slots = model, slots or 64
        self._room = None if slots else cache_tokens(model, self.slots)

    def stream(self, requests: Requests[Key], decoding: Decoding) -> Iterator[tuple[Key, Completion]]:
        waiting: Iterator[Any] = iter(requests)
        while chunk := list(takewhile(bool, islice(waiting, 16 * self.slots))):  # enough for batches of like lengths
            spans = [[range(len(request.prompt_ids) + request.max_new_tokens)] for _, request in chunk]
            budget = self.slots * max(len(span) for [span] in spans)
            for batch in self.model.split(spans, min(budget, self._room or budget)):
                completions = self._generate([chunk[i][1] for i in batch], decoding)
                yield from zip((chunk[i][0] for i in batch), completions, strict=True)

    @torch.no_grad()
    def _generate(self, requests: list[Request], decoding: Decoding) -> list[Completion]:
        model, device = self.model.hf, self.model.placement.device
        prompts = [torch.as_tensor(request.prompt_ids, dtype=torch.int64) for request in requests]
        ids, mask = (
            torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left").to(device)
            for rows in (prompts, [torch.ones_like(prompt) for prompt in prompts])
        )
        drawer = _Drawer(requests, decoding, device)
        # An empty config stands in, as `generate` would take penalties and filters from the model's own.
        own, model.generation_config = model.generation_config, GenerationConfig(pad_token_id=0)
        try:
            with self.model.own_attention(), torch.autocast(device.type, enabled=False):
                model.generate(
                    input_ids=ids,
                    attention_mask=mask,
                    max_new_tokens=max(request.max_new_tokens for request in requests),
                    logits_processor=[drawer.force],
                    stopping_criteria=[drawer.finished],
                    synced_gpus=False,  # on by default under FSDP, where it would wait for ranks that have finished
                )
        finally:
            model.generation_config = own
        return drawer.completions()


class _Drawer:
    """Draws each token from the raw logits, and leaves greedy search no other choice."""

    def __init__(self, requests: list[Request], decoding: Decoding, device: torch.device) -> None:
        self.decoding = decoding
        self.seeds, self.limits = torch.tensor([[r.seed, r.max_new_tokens] for r in requests], device=device).T
        self.stop_ids = torch.tensor(sorted(decoding.stop_ids), dtype=torch.int64, device=device)
        self.counts = torch.zeros_like(self.seeds)
        self.done = self.counts.bool()
        self.lowest = torch.full_like(self.seeds, torch.inf, dtype=torch.float32)
        self.lowest_logits = self.lowest[:, None]
        self.drawn: list[tuple[Tensor, Tensor, Tensor]] = []

    def force(self, _: Tensor, logits: Tensor) -> Tensor:
        tokens, confidences = draw(logits.float().clone(), self.seeds, self.counts, self.decoding)
        self.drawn.append((tokens, confidences, runners_up(logits.float(), self.decoding.alternatives)))
        if self.decoding.top_tokens:
            lower = ~self.done & (confidences < self.lowest)
            self.lowest = torch.where(lower, confidences, self.lowest)
            self.lowest_logits = torch.where(lower[:, None], logits, self.lowest_logits)
        self.counts += ~self.done
        unsure = confidences.double() < self.decoding.threshold
        self.done |= unsure | torch.isin(tokens, self.stop_ids) | (self.counts >= self.limits)
        return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1.0)

    def finished(self, *_: Any, **__: Any) -> Tensor:
        if self.decoding.has_stop and len(self.drawn) % STEPS_PER_STOP_CHECK == 0:
            rows = torch.stack([tokens for tokens, *_ in self.drawn[-STOP_WINDOW:]], 1).tolist()
            self.done |= self.done.new_tensor([self.decoding.has_stop(row) for row in rows])
        return self.done

    def completions(self) -> list[Completion]:
        ids, confidences, others = (torch.stack(steps, 1).tolist() for steps in zip(*self.drawn, strict=True))
        finished = []
        for row, count in enumerate(self.counts.tolist()):
            alternatives = [as_alternatives(found) for found in others[row][:count] if self.decoding.alternatives]
            finished.append(complete(ids[row][:count], confidences[row][:count], self.decoding, alternatives))
        if self.decoding.top_tokens:
            attach_top_tokens(finished, self.lowest_logits, self.decoding)
        return finished
