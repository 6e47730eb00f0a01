"""The verified recipe, for problems with answers: train on the responses that are right, and fork to find more.

A problem that its samples do not solve is forked, and the other probable tokens there are each continued greedily.
Every right response is trained on whole. Where a fork parts a wrong path from a right one, the first few tokens of
the two also make a pair.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from typing import Any, ClassVar

import pyarrow as pa

from cgpo_lightning import method
from cgpo_lightning.grading import require_gradable
from cgpo_lightning.models.tree import Ids
from cgpo_lightning.pairs.schema import FLOATS, IDS, SIDES
from cgpo_lightning.recipes.branches import fork_columns, pair_text
from cgpo_lightning.recipes.corpus import Corpus
from cgpo_lightning.recipes.forks import Forks
from cgpo_lightning.recipes.interface import FORK_OPTIONS, Draft, Recipe
from cgpo_lightning.recipes.options import DataOptions
from cgpo_lightning.recipes.samples import sampling_work
from cgpo_lightning.recipes.tools import Tools
from cgpo_lightning.recipes.work import Decode, Lengths, Score, Train, Work
from cgpo_lightning.rewards import Fork
from cgpo_lightning.rewards.playing import Trial, continue_forks, scored
from cgpo_lightning.sampling.interface import Completion, Decoding, usage_of
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.shards import Advance, Stage

MOST_PAIR_TOKENS = 8
"""Both branches of a pair have the same length, at most this. Whole responses would teach brevity."""
_ROLLOUTS = pa.schema(
    {"places": IDS, "ids": pa.list_(IDS), "confidences": pa.list_(FLOATS), "right": pa.list_(pa.bool_())}
)


@dataclass(frozen=True)
class Verified(Recipe):
    """Samples, and one fork of each problem that they do not solve. With `data.candidates=0`, rejection sampling."""

    reads: ClassVar = FORK_OPTIONS

    def defaults(self, corpus: Corpus, *, lora: bool) -> dict[str, Any]:
        return super().defaults(corpus, lora=lora) | {"data.candidates": 2}

    def describe(self, options: DataOptions) -> str:
        return "on its own right responses and on the pairs at their forks, which is not the paper's method"

    def stages(self, options: DataOptions) -> list[str]:
        return [
            "samples",
            "grades",
            *["candidates"] * bool(options.fork_rule),
            *["rollouts"] * bool(options.candidates),
        ]

    def grow(self, tools: Tools) -> Iterator[Draft]:
        """Each problem's tree of responses, and then the pairs at its forks."""
        options, prompts = tools.options, tools.prompts
        if not prompts:
            return
        require_gradable([p.problem for p in prompts], "training with no data.reward (such as ASPRML or LogitsReward)")
        samples, threshold = tools.sample()
        names = [(prompt.problem.id, prompt.occurrence) for prompt in prompts]
        groups = [list(group) for _, group in groupby(range(len(names)), names.__getitem__)]
        key = samples.folder.name, samples.content(["ids"]), *tools.grading_key(prompts)
        grades = tools.run(tools.stage("grades", key, len(prompts)), partial(_grade, tools, samples))
        right = [verdict for table in grades.tables() for verdict in table[0].to_pylist()]
        unsolved = {group[0] for group in groups if not any(right[index] for index in group)}
        forks = Forks(tools, samples, unsolved if options.candidates else ())
        stage = tools.stage("rollouts", (grades.folder.name, forks.key(), options.candidates), len(forks.places))
        rollouts = tools.stream(stage, partial(_roll_out, tools, forks), _ROLLOUTS)

        responses = (tools.responder.closed(**row) for t in samples.tables(["ids", "finish"]) for row in t.to_pylist())
        tried_at = (row for table in rollouts.tables() for row in table.to_pylist())
        each_fork = forks.each(rollouts.spans, options.candidates + 1)
        forked = ((fork, response, next(tried_at)) for _, fork, response in each_fork)
        fork_counts = Counter(place.response for place in forks.places)
        verdicts = []
        for group in groups:
            known = {tuple(next(responses)): right[index] for index in group}
            own = list(islice(forked, fork_counts[group[0]]))
            for fork, _, tried in own:
                known |= {(*fork.response_ids, *ids): v for ids, v in zip(tried["ids"], tried["right"], strict=True)}
            verdicts.append(list(known.values()))
            if not any(known.values()):
                yield {"dropped": "never solved"}
            elif options.branches == "full":  # the wrong responses are rejected branches
                yield {"dropped": "always solved"} if all(known.values()) else tools.tree(prompts[group[0]], known)
            else:
                yield tools.tree(prompts[group[0]], {ids: True for ids in known if known[ids]})
                yield from filter(None, (_pair(*parts, threshold) for parts in own))
        tools.summary.count_solved(verdicts)

    def work(self, options: DataOptions, lengths: Lengths, count: float) -> Iterator[Work]:
        yield sampling_work(options, lengths, count)
        unsolved = count * (1 - lengths.solved) * bool(options.candidates)
        rescued = unsolved * 0.55 * lengths.solved  # this rule fits SmolLM2-135M on arithmetic
        trees = count * lengths.solved + rescued
        paired = rescued / 2 * (lengths.before_fork + 2 * MOST_PAIR_TOKENS)
        if tries := options.candidates:
            yield Decode("rollouts", unsolved * tries, lengths.after_fork, lengths.before_fork / tries)
            yield Score("reference", paired)
        yield Train(trees + rescued / 2, trees * (lengths.own_prompt + lengths.response) + paired)


