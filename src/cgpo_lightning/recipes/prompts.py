"""The responses that a build is to have: a problem, its prompt, and perhaps the response itself."""

import json
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.problems.literal import LiteralEncoder
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.cache import derive_seed
from cgpo_lightning.storage.tables import Row, read_rows

if TYPE_CHECKING:
    from cgpo_lightning.recipes.tools import Tools

OVER_LONG = "over-long"
HELD_OUT = "held out for validation or testing"


@dataclass(frozen=True, slots=True)
class Prompt:
    problem: Problem
    ids: np.ndarray
    occurrence: int
    sample: int
    response_ids: np.ndarray | None = None

    def seed(self, data_seed: int, *purpose: str) -> int:
        return derive_seed(data_seed, self.problem.id, self.occurrence, self.sample, *purpose)


def read_prompts(tools: Tools, number: int | None) -> list[Prompt]:
    """The samples of the round with this number, or with None those of all rounds."""
    options, summary = tools.options, tools.summary
    require(
        options.problems or options.samples, "Set data.problems (a file, a hub data set or arithmetic) or data.pairs."
    )
    prompts = []
    for prompt in (_given if options.samples else _dealt)(tools, number):
        length = 1 if prompt.response_ids is None else len(prompt.response_ids)
        if prompt.problem in tools.held_out:
            summary.drop(HELD_OUT)
        elif len(prompt.ids) + length > tools.responder.max_length:
            summary.drop(OVER_LONG)
        elif not length:
            summary.drop("with an empty response")
        else:
            prompts.append(prompt)
    return prompts


def read_ids(row: Row, column: str, responder: Responder) -> list[int]:
    ids = row[column]
    try:
        ids = json.loads(ids) if isinstance(ids, str) else ids  # as a CSV holds a list
    except ValueError, RecursionError:
        ids = None
    if isinstance(ids, list) and float in map(type, ids):  # as pandas can write them
        ids = [int(i) if isinstance(i, float) and i.is_integer() else i for i in ids]
    if not isinstance(ids, list) or set(map(type, ids)) - {int}:
        raise CGPOError(f"{row.where}: `{column}` must be a list of whole numbers, such as [1, 2, 3].")
    responder.check_ids(ids, f"{row.where}, `{column}`")
    return ids


def _dealt(tools: Tools, number: int | None) -> Iterator[Prompt]:
    """Samples are dealt to the rounds in turn, with the problems in a seeded order."""
    options, problems = tools.options, tools.corpus.problems
    count = options.samples_per_problem
    places = random.Random(options.seed).sample(range(len(problems)), len(problems))
    seen = Counter[str]()
    wanted = []
    for problem, place in zip(problems, places, strict=True):
        if samples := [n for n in range(count) if number in (None, (place * count + n) % options.rounds)]:
            wanted.append((problem, seen[problem.id], samples))
        seen[problem.id] += 1
    encoded = tools.responder.prompt_ids([problem for problem, *_ in wanted])
    for (problem, occurrence, samples), ids in zip(wanted, encoded, strict=True):
        yield from (Prompt(problem, ids, occurrence, sample) for sample in samples)


def _given(tools: Tools, _: int | None) -> Iterator[Prompt]:
    options, responder = tools.options, tools.responder
    assert options.samples
    known = {problem.id: problem for problem in tools.corpus.problems}
    task = tools.corpus.task
    beside_a_prompt = replace(task, question_column="question")  # `prompt` is often the engine's input
    seen = Counter[str]()
    for row in islice(read_rows(options.samples), None if known else options.limit):
        reader = beside_a_prompt if "question" in row and (options.question_column or "").lower() not in row else task
        if known:
            key = row.text("problem_id") or reader.problem(row).id
            require(
                key in known, f"{row.where}: its question is not in {options.problems}. Unset data.problems, or add it."
            )
            problem = known[key]
        else:
            problem = reader.problem(row)
        [ids] = responder.prompt_ids([problem])
        response = _response_ids(row, problem, ids.tolist(), responder)
        require(
            len(response) <= options.max_new_tokens,
            f"{row.where}: the response has {len(response)} tokens. Raise data.max_new_tokens to at least that.",
        )
        occurrence, sample = divmod(seen[problem.id], options.samples_per_problem)
        seen[problem.id] += 1
        yield Prompt(problem, ids, occurrence, sample, np.array(response, dtype=np.int32))
    require(seen, f"{options.samples} has no rows. It needs at least one question with its response.")


def response_ids(problem: Problem, prompt_ids: list[int], text: str, responder: Responder) -> list[int]:
    [ids] = responder.prompter.encode([responder.prompter.text(problem) + text])
    if ids[: len(prompt_ids)] == prompt_ids:
        return ids[len(prompt_ids) :]
    return LiteralEncoder(responder.tokenizer).encode([text])[0]  # the join merged tokens that generation has apart


def _response_ids(row: Row, problem: Problem, prompt_ids: list[int], responder: Responder) -> list[int]:
    if row.get("response_ids") is not None:
        ids = read_ids(row, "response_ids", responder)
    else:
        text = row.text(row.column(["response"], remedy="Give `response` (text) or `response_ids`.")) or ""
        ids = responder.closed(response_ids(problem, prompt_ids, text, responder), str(row.get("finish_reason")))
    return ids[: next((i + 1 for i, token in enumerate(ids) if token in responder.stop_ids), None)]
