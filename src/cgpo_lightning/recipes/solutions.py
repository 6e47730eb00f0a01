"""The solutions that the user holds, encoded and checked by the grader."""

from collections.abc import Sequence

import pyarrow as pa

from cgpo_lightning.grading import require_gradable
from cgpo_lightning.recipes.prompts import OVER_LONG, Prompt, response_ids
from cgpo_lightning.recipes.tools import Tools
from cgpo_lightning.storage.shards import Advance, ids_digest

ResponseKey = tuple[str, tuple[int, ...]]
"""A problem's id, and the token ids of a response to it."""


def checked_solutions(tools: Tools, prompts: Sequence[Prompt]) -> list[ResponseKey]:
    """Each different solution that passes its row's grader. The first round counts those that are left out."""
    responder, prompter = tools.responder, tools.responder.prompter
    given = []
    for prompt in prompts:
        if text := tools.corpus.solutions.of(prompt.problem):
            ids = response_ids(
                prompt.problem, prompt.ids.tolist(), prompter.as_response(prompt.problem, text), responder
            )
            given.append((prompt, responder.closed(ids, "stop")))
    require_gradable([prompt.problem for prompt, _ in given if prompt.problem.gold], "checking the solutions")

    def check(span: range, _: Advance) -> pa.Table:
        graded = [index for index in span if given[index][0].problem.gold]  # a row with no answer is taken on trust
        texts = [responder.response_text(given[index][0].ids, given[index][1]) for index in graded]
        verdicts = dict(zip(graded, tools.grader.grade(texts, [given[i][0].problem.gold for i in graded]), strict=True))
        return pa.table({"right": [verdicts.get(index, True) for index in span]})

    key = tools.sampling_key([prompt for prompt, _ in given])[1], ids_digest(ids for _, ids in given)
    stage = tools.run(tools.stage("solutions", (key, tools.grading_key([p for p, _ in given])), len(given)), check)
    verdicts = (verdict for table in stage.tables() for verdict in table[0].to_pylist())
    solutions = []
    for (prompt, ids), right in zip(given, verdicts, strict=True):
        if right and len(prompt.ids) + len(ids) <= responder.max_length:
            solutions.append((prompt.problem.id, tuple(ids)))
        elif not tools.earlier:
            tools.summary.drop(f"solutions that are {OVER_LONG}" if right else "solutions that are graded wrong")
    return list(dict.fromkeys(solutions))
