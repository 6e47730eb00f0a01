"""Sampling on an OpenAI-compatible server. It gets token ids and gives ids back; confidences are computed here."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue
from typing import Any

import numpy as np

from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.sampling.client import Client
from cgpo_lightning.sampling.forcing import rescore
from cgpo_lightning.sampling.interface import (
    STOP_WINDOW,
    Completion,
    Decoding,
    Key,
    Request,
    Requests,
    Sampler,
    complete,
)
from cgpo_lightning.storage.cache import derive_seed

REQUESTS_IN_FLIGHT = 128
_FIRST_PART = 64
"""A server cannot stop at a threshold of ours. So such a sequence is asked for in parts, each as long as all before."""


@dataclass(eq=False)
class _Row:
    key: Any
    request: Request
    ids: list[int] = field(default_factory=list)


class ServerSampler(Sampler):
    def __init__(
        self, client: Client, model: Callable[[], LanguageModel], check: Callable[[], object], slots: int | None
    ) -> None:
        """`model` is called only if confidences are wanted. `check` is called again after each outage."""
        self.client, self.model, self.check, self.slots = client, model, check, slots or REQUESTS_IN_FLIGHT

    def stream(self, requests: Requests[Key], decoding: Decoding) -> Iterator[tuple[Key, Completion]]:
        new: Iterator[Any] = (entry and _Row(*entry) for entry in requests)
        replies = SimpleQueue[Any]()
        in_flight = 0
        unfinished: list[_Row] = []
        with ThreadPool(self.slots) as pool:  # unlike an executor's, its threads do not hold up Ctrl-C

            def send(rows: Iterable[_Row]) -> None:
                nonlocal in_flight
                for row in rows:
                    pool.apply_async(self._extend, (row, decoding), callback=replies.put, error_callback=replies.put)
                    in_flight += 1

            while True:
                send(unfinished)
                send(takewhile(bool, islice(new, max(0, self.slots - in_flight))))
                if not in_flight:
                    return
                rows = [replies.get(), *(replies.get() for _ in range(replies.qsize()))]
                in_flight -= len(rows)
                if error := next((row for row in rows if isinstance(row, BaseException)), None):
                    raise error
                if self.client.take_outage():  # it may have come back with other weights
                    self.check()
                unfinished = []
                for row, completion in zip(rows, self._completions(rows, decoding), strict=True):
                    if _has_ended(row, completion, decoding):
                        yield row.key, completion
                    else:
                        unfinished.append(row)

    def _extend(self, row: _Row, decoding: Decoding) -> _Row:
        request, ids = row.request, row.ids
        limit = request.max_new_tokens - len(ids)
        limit = min(limit, max(_FIRST_PART, len(ids))) if decoding.threshold else limit
        prompt = np.asarray(request.prompt_ids).tolist() + ids
        more = self.client.generate(prompt, limit, derive_seed(request.seed, len(ids)), decoding)
        ids += more[: next((n + 1 for n, token in enumerate(more) if token in decoding.stop_ids), None)]
        return row

    def _completions(self, rows: list[_Row], decoding: Decoding) -> list[Completion]:
        if not (decoding.confidences or decoding.alternatives):
            return [complete(row.ids, [1.0] * len(row.ids), decoding) for row in rows]
        return rescore(self.model(), [row.request.prompt_ids for row in rows], [row.ids for row in rows], decoding)


def _has_ended(row: _Row, completion: Completion, decoding: Decoding) -> bool:
    """By our rules alone. If the server stopped for a reason of its own, it is asked to go on."""
    if completion.finish != "length" or len(row.ids) >= row.request.max_new_tokens:
        return True
    return bool(decoding.has_stop and decoding.has_stop(row.ids[-STOP_WINDOW:]))
