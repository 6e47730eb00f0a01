"""The responses that a build is to have: a problem, its prompt, and perhaps the response itself."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.pairs.files import Summary, require_pairs
from cgpo_lightning.pairs.options import DataOptions
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.run import Round
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.cache import derive_seed
from cgpo_lightning.storage.tables import Row, read_rows

OVER_LONG = "over-long"
HELD_OUT = "also in the validation problems"


@dataclass(frozen=True, slots=True)
class Prompt:
    problem: Problem
    ids: np.ndarray
    occurrence: int
    sample: int
    response_ids: np.ndarray | None = None

    def seed(self, data_seed: int, *purpose: str) -> int:
        return derive_seed(data_seed, self.problem.id, self.occurrence, self.sample, *purpose)


def read_prompts(
    options: DataOptions,
    problems: Sequence[Problem],
    responder: Responder,
    summary: Summary,
    held_out: Set[str],
    part: Round,
) -> list[Prompt]:
    """The samples of one round. A problem's samples go to different rounds, and so do neighbouring problems."""
    require(
        options.problems or options.samples, "Set data.problems (a file, a hub data set or arithmetic) or data.pairs."
    )
    rows = _given(options, responder, problems) if options.samples else _wanted(options, responder, problems)
    prompts, seen = [], Counter[str]()
    for index, (problem, ids, response) in enumerate(rows):
        occurrence, sample = divmod(seen[key := problem.id], options.samples_per_problem)
        seen[key] += 1
        if (index // options.samples_per_problem + sample) % part.count != part.number:
            continue
        if problem.loose_id in held_out:
            summary.drop(HELD_OUT)
        elif len(ids) + (1 if response is None else len(response)) > responder.max_length:
            summary.drop(OVER_LONG)
        elif response is not None and not len(response):
            summary.drop("with an empty response")
        else:
            prompts.append(Prompt(problem, ids, occurrence, sample, response))
    require(seen, f"{options.samples} has no rows. It needs at least one question with its response.")
    require(seen.total() >= part.count, f"data.rounds={part.count} is more than there are samples. Lower it.")
    require_pairs(len(prompts), summary)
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


def _wanted(
    options: DataOptions, responder: Responder, problems: Sequence[Problem]
) -> Iterator[tuple[Problem, np.ndarray, None]]:
    for problem, ids in zip(problems, responder.prompt_ids(problems), strict=True):
        yield from [(problem, ids, None)] * options.samples_per_problem


def _given(
    options: DataOptions, responder: Responder, problems: Sequence[Problem]
) -> Iterator[tuple[Problem, np.ndarray, np.ndarray]]:
    assert options.samples
    known = {problem.id: problem for problem in problems}
    task = options.for_model(vars(responder.prompter.prompting))
    beside_a_prompt = replace(task, question_column="question")  # `prompt` is often the engine's input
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
        yield problem, ids, np.array(response, dtype=np.int32)


def _response_ids(row: Row, problem: Problem, prompt_ids: list[int], responder: Responder) -> list[int]:
    if row.get("response_ids") is not None:
        ids = read_ids(row, "response_ids", responder)
    else:
        text = row.text(row.column(["response"], remedy="Give `response` (text) or `response_ids`.")) or ""
        [ids] = responder.prompter.encode([responder.prompter.text(problem) + text])
        if ids[: len(prompt_ids)] == prompt_ids:
            ids = ids[len(prompt_ids) :]
        else:  # the join merged tokens that the engine had apart
            ids = responder.tokenizer.encode(text, add_special_tokens=False)
        if row.get("finish_reason") == "stop" and responder.end_id is not None:
            ids.append(responder.end_id)
    return ids[: next((i + 1 for i, token in enumerate(ids) if token in responder.stop_ids), None)]
