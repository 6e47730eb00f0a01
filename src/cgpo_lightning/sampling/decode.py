"""The default sampler: a decode loop over the Hugging Face model in which a finished row's slot is refilled at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cgpo_lightning.models.attention import BLOCKED
from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.cpu.prepack import prepacked
from cgpo_lightning.models.tree import Packed
from cgpo_lightning.sampling.draw import attach_top_tokens, draw
from cgpo_lightning.sampling.hardware import Graphed, default_slots
from cgpo_lightning.sampling.interface import STEPS_PER_STOP_CHECK, STOP_WINDOW, Completion, Decoding, Request, complete
from cgpo_lightning.sampling.kv_cache import BagCache, FlashCache
from cgpo_lightning.sampling.prefill import Prefiller


@dataclass
class DecodeLoop:
    model: LanguageModel
    slots: int | None = None
    """Sequences decoded at once. By default, what fits the memory."""
    graphs: bool = False
    steps_per_check: int = 1
    """Steps between looks at which rows have finished. Each look makes the host wait for the device."""
    slots_used: int = 0

    def sample(
        self, requests: Sequence[Request], decoding: Decoding, advance: Callable[[int], object] = int
    ) -> list[Completion]:
        # Inference mode is the faster, but what it makes, such as FSDP's gathered weights, can never be trained.
        trained = any(weight.requires_grad for weight in self.model.parameters())
        with torch.no_grad() if trained else torch.inference_mode():
            return self._sample(requests, decoding, advance) if requests else []

    def _sample(
        self, requests: Sequence[Request], decoding: Decoding, advance: Callable[[int], object]
    ) -> list[Completion]:
        length = max(len(request.prompt_ids) + request.max_new_tokens for request in requests)
        self.slots_used = self.slots or default_slots(self.model, length)
        batch = _Batch(self.model, requests, decoding, min(self.slots_used, len(requests)), length)
        prefiller = Prefiller(self.model, requests)
        step, steps = Graphed(batch.step) if self.graphs else batch.step, 0
        with prepacked(self.model), torch.autocast(self.model.placement.device.type, enabled=False):
            while batch.active or not prefiller.exhausted:
                free = [slot for slot in range(batch.spare) if slot not in batch.active]
                batch.admit(dict(zip(free, prefiller.fill(batch.cache, free), strict=False)))
                rows = batch.rows(padded=self.graphs)
                for _ in range(self.steps_per_check):
                    step(rows)
                steps += self.steps_per_check
                if decoding.has_stop and steps % STEPS_PER_STOP_CHECK < self.steps_per_check:
                    batch.end_stopped_rows(decoding.has_stop)
                advance(batch.collect())
        return [batch.completions[index] for index in range(len(requests))]


class _Batch:
    """The state of every slot, on the device. A step touches nothing on the host."""

    def __init__(
        self, model: LanguageModel, requests: Sequence[Request], decoding: Decoding, slots: int, length: int
    ) -> None:
        self.model, self.requests, self.decoding = model, requests, decoding
        self.active: dict[int, int] = {}  # slot -> request
        self.completions: dict[int, Completion] = {}
        self.spare = slots  # an extra slot that is always done, to pad a step's rows with
        self.cache = (BagCache if model.kernel == BLOCKED else FlashCache)(slots + 1, length)
        device, weight = model.placement.device, model.hf.get_output_embeddings().weight
        self.counters = torch.zeros(slots + 1, 5, dtype=torch.int64, device=device)
        self.token, self.position, self.count, self.limit, self.seed = self.counters.unbind(1)
        self.done = torch.ones(slots + 1, dtype=torch.bool, device=device)
        self.ids = self.counters.new_zeros(slots + 1, max(request.max_new_tokens for request in requests) + 1)
        self.confidences = torch.zeros_like(self.ids, dtype=torch.float32)
        self.lowest = self.confidences.new_zeros(slots + 1)
        self.lowest_state = torch.zeros(slots + 1, weight.shape[1], dtype=model.placement.dtype, device=device)
        self.is_stop = self.done.new_zeros(len(weight))
        self.is_stop[sorted(decoding.stop_ids)] = True

    def admit(self, placed: dict[int, int]) -> None:
        if placed:
            self.active |= placed
            slots, new = self.model.to_device(torch.tensor(list(placed))), [self.requests[i] for i in placed.values()]
            rows = [[int(r.prompt_ids[-1]), len(r.prompt_ids) - 1, 0, r.max_new_tokens, r.seed] for r in new]
            self.counters[slots] = self.model.to_device(torch.tensor(rows))
            self.done[slots], self.lowest[slots] = False, torch.inf

    def rows(self, *, padded: bool) -> Tensor:
        slots = sorted(self.active)
        if padded:  # to one of a few sizes, each with its graph
            slots += [self.spare] * (-len(slots) % (8 if len(slots) <= 8 else 32 if len(slots) <= 64 else 64))
        return self.model.to_device(torch.tensor(slots))

    def step(self, rows: Tensor) -> None:
        """Draw one token for each row. A row that is done computes along, and changes nothing that is read."""
        token, position, count, limit, seed = self.counters[rows].unbind(1)
        running = ~self.done[rows]
        packed = Packed(token[None], [], position[None])
        states = self.model.hidden(packed, self.cache.step(rows, position)).to(rows.device)
        logits = self.model.head.logits(states).to(rows.device)
        token, confidence, unsure = draw(logits, seed, count, self.decoding)
        self.ids[rows, count], self.confidences[rows, count] = token, confidence
        if self.decoding.top_tokens:
            lower = running & (confidence < self.lowest[rows])
            self.lowest[rows] = torch.where(lower, confidence, self.lowest[rows])
            self.lowest_state[rows] = torch.where(lower[:, None], states, self.lowest_state[rows])
        done = ~running | unsure | self.is_stop[token] | (count + 1 >= limit)
        self.counters[rows] = torch.stack([token, position + ~done, count + running, limit, seed], 1)
        self.done[rows] = done

    def end_stopped_rows(self, has_stop: Callable[[list[int]], bool]) -> None:
        slots = list(self.active)
        counts = self.count[slots].tolist()
        rows = self.ids[slots, : max(counts)].cpu()
        self.done[
            [
                slot
                for slot, row, n in zip(slots, rows, counts, strict=True)
                if has_stop(row[:n][-STOP_WINDOW:].tolist())
            ]
        ] = True

    def collect(self) -> int:
        done = self.done.tolist()
        slots = [slot for slot in self.active if done[slot]]
        if not slots:
            return 0
        counts = self.count[slots].tolist()
        ids, confidences = self.ids[slots, : max(counts)].cpu(), self.confidences[slots, : max(counts)].cpu()
        finished = [
            complete(ids[i, :n].tolist(), confidences[i, :n].tolist(), self.decoding) for i, n in enumerate(counts)
        ]
        if self.decoding.top_tokens:
            attach_top_tokens(finished, self.model.head.logits(self.lowest_state[slots]), self.decoding)
        self.completions.update(zip(map(self.active.pop, slots), finished, strict=True))
        return len(slots)
