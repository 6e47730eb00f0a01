"""The paper's recipe: a reward scores the candidates at each fork, and the best and the worst are continued."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, ClassVar

import pyarrow as pa

from cgpo_lightning import method
from cgpo_lightning.errors import require
from cgpo_lightning.models.memory import release_memory
from cgpo_lightning.pairs.schema import DRAFT_SCHEMA, SIDES
from cgpo_lightning.recipes.branches import grow_branches
from cgpo_lightning.recipes.corpus import Corpus
from cgpo_lightning.recipes.forks import Forks
from cgpo_lightning.recipes.interface import FORK_OPTIONS, Recipe
from cgpo_lightning.recipes.options import DataOptions
from cgpo_lightning.recipes.samples import sampling_work
from cgpo_lightning.recipes.tools import Tools
from cgpo_lightning.recipes.work import Decode, Lengths, Score, Train, Work
from cgpo_lightning.rewards import Fork, LogitsReward, Reward, RolloutReward
from cgpo_lightning.rewards.model import ModelReward
from cgpo_lightning.sampling.interface import Decoding
from cgpo_lightning.storage.cache import digest
from cgpo_lightning.storage.shards import Advance, Stage

_FORKS_PER_CALL = 256
_REWARDS = pa.schema({"rewards": pa.list_(pa.float64())})


@dataclass(frozen=True)
class Paper(Recipe):
    """The paper's method. It needs `data.reward`."""

    reads: ClassVar = {*FORK_OPTIONS, "reward"}

    def defaults(self, corpus: Corpus, *, lora: bool) -> dict[str, Any]:
        options = corpus.options
        require(options.reward, "The recipe Paper needs data.reward, such as RolloutReward or ASPRML.")
        require(
            self.grades(options)
            or not options.checker
            or any((options.validation_problems, options.hold_out, options.test_problems)),
            f"data.checker has no effect with {type(options.reward).__name__} alone. Unset the reward, or "
            "set data.validation_problems.",
        )
        return {}

    def describe(self, options: DataOptions) -> str:
        return f"with the paper's method and {type(options.reward).__name__}"

    def stages(self, options: DataOptions) -> list[str]:
        return ["samples", *["candidates"] * bool(options.fork_rule), "forks", "branches"]

    def grades(self, options: DataOptions) -> bool:
        return isinstance(options.reward, RolloutReward)

    def grow(self, tools: Tools) -> Iterator[pa.Table]:
        options, prompts, reward = tools.options, tools.prompts, tools.options.reward
        assert reward
        if not prompts:
            return
        reward.check([prompt.problem for prompt in prompts])
        identity = tools.identity_of(type(reward).__name__, lambda: reward.identity(tools.corpus.cache))
        identity = (identity, tools.grading_key(prompts)[1]) if self.grades(options) else identity

        samples, threshold = tools.sample()
        forks = Forks(tools, samples, range(len(prompts)))
        rewards = _rewards(tools, forks, reward, identity)
        scores = [values for table in rewards.tables() for values in table[0].to_pylist()]
        choices = [values and method.best_and_worst(values) for values in scores]
        if self.grades(options):
            shares = defaultdict[str, list[float]](list)
            for place, values in zip(forks.places, scores, strict=True):
                shares[prompts[place.response].problem.id] += values
            tools.summary.count_solved(shares.values())

        full = options.branches == "full"
        stop_ids = tools.responder.stop_ids
        decoding = Decoding(stop_ids=stop_ids, temperature=options.temperature, threshold=0 if full else threshold)

        def grow(spans: Iterable[range]) -> Iterator[tuple[int, dict[str, Any]]]:
            rows = (
                (i, fork, response | {"candidate_rewards": scores[i], "choice": choices[i], "threshold": threshold})
                for i, fork, response in forks.each(spans, options.candidates)
            )
            return grow_branches(tools.responder, rows, decoding, full=full)

        key = rewards.folder.name, threshold, full
        stage = tools.stage("branches", (*key, digest(choices)), rewards.rows)
        _adopt_version_1(tools.stage("branches", key, rewards.rows), stage, choices)
        yield from tools.stream(stage, grow, DRAFT_SCHEMA).tables()

    def work(self, options: DataOptions, lengths: Lengths, count: float) -> Iterator[Work]:
        yield sampling_work(options, lengths, count)
        prefix = lengths.before_fork
        if isinstance(reward := options.reward, RolloutReward):
            tries = options.candidates * reward.rollouts
            yield Decode("rollouts", count * tries, lengths.after_fork, prefix / tries)
        elif isinstance(reward, ModelReward):
            yield Score("reward", count * (prefix + 2 * options.candidates), reward)
        branch = lengths.after_fork if options.branches == "full" else min(55, lengths.after_fork)
        yield Decode("branches", 2 * count, branch, prefix / 2)
        yield Score("reference", count * (prefix + 2 * branch))
        yield Train(count, count * (prefix + 2 * branch))


def _rewards(tools: Tools, forks: Forks, reward: Reward, identity: Any) -> Stage:
    count = tools.options.candidates
    key = *forks.key(), (identity, tools.problems_key(tools.prompts), count)
    if not (reward.uses_policy or type(reward) is LogitsReward):  # that one needs no room
        tools.responder.release()
    try:
        stage = tools.stage("forks", key, len(forks.places))
        if isinstance(reward, RolloutReward) and type(reward).score is RolloutReward.score:

            def play(spans: Iterable[range]) -> Iterator[tuple[int, dict[str, Any]]]:
                played = reward.play(
                    tools.responder, ((i, fork) for i, fork, _ in forks.each(spans, count)), tools.options.cache_dir
                )
                return ((i, {"rewards": scores, "usage": usage}) for i, scores, usage in played)

            return tools.stream(stage, play, _REWARDS)
        return tools.run(stage, lambda span, advance: score_forks(forks.read(span, count), reward, advance))
    finally:
        reward.release()
        release_memory()


def score_forks(forks: Sequence[Fork], reward: Reward, advance: Advance) -> pa.Table:
    name = type(reward).__name__
    rewards = []
    for batch in map(list, batched(forks, _FORKS_PER_CALL)):
        scored = list(reward.score(batch))
        require(len(scored) == len(batch), f"{name}.score gave {len(scored)} results for {len(batch)} forks.")
        for fork, scores in zip(batch, scored, strict=True):
            values = None if scores is None else [float(score) for score in scores]
            require(
                values is None or (len(values) == len(fork.candidate_ids) and all(map(math.isfinite, values))),
                f"{fork.problem.where}: {name} gave {values}. It must give one finite score for each candidate.",
            )
            rewards.append(values)
        advance(len(batch))
    return pa.table([rewards], schema=_REWARDS)


def _adopt_version_1(old: Stage, new: Stage, choices: list[Any]) -> None:
    """Version 1 left the choice of branches out of the key. Take over those of its shards that made the same choice."""
    for span in old.spans:
        if old.path(span).exists() and not new.path(span).exists():
            table = old.read(span)
            made = zip(*(table[f"{side}_candidate"].to_pylist() for side in SIDES), strict=True)
            if list(made) == [choices[i] or (None, None) for i in span]:
                new.write(span, table)
