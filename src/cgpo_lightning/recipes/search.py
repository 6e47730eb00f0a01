"""The default recipe: learn from the solutions at hand, then search for right responses to the other problems.

The search is best-first. It forks a wrong response where the model gave up least, and then forks the forks. Each round
trains on what it found, and fills up with the earlier finds that have been trained on least.
"""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import pyarrow.parquet as pq

from cgpo_lightning.errors import require
from cgpo_lightning.grading import require_gradable
from cgpo_lightning.pairs.files import read_summary
from cgpo_lightning.recipes.best_first import BestFirst
from cgpo_lightning.recipes.corpus import Corpus
from cgpo_lightning.recipes.exploring import Response
from cgpo_lightning.recipes.interface import Draft, Recipe
from cgpo_lightning.recipes.options import DataOptions
from cgpo_lightning.recipes.prompts import Prompt
from cgpo_lightning.recipes.solutions import ResponseKey, checked_solutions
from cgpo_lightning.recipes.tools import Tools
from cgpo_lightning.recipes.work import Decode, Lengths, Train, Work

_ALTERNATIVES = 4
_TRIES, _TRIES_ON_A_BUDGET = 6, 16  # of what later tries find, nearly half is right only by luck
_MOST_PASSES = 4
_LEAST_ROWS = 256  # that a round trains on, counting passes. Fewer would be too few steps to learn anything.
_TUNED_WIDTH = 576  # Adam's best rate falls in proportion to the width
_RATE_WITH_SOLUTIONS, _LEAST_SOLUTIONS = 1e-4, 32
_RATE_WITHOUT = 6e-5  # a model that learns only from itself forgets more than it gains at the higher rate


