"""Problems to pairs, in three cached stages: samples, forks, branches."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cgpo_lightning.errors import require
from cgpo_lightning.models.memory import release_memory
from cgpo_lightning.pairs.branches import grow_branches
from cgpo_lightning.pairs.files import Summary
from cgpo_lightning.pairs.forks import score_forks
from cgpo_lightning.pairs.method import least_confident, quantile
from cgpo_lightning.pairs.options import DataOptions
from cgpo_lightning.pairs.prompts import Prompt, read_prompts
from cgpo_lightning.pairs.samples import sample_responses
from cgpo_lightning.rewards import Fork
from cgpo_lightning.sampling.interface import Decoding
from cgpo_lightning.sampling.policy import Policy
from cgpo_lightning.storage.cache import cache_root, digest, entry
from cgpo_lightning.storage.shards import Advance, Stage

_STORED_CANDIDATES = 32  # more than are usually scored, so that another `candidates` can reuse the samples


def ids_digest(sequences: Iterable[Any]) -> str:
    running = hashlib.sha256()
    for ids in sequences:
        running.update(np.asarray(ids, dtype=np.int32).tobytes() + b"\xff" * 4)
    return running.hexdigest()


def stage_threshold(stage: Stage, share: float) -> float:
    """τ, over the confidences of every shard."""
    return quantile(lambda: (t[0].combine_chunks().flatten().to_numpy() for t in stage.tables(["confidences"])), share)


@dataclass
class Build:
    options: DataOptions
    policy: Policy
    seed: int
    held_out: Set[str] = frozenset()
    """Problems to leave out, by id."""
    rank: int = 0
    world_size: int = 1
    summary: Summary = field(default_factory=Summary)

    def candidates(self) -> Iterator[pa.Table]:
        """Run the stages that are not cached, and return the would-be pairs."""
        options, reward, summary = self.options, self.options.reward, self.summary
        prompts = self.prompts
        require(
            reward,
            "Building pairs needs data.reward: RolloutReward if the answers are known; a process reward model such as "
            "ASPRML, as in the paper; or LogitsReward, an ablation that can cost accuracy.",
        )
        assert reward
        reward.check([prompt.problem for prompt in prompts])
        known = [digest(p.problem.question, p.problem.gold) for p in prompts]
        forks_key = reward.identity(self.cache), digest(known), options.candidates
        try:
            samples = self.samples
            threshold = stage_threshold(samples, options.stop_quantile)
            if not reward.uses_policy:
                self.policy.release()
            # Samples that were deleted and made again in bf16 can differ under the same name, so content counts too.
            columns = (
                c.combine_chunks().flatten() for t in samples.tables(["ids", "candidate_ids"]) for c in t.columns
            )
            forks = self.run(
                "forks",
                (samples.folder.name, ids_digest(columns), forks_key),
                lambda span, advance: score_forks(self._forks(span), reward, advance),
            )
        finally:
            reward.release()
            release_memory()
        full = options.branches == "full"
        branches = self.run(
            "branches",
            (forks.folder.name, threshold, full),
            lambda span, advance: grow_branches(
                self._forks(span), self._responses(span, forks), threshold, full=full, advance=advance
            ),
        )
        self.policy.release()
        summary.threshold, summary.stop_quantile = threshold, options.stop_quantile
        summary.responses, summary.decode_slots = len(prompts), self.policy.slots_used
        summary.cut_off = sum(table[0].to_pylist().count("length") for table in samples.tables(["finish"]))
        return branches.tables()

    @property
    def cache(self) -> Path:
        return cache_root(self.options.cache_dir)

    @cached_property
    def prompts(self) -> list[Prompt]:
        return read_prompts(self.options, self.policy, self.summary, self.held_out)

    @cached_property
    def samples(self) -> Stage:
        options, policy, prompts = self.options, self.policy, self.prompts
        stored = max(options.candidates, _STORED_CANDIDATES)
        decoding = Decoding(stop_ids=policy.stop_ids, temperature=options.temperature, candidates=stored)
        key = (
            policy.identity(self.cache),
            ids_digest(ids for p in prompts for ids in (p.ids, () if p.response_ids is None else p.response_ids)),
            digest([prompt.seed(self.seed) for prompt in prompts]),
            (options.temperature, options.max_new_tokens, stored),
        )
        return self.run(
            "samples",
            key,
            lambda span, advance: sample_responses(
                prompts[span.start : span.stop], policy, decoding, options.max_new_tokens, self.seed, advance
            ),
        )

    def sample_rows(self) -> Iterator[dict[str, Any]]:
        """Every sampled response, in the layout that `data.samples` reads."""
        responses = (ids for table in self.samples.tables(["ids"]) for ids in table[0].to_pylist())
        for prompt, ids in zip(self.prompts, responses, strict=True):
            problem, text = prompt.problem, self.policy.continuation_text(prompt.ids, ids)
            yield {"question": problem.question, **problem.gold, "response": text, "response_ids": ids}

    def run(self, name: str, key: Any, compute: Callable[[range, Advance], pa.Table], rows: int | None = None) -> Stage:
        size = self.options.shard_size
        stage = Stage(entry(self.cache, name, key, size), rows or len(self.prompts), size)
        self.summary.computed[name] = stage.run(compute, rank=self.rank, world_size=self.world_size)
        return stage

    def _forks(self, span: range) -> list[Fork]:
        forks, count = [], self.options.candidates
        for prompt, sample in zip(
            self.prompts[span.start : span.stop], self.samples.read(span).to_pylist(), strict=True
        ):
            place = least_confident(sample["confidences"])
            forks.append(
                Fork(
                    problem=prompt.problem,
                    prompt_ids=prompt.ids.tolist(),
                    response_ids=sample["ids"][:place],
                    candidate_ids=sample["candidate_ids"][:count],
                    candidate_probabilities=sample["candidate_probabilities"][:count],
                    policy=self.policy,
                    temperature=self.options.temperature,
                    room=self.policy.room(len(prompt.ids), self.options.max_new_tokens) - place - 1,
                    seed=prompt.seed(self.seed, "fork"),
                )
            )
        return forks

    def _responses(self, span: range, forks: Stage) -> list[dict[str, Any]]:
        table = self.samples.read(span, ["ids", "confidences"]).rename_columns(["response_ids", "confidences"])
        table = table.append_column("candidate_rewards", forks.read(span)[0])
        return table.append_column("sample", [[self.prompts[i].sample for i in span]]).to_pylist()