def _text(responder: Responder, prompt_ids: Ids, ids: list[int]) -> str:
    """What is graded. A response that was cut off is never right, since it would teach the model not to finish."""
    return responder.response_text(prompt_ids, ids) if ids[-1] in responder.stop_ids else ""


def _grade(tools: Tools, samples: Stage, span: range, _: Advance) -> pa.Table:
    prompts = tools.prompts[span.start : span.stop]
    responses = (tools.responder.closed(**row) for row in samples.take(span, ["ids", "finish"]).to_pylist())
    texts = [_text(tools.responder, prompt.ids, ids) for prompt, ids in zip(prompts, responses, strict=True)]
    return pa.table({"right": tools.grader.grade(texts, [prompt.problem.gold for prompt in prompts])})


def _roll_out(tools: Tools, forks: Forks, spans: Iterable[range]) -> Iterator[tuple[int, Draft]]:
    """For each fork: the places of the candidates that were tried, and each one's ids, confidences and verdict."""
    count, responder = tools.options.candidates, tools.responder

    def planned() -> Iterator[tuple[tuple[int, list[int]], Fork, list[Trial]]]:
        for index, fork, response in forks.each(spans, count + 1):
            sampled = response["response_ids"][len(fork.response_ids)]
            places = [place for place, token in enumerate(fork.candidate_ids) if token != sampled][:count]
            yield (index, places), fork, [(place, 0) for place in places]

    def text(fork: Fork, rollout: Completion) -> str:
        return _text(responder, fork.prompt_ids, fork.response_ids + responder.closed(rollout.ids, rollout.finish))

    played = continue_forks(responder, planned(), Decoding(stop_ids=responder.stop_ids, temperature=0))
    for (index, places), _, rollouts, scores in scored(played, tools.grader, text):
        right = [score == 1 for score in scores]
        ids = [responder.closed(rollout.ids, rollout.finish) for rollout in rollouts]
        row = {"places": places, "ids": ids, "confidences": [r.confidences for r in rollouts], "right": right}
        yield index, row | {"usage": usage_of(rollouts)}


def _pair(fork: Fork, response: dict[str, Any], tried: dict[str, Any], threshold: float) -> dict[str, Any] | None:
    """The sampled token is a candidate too, if the rest of its response is what greedy decoding would have written."""
    paths = {place: path for place, *path in zip(*(tried[name] for name in _ROLLOUTS.names), strict=True)}
    ids, confidences = (response[name][len(fork.response_ids) :] for name in ("response_ids", "confidences"))
    if ids[0] in fork.candidate_ids and all(value > 0.5 for value in confidences[1:]):
        paths[fork.candidate_ids.index(ids[0])] = [ids, confidences, False]
    places = sorted(paths)
    choice = method.preferred_rollout([paths[place][2] for place in places])
    if not choice:
        return None
    fork = replace(
        fork,
        candidate_ids=[fork.candidate_ids[place] for place in places],
        candidate_probabilities=[fork.candidate_probabilities[place] for place in places],
    )
    sides = {side: paths[places[index]] for side, index in zip(SIDES, choice, strict=True)}
    length = min(MOST_PAIR_TOKENS, *(method.step_length(path[1], threshold) for path in sides.values()))
    row = response | {"prefix_ids": fork.prompt_ids + fork.response_ids, "threshold": threshold}
    row["candidate_rewards"] = [float(paths[place][2]) for place in places]
    for (side, (ids, confidences, _)), index in zip(sides.items(), choice, strict=True):
        row |= {f"{side}_ids": ids[:length], f"{side}_confidences": confidences[:length], f"{side}_candidate": index}
    return row | fork_columns(fork, response["response_ids"]) | pair_text(row, fork.responder)