@dataclass(frozen=True)
class Search(Recipe):
    """Solutions first, then best-first search. It needs answers or a checker for the problems that have no solution."""

    forks: bool = True
    """Set to false to sample each try afresh. Without `checks_sums` too, that is rejection sampling."""

    checks_sums: bool = True
    """Where the answer is a number, a false written sum is corrected, and a response that has one is not right."""

    reads: ClassVar = {"budget", "solution_column"}
    compares: ClassVar = False
    slows_after_harm: ClassVar = True

    def defaults(self, corpus: Corpus, *, lora: bool) -> dict[str, Any]:
        options, problems = corpus.options, corpus.problems
        require(options.problems, "Set data.problems (a file, a hub data set or arithmetic) or data.pairs.")
        solved = sum(bool(corpus.solutions.of(problem)) for problem in problems)
        require(
            solved or not options.solution_column,
            f"data.solution_column={options.solution_column} is empty in every row. Name the column of the solutions.",
        )
        width = corpus.source.config.get_text_config().hidden_size
        rate = _RATE_WITH_SOLUTIONS if solved >= min(_LEAST_SOLUTIONS, len(problems)) else _RATE_WITHOUT
        spare = 0 if options.validation_problems else len(corpus.can_hold_out)
        return super().defaults(corpus, lora=lora) | {
            "data.hold_out": min(500, max(20, spare // 10)) if spare >= 100 else None,
            "data.rounds": 6 if solved == len(problems) else 8,
            "data.temperature": 0.7,
            "data.pairs_per_step": min(128, max(16, len(problems) // 64)),
            "model.learning_rate": float(f"{rate * _TUNED_WIDTH / width * (10 if lora else 1):.2g}"),
            "model.warmup_ratio": 0.02,
        }

    def describe(self, options: DataOptions) -> str:
        return "on given solutions and on the right responses that a search found, which is not the paper's method"

    def grow(self, tools: Tools) -> Iterator[Draft]:
        prompts = {prompt.problem.id: prompt for prompt in reversed(tools.all_prompts)}
        solutions = checked_solutions(tools, tools.all_prompts[::-1])
        has_solution = {key for key, _ in solutions}
        without_solution = [prompt for key, prompt in prompts.items() if key not in has_solution]
        most_rows, tools.summary.problems = len(solutions) + len(without_solution), len(prompts)
        if tools.earlier:  # the first round has checked the solutions
            tools.summary.computed.clear()
        else:
            tools.summary.drop("repeats of a problem that add no solution", len(tools.all_prompts) - most_rows)
        found, uses = _earlier_rows(tools.earlier, has_solution)

        require_gradable([p.problem for p in without_solution], "training with no solution and no data.reward")
        tried = {}
        for prompt, responses in self._search(tools, without_solution, found, bool(solutions)):
            key, best = prompt.problem.id, max(responses, key=lambda response: response.score)
            # Short of a right response, one counts if it beats both the model's own first try and what is known.
            if best.right or best.score > max(responses[0].score, found[key].score if key in found else 0):
                found[key], uses[key, tuple(best.ids)], tried[key] = best, -1, responses
            else:
                yield {"dropped": "not solved"}

        scores = dict.fromkeys(solutions, 1.0) | {(key, tuple(best.ids)): best.score for key, best in found.items()}
        weights = _by_length(scores) if len(solutions) > len(without_solution) else scores
        size = most_rows if tools.options.rounds == 1 else max(_LEAST_ROWS, len(tried), math.ceil(most_rows / 2))
        rng = random.Random(f"{tools.options.seed} {len(tools.earlier)}")
        chosen = sorted(rng.sample(list(scores), len(scores)), key=uses.__getitem__)[:size]
        tools.summary.passes = min(_MOST_PASSES, max(1, size // len(chosen))) if chosen and not tried else 1
        for key, ids in chosen:
            texts = [tools.responder.continuation_text(prompts[key].ids, one.ids) for one in tried.get(key, ())]
            yield tools.tree(prompts[key], {ids: True}) | {
                "branch_scores": [scores[key, ids]],
                "branch_weights": [weights[key, ids]],
                "tried": texts or None,
            }

    def _search(
        self, tools: Tools, prompts: list[Prompt], found: dict[str, Response], has_solutions: bool
    ) -> Iterator[tuple[Prompt, list[Response]]]:
        """This round's part: at first a share of the problems, and in later rounds the unsolved ones again."""
        options, number = tools.options, len(tools.earlier)
        searching = search_rounds(options.rounds, has_solutions)
        if number not in searching:
            return
        turn, shares = searching.index(number), math.ceil(0.6 * len(searching))
        order = random.Random(options.seed).sample(prompts, len(prompts))
        todo = order[turn::shares] if turn < shares else random.Random(number).sample(order, len(order))
        todo = [prompt for prompt in todo if not (prompt.problem.id in found and found[prompt.problem.id].right)]
        if not todo:
            return
        spent = sum(read_summary(path).generated_tokens or 0 for path in tools.earlier)
        budget = options.budget and (options.budget - spent) / (len(searching) - turn)
        tools.summary.budget = None if budget is None else round(budget)
        # Problems that the search has failed on twice are sampled instead.
        samples = not self.forks or turn > shares
        # First tries are spread among the cheap forks. If all went first, a small budget would make no fork at all.
        entries = {prompt.problem.id: 2 * place / len(todo) for place, prompt in enumerate(todo)}
        tries = _TRIES_ON_A_BUDGET if budget else _TRIES
        # Solutions show how the user wants working to be written, so we add our own only where there are none.
        explorer = BestFirst(tries, not samples, self.checks_sums, entries, adds_working=not has_solutions)
        decoding = {} if samples else {"temperature": 0, "alternatives": _ALTERNATIVES}
        explored = [tree for tree in tools.explore(explorer, todo, budget=budget, **decoding) if tree[1]]
        tools.summary.count_solved([response.right for response in responses] for _, responses in explored)
        yield from explored

    def stages(self, options: DataOptions) -> list[str]:
        return ["solutions", "search"]

    def work(self, options: DataOptions, lengths: Lengths, count: float) -> Iterator[Work]:
        searched = count * (1 - lengths.with_solution)
        tokens = searched * (lengths.response + (1 - lengths.solved) * _TRIES * lengths.after_fork)
        tokens = options.budget / options.rounds if options.budget and searched else tokens
        if tokens:
            yield Decode("search", tokens / lengths.after_fork, lengths.after_fork, lengths.own_prompt / _TRIES)
        rows = count * max(1, options.rounds / 2)
        yield Train(rows, rows * (lengths.own_prompt + lengths.response))


def _earlier_rows(paths: Sequence[Path], has_solution: set[str]) -> tuple[dict[str, Response], Counter[ResponseKey]]:
    """The latest find for each problem that has no solution, and how often each response has been trained on."""
    found, uses = {}, Counter[ResponseKey]()
    for path in paths:
        for row in pq.read_table(path, columns=["problem_id", "chosen_ids", "branch_scores"]).to_pylist():
            uses[row["problem_id"], tuple(row["chosen_ids"])] += 1
            if row["problem_id"] not in has_solution:
                found[row["problem_id"]] = Response(row["chosen_ids"], 0, row["branch_scores"][0])
    return found, uses


def _by_length(scores: dict[ResponseKey, float]) -> dict[ResponseKey, float]:
    """Weights with which every token counts alike, for a job in which most rows have a solution.

    The loss is a mean over each response, which favours short ones. That suits finds, since any right response will do.
    Among given solutions, it would favour short answers such as `{}`.
    """
    mean_length = fmean(len(ids) for _, ids in scores)
    return {(key, ids): score * (len(ids) / mean_length) for (key, ids), score in scores.items()}


def search_rounds(rounds: int, has_solutions: bool) -> range:
    """Solutions have the first round to themselves, and the last quarter of the rounds only trains."""
    return range(has_solutions and rounds > 1, rounds - rounds // 4)
