"""Where responses are forked, and the candidate tokens there."""

from collections.abc import Container, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from cgpo_lightning import method
from cgpo_lightning.errors import require
from cgpo_lightning.rewards import Fork
from cgpo_lightning.sampling.draw import softmax, top_tokens
from cgpo_lightning.sampling.forcing import teacher_force
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.cache import digest
from cgpo_lightning.storage.shards import Advance, Stage
lazy from cgpo_lightning.recipes.tools import Tools


class Place(NamedTuple):
    response: int
    position: int
    number: int
    """Among the forks of its response."""


def fork_positions(rule: method.ForkRule | None, confidences: list[float], where: str) -> list[int]:
    """What the rule picks for one response, checked and in order."""
    picked = np.ravel((rule or method.least_confident)(confidences)).tolist()
    require(
        all(type(position) is int and 0 <= position < len(confidences) for position in picked),
        f"{where}: the fork rule gave {picked}. It must give whole numbers from 0 to {len(confidences) - 1} here.",
    )
    return sorted(set(picked))


@torch.no_grad()
def find_candidates(responder: Responder, prefixes: list[list[int]], temperature: float, count: int) -> pa.Table:
    """The most probable tokens after each prefix, from one forward pass."""
    found = {}
    for index, _, states in teacher_force(responder.model, prefixes, [[0]] * len(prefixes), temperature):
        [found[index]] = top_tokens(softmax(responder.model.head.logits(states), temperature), count)
    ids, probabilities = zip(*(found[index] for index in range(len(prefixes))), strict=True)
    return pa.table({"candidate_ids": ids, "candidate_probabilities": probabilities})


class Forks:
    def __init__(self, tools: Tools, samples: Stage, responses: Container[int]) -> None:
        """The forks that the rule picks in these of the samples."""
        self.tools, self._samples = tools, samples
        self.places: list[Place] = []
        self._stored = True
        """Whether the samples hold the candidates at every fork."""
        tables = self._samples.tables(["confidences", "candidate_ids"])
        sampled = (row.values() for table in tables for row in table.to_pylist())
        for index, (prompt, (confidences, top_ids)) in enumerate(zip(tools.prompts, sampled, strict=True)):
            if index in responses:
                positions = fork_positions(tools.options.fork_rule, confidences, prompt.problem.where)
                self.places += [Place(index, position, n) for n, position in enumerate(positions)]
                self._stored &= bool(top_ids) and positions == [np.argmin(confidences)]  # where the top tokens are from
                tools.summary.drop("with no place to fork", not positions)

    def key(self) -> tuple[str, str]:
        """A cache key for the forks. It runs the stage that finds their candidates."""
        if self._stored:
            everywhere = len(self.places) == self._samples.rows
            content = self._samples.content(["ids", "candidate_ids"])
            return self._samples.folder.name, content if everywhere else digest(content, self.places)
        return self._found.folder.name, self._found.content(["candidate_ids"])

    def read(self, span: range, count: int) -> list[Fork]:
        """With `count` candidates each."""
        tools = self.tools
        forks = []
        names = ["candidate_ids", "candidate_probabilities"]
        table = self.samples(span, names) if self._stored else self._found.read(span, names)
        for (place, ids), columns in zip(self._starts(span), table.to_pylist(), strict=True):
            prompt = tools.prompts[place.response]
            limit = tools.responder.response_limit(len(prompt.ids), tools.options.max_new_tokens)
            forks.append(
                Fork(
                    problem=prompt.problem,
                    prompt_ids=prompt.ids.tolist(),
                    response_ids=ids,
                    **{name: values[:count] for name, values in columns.items()},
                    responder=tools.responder,
                    temperature=tools.options.temperature,
                    tokens_left=limit - len(ids) - 1,
                    seed=prompt.seed(tools.options.seed, f"fork {place.number}" if place.number else "fork"),
                )
            )
        return forks

    def each(self, spans: Iterable[range], count: int) -> Iterator[tuple[int, Fork, dict[str, Any]]]:
        """Each fork's index, the fork, and the columns that describe its whole response."""
        for span in spans:
            yield from zip(span, self.read(span, count), self._responses(span), strict=True)

    def samples(self, span: range, columns: list[str]) -> pa.Table:
        """The row of the samples stage that each fork is in."""
        return self._samples.take([self.places[index].response for index in span], columns)

    def _responses(self, span: range) -> list[dict[str, Any]]:
        """The columns of a pairs file that describe each fork's whole response."""
        table = self.samples(span, ["ids", "confidences"]).rename_columns(["response_ids", "confidences"])
        return table.append_column(
            "sample", [[self.tools.prompts[self.places[i].response].sample for i in span]]
        ).to_pylist()

    def _starts(self, span: range) -> list[tuple[Place, list[int]]]:
        """Each fork's place, and its response up to there."""
        responses = self.samples(span, ["ids"])[0].to_pylist()
        return [(self.places[i], ids[: self.places[i].position]) for i, ids in zip(span, responses, strict=True)]

    @cached_property
    def _found(self) -> Stage:
        tools = self.tools

        def find(span: range, advance: Advance) -> pa.Table:
            prefixes = [[*tools.prompts[place.response].ids, *ids] for place, ids in self._starts(span)]
            table = find_candidates(tools.responder, prefixes, tools.options.temperature, tools.stored_candidates)
            advance(len(span))
            return table

        key = self._samples.folder.name, self._samples.content(["ids"]), digest(self.places)
        return tools.run(tools.stage("candidates", key, len(self.places)), find)
