"""The paper's recipe: a reward scores the candidates at each fork, and the best and the worst are continued."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from cgpo_lightning import method
from cgpo_lightning.errors import require
from cgpo_lightning.log import log
from cgpo_lightning.models.memory import release_memory
from cgpo_lightning.pairs.branches import grow_branches
from cgpo_lightning.pairs.build import Build
from cgpo_lightning.pairs.files import require_pairs
from cgpo_lightning.pairs.forks import Forks
from cgpo_lightning.pairs.schema import DRAFT_SCHEMA, SIDES
from cgpo_lightning.rewards import Fork, LogitsReward, Reward, RolloutReward
from cgpo_lightning.sampling.interface import Decoding
from cgpo_lightning.storage.cache import digest
from cgpo_lightning.storage.fingerprint import Unidentifiable
from cgpo_lightning.storage.shards import Advance, Stage

_FORKS_PER_CALL = 256
_REWARDS = pa.schema({"rewards": pa.list_(pa.float64())})


class PaperBuild(Build):
    @property
    def reward(self) -> Reward:
        assert self.options.reward
        return self.options.reward

    def check(self) -> None:
        self.reward.check([prompt.problem for prompt in self.prompts])
        graded = isinstance(self.reward, RolloutReward)
        require(
            graded or self.options.validation_problems or not self.options.checker,
            f"data.checker has no effect with {type(self.reward).__name__} alone. Unset the reward, or "
            "set data.validation_problems.",
        )
        try:
            identity = self.reward.identity(self.cache)
            identity = (identity, self.grader_identity) if graded else identity
            digest(identity)
        except (Unidentifiable, TypeError) as error:
            identity = self.job  # which no other build has
            name = type(self.reward).__name__
            log.info("The scores of %s are not reused, since %s. To cache them, override `identity`.", name, error)
        self._reward_identity = identity

    def grow(self, threshold: float) -> Iterator[pa.Table]:
        forks = Forks(self, range(len(self.prompts)))
        require_pairs(len(forks.places), self.summary)
        rewards = self._rewards(forks)
        scores = [values for table in rewards.tables() for values in table[0].to_pylist()]
        if isinstance(self.reward, RolloutReward):
            shares: dict[str, list[float]] = {}
            for place, values in zip(forks.places, scores, strict=True):
                shares.setdefault(self.prompts[place.response].problem.id, []).extend(values)
            self.summary.count_solved(shares.values())
        choices, full = [values and method.best_and_worst(values) for values in scores], self.options.branches == "full"

        decoding = Decoding(
            stop_ids=self.responder.stop_ids, temperature=self.options.temperature, threshold=0 if full else threshold
        )

        def grow(spans: Iterable[range]) -> Iterator[tuple[int, dict[str, Any]]]:
            rows = (
                (i, fork, response | {"candidate_rewards": scores[i], "choice": choices[i], "threshold": threshold})
                for i, fork, response in forks.each(spans, self.options.candidates)
            )
            return grow_branches(self.responder, rows, decoding, full=full)

        key = rewards.folder.name, threshold, full
        stage = self.stage("branches", (*key, digest(choices)), rewards.rows)
        _adopt_version_1(self.stage("branches", key, rewards.rows), stage, choices)
        return self.stream(stage, grow, DRAFT_SCHEMA).tables()

    def _rewards(self, forks: Forks) -> Stage:
        reward, count = self.reward, self.options.candidates
        key = *forks.key, (self._reward_identity, self.problems_digest, count)
        if not (reward.uses_policy or type(reward) is LogitsReward):  # that one needs no room
            self.responder.release()
        try:
            stage = self.stage("forks", key, len(forks.places))
            if isinstance(reward, RolloutReward) and type(reward).score is RolloutReward.score:

                def play(spans: Iterable[range]) -> Iterator[tuple[int, dict[str, Any]]]:
                    played = reward.play(self.responder, ((i, fork) for i, fork, _ in forks.each(spans, count)))
                    return ((i, {"rewards": scores, "usage": usage}) for i, scores, usage in played)

                return self.stream(stage, play, _REWARDS)
            return self.run(stage, lambda span, advance: score_forks(forks.read(span, count), reward, advance))
        finally:
            reward.release()
            release_memory()


def score_forks(forks: Sequence[Fork], reward: Reward, advance: Advance) -> pa.Table:
    name, rewards = type(reward).__name__, []
    for start in range(0, len(forks), _FORKS_PER_CALL):
        batch = forks[start : start + _FORKS_PER_CALL]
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
