"""Right responses that the user holds: a column of worked solutions, or a gold that is itself the response."""

import re
from collections import Counter
from collections.abc import Sequence

import pyarrow as pa

from cgpo_lightning.grading import require_gradable, solution_of
from cgpo_lightning.grading.kinds import read_gold
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.recipes.options import DataOptions
from cgpo_lightning.recipes.prompts import OVER_LONG, Prompt, response_ids
from cgpo_lightning.recipes.tools import Tools
from cgpo_lightning.storage.shards import Advance, ids_digest
from cgpo_lightning.storage.tables import Row

_ROWS_IN_A_CLASS = 5  # the least that there are on average
_FORMULA = re.compile(r"[\\^=*$]|^[-(\[]?\d+\w?\b")  # such as x^2, 6x or (1, 2)

ResponseKey = tuple[str, tuple[int, ...]]
"""A problem's id, and the token ids of a response to it."""


def solution_texts(problems: Sequence[Problem], options: DataOptions) -> list[str | None]:
    """For each problem, its written solution or else a gold that is itself a response."""
    column, classes = (options.solution_column or "solution").strip().lower(), _classes(problems)

    def solution(problem: Problem) -> str | None:
        if text := Row(problem.row, problem.where).text(column):
            return text.replace("\r\n", "\n").strip()
        return solution_of(problem) or (problem.answer if problem.answer in classes else None)

    return list(map(solution, problems))


def _classes(problems: Sequence[Problem]) -> set[str]:
    """The labels, if most answers are the same few names. Taken alone, `C++` or `P1` could be a computed result."""
    counts = Counter(problem.answer for problem in problems if problem.answer)
    names = {answer for answer in counts if not _FORMULA.search(answer) and read_gold(answer)[0] != "number"}
    rows = sum(counts[name] for name in names)
    return names if rows >= max(_ROWS_IN_A_CLASS * len(names), counts.total() / 2) else set()


def checked_solutions(tools: Tools, prompts: Sequence[Prompt]) -> list[ResponseKey]:
    """Each different solution that passes its row's grader. The first round counts those that are left out."""
    responder, prompter = tools.responder, tools.responder.prompter
    given = []
    for prompt, text in zip(prompts, solution_texts([p.problem for p in prompts], tools.options), strict=True):
        if text:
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
