"""Problems to pairs, in three cached stages: samples, forks, branches."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from cgpo_lightning import method
from cgpo_lightning.errors import require
from cgpo_lightning.models.memory import release_memory
from cgpo_lightning.pairs.branches import grow_branches
from cgpo_lightning.pairs.files import Summary, require_pairs
from cgpo_lightning.pairs.forks import find_candidates, fork_positions, score_forks
from cgpo_lightning.pairs.options import DataOptions
from cgpo_lightning.pairs.prompts import Prompt, read_prompts
from cgpo_lightning.pairs.samples import sample_responses
from cgpo_lightning.pairs.schema import SIDES
from cgpo_lightning.pairs.threshold import stage_threshold
from cgpo_lightning.rewards import Fork, Reward
from cgpo_lightning.sampling.interface import Decoding
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.cache import cache_root, digest, entry
from cgpo_lightning.storage.shards import Advance, Stage


class Place(NamedTuple):
    """Where a fork is."""

    response: int
    position: int
    number: int
    """Among the forks of its response."""
    stored_with_sample: bool
    """Whether the samples stage kept the most probable tokens of this position."""


def ids_digest(sequences: Iterable[Any]) -> str:
    running = hashlib.sha256()
    for ids in sequences:
        running.update(np.asarray(ids, dtype=np.int32).tobytes() + b"\xff" * 4)
    return running.hexdigest()


@dataclass
class Build:
    options: DataOptions
    responder: Responder
    seed: int
    held_out: Set[str] = frozenset()
    """Problems to leave out, by id."""
    rank: int = 0
    world_size: int = 1
    summary: Summary = field(default_factory=Summary)

    def drafts(self) -> Iterator[pa.Table]:
        """Run the stages that are not cached. Returns a row for each fork: its pair, or why it gives none."""
        options, reward, summary = self.options, self.options.reward, self.summary
        prompts = self.prompts
        require(
            reward,
            "Building pairs needs data.reward: RolloutReward if the answers are known; a process reward model such as "
            "ASPRML, as in the paper; or LogitsReward, an ablation that can cost accuracy.",
        )
        assert reward
        reward.check([prompt.problem for prompt in prompts])
        try:
            threshold = stage_threshold(self.samples, options.stop_quantile)
            branches = self._branches(self._rewards(reward), threshold)
        finally:
            self.responder.release()
        summary.threshold, summary.stop_quantile = threshold, options.stop_quantile
        summary.responses, summary.decode_slots = len(prompts), self.responder.slots_used
        summary.cut_off = sum(table[0].to_pylist().count("length") for table in self.samples.tables(["finish"]))
        return branches.tables()

    @property
    def cache(self) -> Path:
        return cache_root(self.options.cache_dir)

    @property
    def _stored_candidates(self) -> int:
        """More than are usually scored, so that another `data.candidates` can reuse the stage."""
        return max(self.options.candidates, 32)

    @cached_property
    def prompts(self) -> list[Prompt]:
        return read_prompts(self.options, self.responder, self.summary, self.held_out)

    @cached_property
    def samples(self) -> Stage:
        options, responder, prompts = self.options, self.responder, self.prompts
        stored = self._stored_candidates
        decoding = Decoding(stop_ids=responder.stop_ids, temperature=options.temperature, top_tokens=stored)
        key = (
            responder.identity(self.cache),
            ids_digest(ids for p in prompts for ids in (p.ids, () if p.response_ids is None else p.response_ids)),
            digest([prompt.seed(self.seed) for prompt in prompts]),
            (options.temperature, options.max_new_tokens, stored),
        )
        return self.run(
            self.stage("samples", key, len(prompts)),
            lambda span, advance: sample_responses(
                prompts[span.start : span.stop], responder, decoding, options.max_new_tokens, self.seed, advance
            ),
        )

    def sample_rows(self) -> Iterator[dict[str, Any]]:
        """Every sampled response, in the layout that `data.samples` reads."""
        responses = (ids for table in self.samples.tables(["ids"]) for ids in table[0].to_pylist())
        for prompt, ids in zip(self.prompts, responses, strict=True):
            problem, text = prompt.problem, self.responder.continuation_text(prompt.ids, ids)
            yield {"question": problem.question, **problem.gold, "response": text, "response_ids": ids}

    def stage(self, name: str, key: Any, rows: int) -> Stage:
        return Stage(entry(self.cache, name, key, self.options.shard_size), rows, self.options.shard_size)

    def run(self, stage: Stage, compute: Callable[[range, Advance], pa.Table]) -> Stage:
        self.summary.computed[stage.name] = stage.run(compute, rank=self.rank, world_size=self.world_size)
        return stage

    @cached_property
    def _places(self) -> list[Place]:
        responses = (values for table in self.samples.tables(["confidences"]) for values in table[0].to_pylist())
        places = []
        for index, (prompt, confidences) in enumerate(zip(self.prompts, responses, strict=True)):
            stored = np.argmin(confidences)
            positions = fork_positions(self.options.fork_rule, confidences, prompt.problem.where)
            places += [Place(index, position, n, position == stored) for n, position in enumerate(positions)]
            self.summary.drop("with no place to fork", not positions)
        require_pairs(len(places), self.summary)
        return places

    @cached_property
    def _candidates(self) -> Stage:
        """A row of candidates for each fork. The samples hold them already, unless the rule picks other positions."""
        places, options = self._places, self.options
        if len(places) == len(self.prompts) and all(place.stored_with_sample for place in places):
            return self.samples

        def find(span: range, advance: Advance) -> pa.Table:
            prefixes = [[*self.prompts[place.response].ids, *ids] for place, ids in self._starts(span)]
            table = find_candidates(self.responder, prefixes, options.temperature, self._stored_candidates)
            advance(len(span))
            return table

        key = self.samples.folder.name, _content(self.samples, ["ids"]), digest([place[:2] for place in places])
        return self.run(self.stage("candidates", key, len(places)), find)

    def _rewards(self, reward: Reward) -> Stage:
        candidates, known = self._candidates, [digest(p.problem.question, p.problem.gold) for p in self.prompts]
        # Samples that were deleted and made again in bf16 can differ under the same name, so content counts too.
        content = _content(candidates, ["ids", "candidate_ids"] if candidates is self.samples else ["candidate_ids"])
        key = candidates.folder.name, content, (reward.identity(self.cache), digest(known), self.options.candidates)
        if not reward.uses_policy:
            self.responder.release()
        try:
            stage = self.stage("forks", key, candidates.rows)
            return self.run(stage, lambda span, advance: score_forks(self._forks(span), reward, advance))
        finally:
            reward.release()
            release_memory()

    def _branches(self, rewards: Stage, threshold: float) -> Stage:
        choices = [scores and method.best_and_worst(scores) for t in rewards.tables() for scores in t[0].to_pylist()]
        full = self.options.branches == "full"

        def grow(span: range, advance: Advance) -> pa.Table:
            indices = [self._places[i].response for i in span]
            table = self.samples.take(indices, ["ids", "confidences"]).rename_columns(["response_ids", "confidences"])
            table = table.append_column("candidate_rewards", rewards.read(span)[0])
            table = table.append_column("sample", [[self.prompts[index].sample for index in indices]])
            rows = [row | {"choice": choices[i]} for i, row in zip(span, table.to_pylist(), strict=True)]
            return grow_branches(self._forks(span), rows, threshold, full=full, advance=advance)

        key = rewards.folder.name, threshold, full
        stage = self.stage("branches", (*key, digest(choices)), rewards.rows)
        _adopt_version_1(self.stage("branches", key, rewards.rows), stage, choices)
        return self.run(stage, grow)

    def _starts(self, span: range) -> list[tuple[Place, list[int]]]:
        """Each fork's place, and its response up to there."""
        places = self._places[span.start : span.stop]
        responses = self.samples.take([place.response for place in places], ["ids"])[0].to_pylist()
        return [(place, ids[: place.position]) for place, ids in zip(places, responses, strict=True)]

    def _forks(self, span: range) -> list[Fork]:
        forks, options = [], self.options
        candidates = self._candidates.read(span, ["candidate_ids", "candidate_probabilities"]).to_pylist()
        for (place, ids), columns in zip(self._starts(span), candidates, strict=True):
            prompt = self.prompts[place.response]
            forks.append(
                Fork(
                    problem=prompt.problem,
                    prompt_ids=prompt.ids.tolist(),
                    response_ids=ids,
                    **{name: values[: options.candidates] for name, values in columns.items()},
                    responder=self.responder,
                    temperature=options.temperature,
                    tokens_left=self.responder.response_limit(len(prompt.ids), options.max_new_tokens) - len(ids) - 1,
                    seed=prompt.seed(self.seed, f"fork {place.number}" if place.number else "fork"),
                )
            )
        return forks


def _content(stage: Stage, columns: list[str]) -> str:
    return ids_digest(column.combine_chunks().flatten() for table in stage.tables(columns) for column in table.columns)


def _adopt_version_1(old: Stage, new: Stage, choices: list[Any]) -> None:
    """Version 1 left the choice of branches out of the key. Take over those of its shards that made the same choice."""
    for span in old.spans:
        if old.path(span).exists() and not new.path(span).exists():
            table = old.read(span)
            made = zip(*(table[f"{side}_candidate"].to_pylist() for side in SIDES), strict=True)
            if list(made) == [choices[i] or (None, None) for i in span]:
                new.write(span, table)
