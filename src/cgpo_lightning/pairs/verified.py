"""The verified recipe, for problems with answers: train on the responses that are right, and fork to find more.

A problem that its samples do not solve is forked, and the other probable tokens there are each continued greedily.
Every right response is trained on whole. Where a fork parts a wrong path from a right one, the first few tokens of
the two also make a pair.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import pyarrow as pa

from cgpo_lightning import method
from cgpo_lightning.grading import Grader, require_gradable
from cgpo_lightning.pairs.branches import fork_columns, pair_text
from cgpo_lightning.pairs.build import Build
from cgpo_lightning.pairs.files import draft_tables
from cgpo_lightning.pairs.forks import Forks
from cgpo_lightning.pairs.prompts import Prompt
from cgpo_lightning.pairs.schema import FLOATS, IDS, SIDES
from cgpo_lightning.rewards import Fork
from cgpo_lightning.sampling.interface import Decoding, Request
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
            rollouts = self.run(stage, lambda span, advance: self._roll_out(forks, span, advance))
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

    def _verdicts(self, prompts: list[Prompt], responses: list[list[int]]) -> list[bool]:
        """A response that was cut off is never trained on, since it would teach the model not to finish."""
        texts = [
            self.responder.response_text(prompt.ids, ids) if ids[-1] in self.responder.stop_ids else ""
            for prompt, ids in zip(prompts, responses, strict=True)
        ]
        return self._grader.grade(texts, [prompt.problem.gold for prompt in prompts])

    def _grade_samples(self, span: range, advance: Advance) -> pa.Table:
        responses = list(self._responses(self.samples.read(span, ["ids", "finish"])))
        return pa.table({"right": self._verdicts(self.prompts[span.start : span.stop], responses)})

    def _roll_out(self, forks: Forks, span: range, advance: Advance) -> pa.Table:
        """For each fork: the places of the candidates that were tried, and each one's ids, confidences and verdict."""
        count, stop_ids = self.options.candidates, self.responder.stop_ids
        trials, requests = list[tuple[int, Fork, int, list[int], list[float]]](), {}
        for index, fork, response in zip(span, forks.read(span, count + 1), forks.responses(span), strict=True):
            sampled = response["response_ids"][len(fork.response_ids)]
            for place in [n for n, token in enumerate(fork.candidate_ids) if token != sampled][:count]:
                token = fork.candidate_ids[place]
                if fork.tokens_left > 0 and token not in stop_ids:
                    requests[len(trials)] = Request(
                        [*fork.prompt_ids, *fork.response_ids, token], fork.tokens_left, 0, len(fork.response_ids) + 1
                    )
                trials.append((index, fork, place, [token], [fork.candidate_probabilities[place]]))
        finished = 0

        def tick(rollouts: int) -> None:
            nonlocal finished
            advance((finished + rollouts) // count - finished // count)
            finished += rollouts

        completions = self.responder.sample([*requests.values()], Decoding(stop_ids=stop_ids, temperature=0), tick)
        for number, completion in zip(requests, completions, strict=True):
            trials[number][3].extend(self._closed(completion.ids, completion.finish))
            trials[number][4].extend(completion.confidences)
        prompts = [self.prompts[forks.places[index].response] for index, *_ in trials]
        verdicts = self._verdicts(prompts, [fork.response_ids + ids for _, fork, _, ids, _ in trials])
        rows: dict[int, dict[str, list[Any]]] = {index: {name: [] for name in _ROLLOUTS.names} for index in span}
        for (index, _, *values), verdict in zip(trials, verdicts, strict=True):
            for column, value in zip(rows[index].values(), (*values, verdict), strict=True):
                column.append(value)
        return pa.Table.from_pylist(list(rows.values()), _ROLLOUTS)

    def _rows(self, right: list[bool], forks: Forks, rollouts: Stage, threshold: float) -> Iterator[dict[str, Any]]:
        """Each problem's tree of responses, and then the pairs at its forks."""
        samples = (ids for table in self.samples.tables(["ids", "finish"]) for ids in self._responses(table))
        count, full, verdicts = self.options.candidates + 1, self.options.branches == "full", []
        forked = (
            parts
            for span in rollouts.spans
            for parts in zip(
                forks.read(span, count), forks.responses(span), rollouts.read(span).to_pylist(), strict=True
            )
        )
        fork_counts = Counter(place.response for place in forks.places)
        for group in self._problems():
            graded = {tuple(next(samples)): right[index] for index in group}
            own = [next(forked) for _ in range(fork_counts[group[0]])]
            for fork, _, tried in own:
                graded |= {(*fork.response_ids, *ids): v for ids, v in zip(tried["ids"], tried["right"], strict=True)}
            verdicts.append(list(graded.values()))
            yield self._tree(self.prompts[group[0]], graded, full=full)
            yield from filter(None, (_pair(*parts, threshold) for parts in own if not full))
        self.summary.count_solved(verdicts)

    def _tree(self, prompt: Prompt, graded: dict[tuple[int, ...], bool], *, full: bool) -> dict[str, Any]:
        """With `full` the wrong responses are kept too, as rejected branches, and a problem needs both kinds."""
        if not any(graded.values()) or (full and all(graded.values())):
            return {"dropped": "always solved" if any(graded.values()) else "never solved"}
        kept = {ids: verdict for ids, verdict in graded.items() if verdict or full}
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
