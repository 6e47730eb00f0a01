"""What every recipe starts with: the prompts, the sampled responses, and the running of cached stages."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cgpo_lightning.grading import grader_identity
from cgpo_lightning.pairs.files import Summary
from cgpo_lightning.pairs.options import DataOptions
from cgpo_lightning.pairs.prompts import Prompt, read_prompts
from cgpo_lightning.pairs.samples import SAMPLES_SCHEMA, sample_responses
from cgpo_lightning.pairs.threshold import stage_threshold
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.rewards.interface import is_built_in
from cgpo_lightning.run import Round
from cgpo_lightning.sampling.interface import Decoding
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.cache import cache_root, digest, entry
from cgpo_lightning.storage.shards import Advance, Rows, Stage
from cgpo_lightning.storage.tables import without_columns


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
    problems: Sequence[Problem]
    held_out: Set[str] = frozenset()
    """Problems to leave out, by their ids and their loose ids."""
    rank: int = 0
    world_size: int = 1
    part: Round = field(default_factory=Round)
    job: str = ""
    """A random name that the ranks of this build share."""
    summary: Summary = field(default_factory=Summary)

    def drafts(self) -> Iterator[pa.Table]:
        """Run the stages that are not cached. Returns the rows of the pairs file, and those that are dropped."""
        self.check()
        if not self.part.number:
            self.responder.show_prompt(self.prompts[0].problem)
        try:
            threshold = stage_threshold(self.samples, self.options.stop_quantile)
            tables = self.grow(threshold)
        finally:
            self.responder.release()
        summary = self.summary
        summary.threshold, summary.stop_quantile = threshold, self.options.stop_quantile
        summary.responses, summary.decode_slots = len(self.prompts), self.responder.slots_used
        summary.cut_off = sum(table[0].to_pylist().count("length") for table in self.samples.tables(["finish"]))
        return tables

    def check(self) -> None:
        """A recipe refuses here what it cannot build from, before any weights load."""

    def grow(self, threshold: float) -> Iterator[pa.Table]:
        """A recipe's own stages, which follow the samples."""
        raise NotImplementedError

    @property
    def cache(self) -> Path:
        return cache_root(self.options.cache_dir)

    @property
    def stored_candidates(self) -> int:
        """More than are usually scored, so that another `data.candidates` can reuse the stage."""
        return max(self.options.candidates + self.options.verified, 32)

    @cached_property
    def prompts(self) -> list[Prompt]:
        return read_prompts(self.options, self.problems, self.responder, self.summary, self.held_out, self.part)

    @cached_property
    def samples(self) -> Stage:
        options, responder, prompts = self.options, self.responder, self.prompts
        stored = self.stored_candidates
        decoding = Decoding(stop_ids=responder.stop_ids, temperature=options.temperature, top_tokens=stored)
        key = (
            responder.identity(self.cache),
            ids_digest(ids for p in prompts for ids in (p.ids, () if p.response_ids is None else p.response_ids)),
            digest([prompt.seed(self.seed) for prompt in prompts]),
            (options.temperature, options.max_new_tokens, stored),
        )
        return self.stream(
            self.stage("samples", key, len(prompts)),
            lambda spans: sample_responses(prompts, spans, responder, decoding, options.max_new_tokens, self.seed),
            SAMPLES_SCHEMA,
        )

    def sample_rows(self) -> Iterator[dict[str, Any]]:
        """Every sampled response, in the layout that `data.samples` reads."""
        responses = (ids for table in self.samples.tables(["ids"]) for ids in table[0].to_pylist())
        for prompt, ids in zip(self.prompts, responses, strict=True):
            problem, text = prompt.problem, self.responder.continuation_text(prompt.ids, ids)
            cells = without_columns(problem.row, "response", "response_ids")
            yield cells | {"problem_id": problem.id, "response": text, "response_ids": ids}

    def stage(self, name: str, key: Any, rows: int) -> Stage:
        return Stage(entry(self.cache, name, key, self.options.shard_size), rows, self.options.shard_size)

    def run(self, stage: Stage, compute: Callable[[range, Advance], pa.Table]) -> Stage:
        """Each shard keeps what was generated for it, so that the summary is the same with a warm cache."""

        def counted(span: range, advance: Advance) -> pa.Table:
            self.responder.usage.clear()
            return compute(span, advance).replace_schema_metadata({"usage": json.dumps(self.responder.usage)})

        return self._count(stage, stage.run(counted, rank=self.rank, world_size=self.world_size))

    def stream(self, stage: Stage, compute: Rows, schema: pa.Schema) -> Stage:
        """For a stage that generates. Each row is a dict, which says under `usage` what was generated for it."""

        def tabulate(rows: list[dict[str, Any]]) -> pa.Table:
            usage = sum((row.get("usage", Counter()) for row in rows), Counter[str]())
            return pa.Table.from_pylist(rows, schema.with_metadata({"usage": json.dumps(usage)}))

        return self._count(stage, stage.stream(compute, tabulate, rank=self.rank, world_size=self.world_size))

    def _count(self, stage: Stage, computed: int) -> Stage:
        summary, usage = self.summary, Counter[str]()
        summary.computed[stage.name] = computed
        for span in stage.spans:
            usage.update(json.loads((stage.read(span, []).schema.metadata or {}).get(b"usage", "{}")))
        summary.generated_tokens = (summary.generated_tokens or 0) + usage["tokens"]
        if stage.name in ("forks", "rollouts"):
            summary.rollouts, summary.cut_off_rollouts = usage["sequences"], usage["cut_off"]
        return stage

    def content(self, stage: Stage, columns: list[str]) -> str:
        """For a key. A stage that was deleted and made again in bf16 can differ under the same name."""
        return ids_digest(c.combine_chunks().flatten() for table in stage.tables(columns) for c in table.columns)

    @property
    def problems_digest(self) -> str:
        reward = self.options.reward
        own = self.options.checker or (reward and not is_built_in(type(reward)))  # these may read any column
        return digest([digest(p.problem.question, p.problem.gold, *[p.problem.row] * bool(own)) for p in self.prompts])

    @cached_property
    def grader_identity(self) -> str:
        return grader_identity(self.prompts[0].problem.gold) or self.job
