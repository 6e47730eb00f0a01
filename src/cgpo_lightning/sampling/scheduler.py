"""Which sequences run. They are admitted while pages last, and the newest is paused when pages run out."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from cgpo_lightning.errors import require
from cgpo_lightning.sampling.interface import Alternatives, Request, Requests
from cgpo_lightning.sampling.pages import Page, PageTable

_MOST_MISSING = (
    16  # tokens that are run against the cache. For more, the tree is faster, though it repeats their start.
)


@dataclass(eq=False, slots=True)
class Row:
    """A request that is being answered. A pause takes only its pages, so its draws go on as they would have."""

    key: Any
    request: Request
    ids: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    alternatives: list[Alternatives] = field(default_factory=list)
    pages: list[Page] = field(default_factory=list)
    lowest: float = np.inf
    lowest_state: Tensor | None = None
    """The hidden state from which the token of the lowest confidence was drawn."""

    @property
    def position(self) -> int:
        """Of the last token, which the next step runs. The cache holds all tokens before it."""
        return len(self.request.prompt_ids) + len(self.ids) - 1

    @property
    def tokens_left(self) -> int:
        return self.request.max_new_tokens - len(self.ids)

    def context(self) -> np.ndarray:
        return np.concatenate([self.request.prompt_ids, self.ids]).astype(np.int32)[:-1]


@dataclass
class Admission:
    """What must be done to the cache, in this order, before the new rows can take a step."""

    prefills: list[tuple[Row, int]] = field(default_factory=list)
    """Each row, with the number of its first tokens that lie in shared pages and must not be written."""
    copies: list[tuple[Page, Page]] = field(default_factory=list)
    """From a page that holds the end of a context, to the page of the row that goes on from there."""
    remainders: list[tuple[Row, int]] = field(default_factory=list)
    """Rows that then lack only a few tokens, each with the number that it has."""


class Scheduler:
    def __init__(self, table: PageTable, requests: Requests[Any], slots: int, steps: int) -> None:
        """Rows get pages for `steps` tokens at a time. `requests` is read only as rows are admitted."""
        self.table, self.slots, self.steps = table, slots, steps
        self.running: list[Row] = []
        self._waiting = deque[Row]()
        self._new = (Row(*entry) if entry else None for entry in requests)

    def admit(self) -> Admission:
        """Rows come in several at a time, since a prefill costs a pass however few it has."""
        table, admission, sources = self.table, Admission(), []
        fresh = set[Page]()
        if self.slots - len(self.running) < max(1, self.slots // 16):
            return admission
        while len(self.running) < self.slots and (
            row := self._waiting.popleft() if self._waiting else next(self._new, None)
        ):
            context, needed = row.context(), self._needed(row)
            shared, source, known = table.find(context)
            spare = table.available - (needed - len(shared)) - sum(not page.holders for page in shared + source)
            # Each running row is left a page to grow into, so that the new one is not paused at once.
            if self.running and spare < len(self.running):
                self._waiting.appendleft(row)
                break
            self._require_room(needed, row)
            missing = len(context) - known
            # A row that begins as one in this prefill does shares that start on the tree.
            afresh = spare < 0 or missing > (min(known, _MOST_MISSING) if fresh.isdisjoint(shared + source) else 0)
            source = [] if afresh else source
            table.hold(shared + source)
            row.pages = list(shared)
            table.extend(row.pages, needed)
            sources += source
            admission.copies += [(page, row.pages[len(shared)]) for page in source]
            if afresh:  # only these are recorded now, since other new rows may copy only what the prefill has written
                admission.prefills.append((row, len(shared) * table.page_size))
                table.record(row.pages, context)
                fresh.update(row.pages[len(shared) :])
            elif missing:
                admission.remainders.append((row, known))
            self.running.append(row)
        table.release(sources)  # held until here, so that no other new row took them
        return admission

    def make_room(self) -> None:
        """Give each running row the pages for its next steps, the oldest first."""
        for row in self.running:
            if (needed := self._needed(row)) > len(row.pages):
                self._require_room(needed, row)
                while row.pages and needed - len(row.pages) > self.table.available:
                    self._waiting.appendleft(self.running[-1])
                    self.leave(self.running[-1])
                self.table.extend(row.pages, needed if row.pages else 0)

    def leave(self, row: Row) -> None:
        # Steps past a row's limit overwrite its last position, so that one is not recorded.
        self.table.record(row.pages, row.context()[:-1])
        self.table.release(row.pages)
        self.running.remove(row)
        row.pages = []

    def _needed(self, row: Row) -> int:
        return self.table.pages_for(row.position + min(self.steps, row.tokens_left))

    def _require_room(self, pages: int, row: Row) -> None:
        require(
            pages <= self.table.capacity,
            f"The keys and values of one sequence of {row.position + 1:,} tokens do not fit in the memory that is "
            "left. Lower max_new_tokens, or set quantization or spread.",
        )
