"""The verified recipe, for problems with answers: train on the responses that are right, and fork to find more.

A problem that its samples do not solve is forked, and the other probable tokens there are each continued greedily.
Every right response is trained on whole. Where a fork parts a wrong path from a right one, the first few tokens of
the two also make a pair.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import pyarrow as pa

from cgpo_lightning import method
from cgpo_lightning.grading import Grader, require_gradable
from cgpo_lightning.models.tree import Ids
from cgpo_lightning.pairs.branches import fork_columns, pair_text
from cgpo_lightning.pairs.build import Build
from cgpo_lightning.pairs.files import draft_tables
from cgpo_lightning.pairs.forks import Forks
from cgpo_lightning.pairs.prompts import Prompt
from cgpo_lightning.pairs.schema import FLOATS, IDS, SIDES
from cgpo_lightning.rewards import Fork
from cgpo_lightning.rewards.playing import Trial, continue_forks, graded
from cgpo_lightning.sampling.interface import Completion, Decoding, usage_of
from cgpo_lightning.storage.shards import Advance, Stage

MOST_PAIR_TOKENS = 8
"""Both branches of a pair have the same length, at most this. Whole responses would teach brevity."""
_ROLLOUTS = pa.schema(
    {"places": IDS, "ids": pa.list_(IDS), "confidences": pa.list_(FLOATS), "right": pa.list_(pa.bool_())}
)


class VerifiedBuild(Build):
    def check(self) -> None:
        problems = [prompt.problem for prompt in self.prompts]
        require_gradable(problems, "training with no data.reward (such as ASPRML or LogitsReward)")

    def grow(self, threshold: float) -> Iterator[pa.Table]:
        key = self.samples.folder.name, self.content(self.samples, ["ids"]), self.problems_digest, self.grader_identity
        with Grader() as self._grader:
            grades = self.run(self.stage("grades", key, len(self.prompts)), self._grade_samples)
            right = [verdict for table in grades.tables() for verdict in table[0].to_pylist()]
            unsolved = {group[0] for group in self._problems() if not any(right[index] for index in group)}
            forks = Forks(self, unsolved if self.options.candidates else ())
            stage = self.stage("rollouts", (grades.folder.name, forks.key, self.options.candidates), len(forks.places))
            rollouts = self.stream(stage, lambda spans: self._roll_out(forks, spans), _ROLLOUTS)
        return draft_tables(self._rows(right, forks, rollouts, threshold))

    def _problems(self) -> Iterator[list[int]]:
        """The indices of each problem's samples."""
        names = [(prompt.problem.id, prompt.occurrence) for prompt in self.prompts]
        return (list(group) for _, group in groupby(range(len(names)), names.__getitem__))

    def _closed(self, ids: list[int], finish: str) -> list[int]:
        """A response that ended at a stop string gets the end token, so that the model learns to end there."""
        return [*ids, self.responder.end_id] if finish == "stop" and self.responder.end_id is not None else ids

    def _responses(self, samples: pa.Table) -> Iterator[list[int]]:
        return (self._closed(**row) for row in samples.to_pylist())

    def _text(self, prompt_ids: Ids, ids: list[int]) -> str:
        """What is graded. A response that was cut off is never right, since it would teach the model not to finish."""
        return self.responder.response_text(prompt_ids, ids) if ids[-1] in self.responder.stop_ids else ""

    def _grade_samples(self, span: range, advance: Advance) -> pa.Table:
        prompts, responses = self.prompts[span.start : span.stop], self.samples.read(span, ["ids", "finish"])
        texts = [self._text(p.ids, ids) for p, ids in zip(prompts, self._responses(responses), strict=True)]
        return pa.table({"right": self._grader.grade(texts, [prompt.problem.gold for prompt in prompts])})

    def _roll_out(self, forks: Forks, spans: Iterable[range]) -> Iterator[tuple[int, dict[str, Any]]]:
        """For each fork: the places of the candidates that were tried, and each one's ids, confidences and verdict."""
        count, responder = self.options.candidates, self.responder

        def planned() -> Iterator[tuple[tuple[int, list[int]], Fork, list[Trial]]]:
            for index, fork, response in forks.each(spans, count + 1):
                sampled = response["response_ids"][len(fork.response_ids)]
                places = [place for place, token in enumerate(fork.candidate_ids) if token != sampled][:count]
                yield (index, places), fork, [(place, 0) for place in places]

        def text(fork: Fork, rollout: Completion) -> str:
            return self._text(fork.prompt_ids, fork.response_ids + self._closed(rollout.ids, rollout.finish))

        played = continue_forks(responder, planned(), Decoding(stop_ids=responder.stop_ids, temperature=0))
        for (index, places), _, rollouts, right in graded(played, self._grader, text):
            ids, confidences = [self._closed(r.ids, r.finish) for r in rollouts], [r.confidences for r in rollouts]
            row = {"places": places, "ids": ids, "confidences": confidences, "right": right}
            yield index, row | {"usage": usage_of(rollouts)}

    def _rows(self, right: list[bool], forks: Forks, rollouts: Stage, threshold: float) -> Iterator[dict[str, Any]]:
        """Each problem's tree of responses, and then the pairs at its forks."""
        samples = (ids for table in self.samples.tables(["ids", "finish"]) for ids in self._responses(table))
        count, full, verdicts = self.options.candidates + 1, self.options.branches == "full", []
        tried_at = (row for table in rollouts.tables() for row in table.to_pylist())
        forked = ((fork, response, next(tried_at)) for _, fork, response in forks.each(rollouts.spans, count))
        fork_counts = Counter(place.response for place in forks.places)
        for group in self._problems():
            known = {tuple(next(samples)): right[index] for index in group}
            own = [next(forked) for _ in range(fork_counts[group[0]])]
            for fork, _, tried in own:
                known |= {(*fork.response_ids, *ids): v for ids, v in zip(tried["ids"], tried["right"], strict=True)}
            verdicts.append(list(known.values()))
            yield self._tree(self.prompts[group[0]], known, full=full)
            yield from filter(None, (_pair(*parts, threshold) for parts in own if not full))
        self.summary.count_solved(verdicts)

    def _tree(self, prompt: Prompt, known: dict[tuple[int, ...], bool], *, full: bool) -> dict[str, Any]:
        """With `full` the wrong responses are kept too, as rejected branches, and a problem needs both kinds."""
        if not any(known.values()) or (full and all(known.values())):
            return {"dropped": "always solved" if any(known.values()) else "never solved"}
        kept = {ids: verdict for ids, verdict in known.items() if verdict or full}
        row = {"prefix_ids": prompt.ids.tolist(), "branch_ids": list(kept), "branch_labels": list(kept.values())}
        row |= {f"{s}_ids": next((i for i in kept if kept[i] == (s == "chosen")), None) for s in SIDES}
        about = {"problem_id": prompt.problem.id, "question": prompt.problem.question, "prompt_length": len(prompt.ids)}
        return row | about | pair_text(row, self.responder)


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
