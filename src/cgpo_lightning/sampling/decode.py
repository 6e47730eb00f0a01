"""The default sampler: a decode loop over the Hugging Face model, with a paged cache that sequences share."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.cpu.prepack import prepacked
from cgpo_lightning.models.footprint import MOST_SLOTS, PAGE_SIZE
from cgpo_lightning.models.substitution import filled
from cgpo_lightning.sampling.bag_cache import BagCache
from cgpo_lightning.sampling.draw import as_alternatives, attach_top_tokens
from cgpo_lightning.sampling.hardware import cache_tokens
from cgpo_lightning.sampling.interface import (
    STEPS_PER_STOP_CHECK,
    STOP_WINDOW,
    Completion,
    Decoding,
    Key,
    Requests,
    Sampler,
    complete,
)
from cgpo_lightning.sampling.pages import PageTable
from cgpo_lightning.sampling.prefill import fill
from cgpo_lightning.sampling.scheduler import Row, Scheduler
from cgpo_lightning.sampling.stepper import Stepper
from cgpo_lightning.sampling.triton_cache import TritonCache, decodes_with_triton
lazy from cgpo_lightning.models.cuda.lean import lean_blocks


class DecodeLoop(Sampler):
    def __init__(
        self,
        model: LanguageModel,
        slots: int | None = None,
        *,
        graphs: bool = False,
        steps_per_check: int = 1,
        page_size: int = PAGE_SIZE,
        pages: int | None = None,
    ) -> None:
        """The cache lasts from call to call, so the model's weights must not change while this is in use.

        Args:
            slots: The most sequences that are decoded at once.
            steps_per_check: Steps between looks at which rows have finished. Each look waits for the device.
            pages: The size of the cache. By default, what fits the memory.
        """
        kind, triton = model.placement.device.type, decodes_with_triton(model)
        self.model, self.slots, self.steps_per_check = model, slots or MOST_SLOTS[kind], steps_per_check
        self.table = PageTable(page_size, pages or max(1, cache_tokens(model, self.slots) // page_size))
        self.cache = (TritonCache if triton else BagCache)(page_size, self.table.capacity)
        self.stepper = Stepper(model, self.cache, graphs=graphs)
        self.forwards = lean_blocks(model) if triton else prepacked(model)

    def stream(self, requests: Requests[Key], decoding: Decoding) -> Iterator[tuple[Key, Completion]]:
        if decoding.top_tokens or decoding.alternatives:  # forks of these responses can start from their pages
            self.table.keep = self.table.capacity // 8
        scheduler = Scheduler(self.table, requests, self.slots, self.steps_per_check)
        try:
            while True:
                scheduler.make_room()
                admission = scheduler.admit()
                if not scheduler.running:
                    return
                with self._computing():
                    if self.cache.reserve(scheduler.table.touched):
                        self.stepper.forget_graphs()
                    fill(self.model, self.cache, admission)
                    self.stepper.extend(admission.remainders, max(64, self.slots))
                    finished: list[tuple[Key, Completion]] = self._advance(scheduler, decoding)
                yield from finished
        finally:
            if scheduler.running:  # it was interrupted, perhaps before pages held what the table says they do
                self.table = PageTable(self.table.page_size, self.table.capacity)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        # Inference mode is the faster, but what it makes, such as FSDP's gathered weights, can never be trained.
        with (
            torch.no_grad() if self.stepper.trained else torch.inference_mode(),
            torch.autocast(self.model.placement.device.type, enabled=False),
            filled(self.forwards),
        ):
            yield

    def _advance(self, scheduler: Scheduler, decoding: Decoding) -> list[tuple[Key, Completion]]:
        """Take some steps with every running row, and return those that have ended."""
        rows = list(scheduler.running)
        steps = min(self.steps_per_check, max(row.tokens_left for row in rows))
        *drawn, states = self.stepper.run(rows, steps, decoding)
        tokens, confidences, others = (values.tolist() for values in drawn)
        ended, lowest = [], {}
        for index, row in enumerate(rows):
            for step, (token, confidence) in enumerate(zip(tokens[index], confidences[index], strict=True)):
                row.ids.append(token)
                row.confidences.append(confidence)
                if decoding.alternatives:
                    row.alternatives.append(as_alternatives(others[index][step]))
                if confidence < row.lowest:
                    row.lowest, lowest[row] = confidence, index * steps + step
                if _has_ended(row, decoding):
                    ended.append(row)
                    scheduler.leave(row)
                    break
        completions = [complete(row.ids, row.confidences, decoding, row.alternatives) for row in ended]
        if decoding.top_tokens:
            self._attach_top_tokens(states, lowest, dict(zip(ended, completions, strict=True)), decoding)
        return [(row.key, completion) for row, completion in zip(ended, completions, strict=True)]

    def _attach_top_tokens(
        self, states: Tensor, lowest: dict[Row, int], ended: dict[Row, Completion], decoding: Decoding
    ) -> None:
        if lowest:
            picked = states.flatten(0, 1).index_select(0, self.model.to_device(torch.tensor([*lowest.values()])))
            for row, state in zip(lowest, picked, strict=True):
                row.lowest_state = state
        if found := [row.lowest_state for row in ended if row.lowest_state is not None]:
            attach_top_tokens([*ended.values()], self.model.head.logits(torch.stack(found)), decoding)


def _has_ended(row: Row, decoding: Decoding) -> bool:
    # The comparison is written so that a confidence of NaN ends the row too.
    if not row.tokens_left or row.ids[-1] in decoding.stop_ids or not row.confidences[-1] >= decoding.threshold:
        return True
    due = len(row.ids) % STEPS_PER_STOP_CHECK == 0
    return bool(due and decoding.has_stop and decoding.has_stop(row.ids[-STOP_WINDOW:]))
