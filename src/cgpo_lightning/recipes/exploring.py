"""Growing each problem's tree of responses, where a problem's next request follows from its own verdicts.

All problems share one stream of the sampler, so none waits for another. A fork starts from the pages of its parent.
"""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from cgpo_lightning.grading import Grader, Verdicts
from cgpo_lightning.pairs.schema import IDS
from cgpo_lightning.problems.thoughts import after_thinking
from cgpo_lightning.recipes.prompts import Prompt, response_ids
from cgpo_lightning.sampling.interface import Alternatives, Completion, Decoding, Request
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.shards import Advance

if TYPE_CHECKING:
    from cgpo_lightning.recipes.options import DataOptions

RESPONSES_SCHEMA = pa.schema({"responses": pa.list_(pa.struct({"ids": IDS, "given": pa.int32(), "score": "double"}))})
_MOST_IN_GRADING = 64
_LEAST_PART = 16


@dataclass(frozen=True)
class Start:
    """A request for one response."""

    ids: Sequence[int] = ()
    """The tokens that it begins with. To fork a response, give its start and then another token."""
    priority: float = 0
    """Of the requests of all problems, the lowest goes first. This decides which are made before the budget ends."""
    text: str = ""
    """Text that follows the ids."""


@dataclass
class Response:
    ids: list[int]
    given: int
    """How many of the first ids came from the Start."""
    score: float = 0
    """The grader's. A response that was cut off scores 0, since it would teach the model not to finish."""
    alternatives: list[Alternatives] = field(default_factory=list)
    """For each token after the given ones. Only the explorer sees these, since they are not stored."""
    pieces: list[str] = field(default_factory=list)
    """Each token's text. This and the next are not stored either."""
    after_thought: str = ""
    """Its text, less any thought."""

    @property
    def right(self) -> bool:
        return self.score == 1


Explorer = Callable[[Prompt], Generator[Start, Response]]


@dataclass
class _Tree:
    prompt: Prompt
    starts: Generator[Start, Response]
    responses: list[Response] = field(default_factory=list)
    """The last one may be under way."""


class Exploration:
    def __init__(
        self, responder: Responder, grader: Grader, options: DataOptions, budget: float | None, advance: Advance
    ) -> None:
        self.responder, self.grader, self.options, self.advance = responder, grader, options, advance
        self.tokens_left = np.inf if budget is None else max(0, budget)
        """Less all that the requests under way may still generate, so that the budget is never overrun."""
        self.ready: list[tuple[float, int, _Tree]] = []
        self.grading = deque[tuple[_Tree, Verdicts]]()
        self.arrivals, self.counts = count(), Counter[str]()

    def run(self, explorer: Explorer, prompts: Sequence[Prompt], decoding: dict[str, Any]) -> pa.Table:
        trees = [_Tree(prompt, explorer(prompt)) for prompt in prompts]
        for tree in trees:
            self._ask(tree, None)
        stream = self.responder.stream(self._requests(), Decoding(stop_ids=self.responder.stop_ids, **decoding))
        for (tree, limit), [completion] in stream:
            assert completion
            self.tokens_left += limit - len(completion.ids)
            self.counts.update({"under way": -1, "tokens": len(completion.ids), "ended": completion.finish != "length"})
            self._extend(tree, completion)
        while self.grading:
            self._settle()
        for *_, tree in self.ready:  # the budget ended before these did
            tree.responses.pop()
        rows = [[vars(response) for response in tree.responses] for tree in trees]
        return pa.table([rows], schema=RESPONSES_SCHEMA)

    def _requests(self) -> Iterator[tuple[tuple[_Tree, int], list[Request]] | None]:
        """Verdicts are collected by these counts, and not as they arrive, so that timing cannot change the result."""
        while True:
            # Once the budget is scarce, each verdict must have its say in how the rest is spent.
            pending = min(_MOST_IN_GRADING, self.tokens_left / self.options.max_new_tokens) if self.ready else 0
            while len(self.grading) > pending:
                self._settle()
            if not self.ready or not (limit := self._limit(self.ready[0][-1])):
                yield None
                continue
            *_, tree = heapq.heappop(self.ready)
            ids = tree.responses[-1].ids
            self.tokens_left -= limit
            self.counts["under way"] += 1
            seed = tree.prompt.seed(self.options.seed, f"response {len(tree.responses)} from {len(ids)}")
            yield (tree, limit), [Request([*tree.prompt.ids, *ids], limit, seed, begun=len(ids))]

    def _limit(self, tree: _Tree) -> int:
        """How many tokens to ask for, or 0 to wait. On a budget, a response of over twice the usual length takes parts.

        Longer parts would reserve the budget for a few rows. Shorter ones would begin more responses than it can end.
        """
        limit = self._room(tree)
        if self.tokens_left < np.inf and self.counts["ended"]:
            limit = min(limit, max(_LEAST_PART, 2 * self.counts["tokens"] // self.counts["ended"]))
        return 0 if limit > self.tokens_left and self.counts["under way"] else int(min(limit, self.tokens_left))

    def _room(self, tree: _Tree) -> int:
        limit = self.responder.response_limit(len(tree.prompt.ids), self.options.max_new_tokens)
        return limit - len(tree.responses[-1].ids)

    def _extend(self, tree: _Tree, completion: Completion) -> None:
        self.responder.usage["tokens"] += len(completion.ids)
        response = tree.responses[-1]
        response.ids += self.responder.closed(completion.ids, completion.finish)
        response.alternatives += completion.alternatives
        self._go_on(tree, -np.inf, ended=completion.finish == "stop")

    def _go_on(self, tree: _Tree, priority: float, *, ended: bool = False) -> None:
        """Queue the tree's last response for more tokens or, if it has ended, for its verdict."""
        ids = tree.responses[-1].ids
        ended = ended or not self.responder.stop_ids.isdisjoint(ids[-1:])
        if not ended and self._room(tree) > 0:
            heapq.heappush(self.ready, (priority, next(self.arrivals), tree))
            return
        self.responder.usage.update(sequences=1, cut_off=not ended)
        response, text = tree.responses[-1], self.responder.response_text(tree.prompt.ids, ids)
        response.pieces, response.after_thought = self.responder.token_texts(ids), after_thinking(text)
        self.grading.append((tree, self.grader.submit([text if ended else ""], [tree.prompt.problem.gold])))

    def _settle(self) -> None:
        tree, verdicts = self.grading.popleft()
        response = tree.responses[-1]
        response.score = verdicts.scores()[0] or 0
        self._ask(tree, response)

    def _ask(self, tree: _Tree, last: Any) -> None:
        try:
            start = tree.starts.send(last)
        except StopIteration:
            self.advance(1)
            return
        ids, prompt = list(start.ids), tree.prompt
        if start.text:
            text = self.responder.continuation_text(prompt.ids, ids) + start.text
            ids = response_ids(prompt.problem, prompt.ids.tolist(), text, self.responder)
        tree.responses.append(Response(ids, given=len(ids)))
        self._go_on(tree, start.priority)
