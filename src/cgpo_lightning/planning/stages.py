"""The tokens, memory and time of each stage of a job."""

import math
from dataclasses import dataclass, replace

from cgpo_lightning.models.footprint import MOST_SLOTS, PAGE_SIZE, Shape, WeightCounts, usable
from cgpo_lightning.planning.cards import Card
from cgpo_lightning.planning.estimates import Speed
from cgpo_lightning.recipes import Recipe
from cgpo_lightning.recipes.options import DataOptions
from cgpo_lightning.recipes.work import Decode, Lengths, Score, Train, Work
from cgpo_lightning.rewards.model import ModelReward
from cgpo_lightning.runs.fitting import Fit

_START_SECONDS = 8
_LIBRARY_BYTES = 2**30  # in the host's memory


@dataclass(frozen=True)
class Cost:
    name: str
    tokens: float
    """Those that a stage generates, or else those that it computes."""
    bytes: float
    seconds: float
    sequences: int | None = None
    """How many are decoded at once."""


@dataclass(frozen=True, kw_only=True)
class Job:
    options: DataOptions
    recipe: Recipe
    fit: Fit
    card: Card
    lengths: Lengths
    speed: Speed
    samples: int
    """Over all rounds. With ready-made pairs, the number of those."""
    validation_problems: int
    test_problems: int
    epochs: float
    max_steps: int
    epochs_between_validations: float

    def costs(self) -> list[Cost]:
        rounds, memory = self.options.rounds, self.fit.memory
        each_round = map(self._cost, self.recipe.work(self.options, self.lengths, self._count))
        costs = [replace(cost, tokens=cost.tokens * rounds, seconds=cost.seconds * rounds) for cost in each_round]
        if (
            size_of_set := self.validation_problems or self.test_problems
        ):  # before training, at each validation, and of the export
            times: float = 2 + max(1, int(rounds * self.epochs / self.epochs_between_validations))
            times = (times * self.validation_problems + 2 * self.test_problems) / size_of_set
            one = self._decode("accuracy", size_of_set, self.lengths.response, self.lengths.own_prompt)
            held = memory.static - memory.trained * 4 / (memory.ranks if memory.sharded else 1)  # less the gradients
            size = min(usable(self.fit.free), one.bytes + held)
            costs.append(replace(one, tokens=one.tokens * times, seconds=one.seconds * times, bytes=size))
        costs = [replace(cost, bytes=cost.bytes + _LIBRARY_BYTES * self.card.is_cpu) for cost in costs]
        passes = 4 + rounds * self.epochs  # three loads, the export, and a checkpoint after each epoch
        return [*costs, Cost("loading and saving", 0, 0, _START_SECONDS + self.speed.load * passes)]

    def disk(self) -> float:
        """The model's files, three checkpoints while the newest is written, the best step twice, and the export."""
        memory = self.fit.memory
        weights, stored = memory.counts.bytes(memory.itemsize, None), 2 if memory.options.stochastic else 4
        checkpoints = memory.trained * (
            3 * (stored + memory.optimizer_itemsize) + 2 * stored * bool(self.validation_problems)
        )
        reward = self.options.reward
        reward_files = WeightCounts.of(reward.source).bytes(2, None) if isinstance(reward, ModelReward) else 0
        text = 40 * self.samples * (self.lengths.prompt + 2 * self.lengths.response)
        return 2 * weights + reward_files + checkpoints + text

    @property
    def _count(self) -> float:
        return self.samples / self.options.rounds

    def _cost(self, work: Work) -> Cost:
        memory = self.fit.memory
        match work:
            case Decode():
                return self._decode(work.stage, work.sequences, work.length, work.prefill)
            case Train():
                return self._training(work.examples, work.tokens)
            case Score(reward=ModelReward() as reward):
                counts, shape = WeightCounts.of(reward.source), Shape.of(reward.source.config)
                speed = Speed.assumed(self.card, shape, counts, memory.itemsize, self.lengths.before_fork)
                seconds = work.tokens * speed.forward / memory.ranks + speed.load + self.speed.load
                return Cost(work.stage, work.tokens, counts.bytes(memory.itemsize, reward.quantization), seconds)
        size = memory.weights if work.stage == "reference" else self._policy_bytes
        return Cost(work.stage, work.tokens, size, work.tokens * self.speed.forward / memory.ranks)

    def _training(self, examples: float, tokens: float) -> Cost:
        options, memory = self.options, self.fit.memory
        per_epoch = max(1, math.ceil(examples / options.pairs_per_step))
        steps = (
            min(per_epoch * self.epochs, self.max_steps / options.rounds)
            if self.max_steps > 0
            else per_epoch * self.epochs
        )
        room, share = memory.room(self.fit.free), math.ceil(tokens / per_epoch / memory.ranks)
        fitting = 1024 if self.card.is_cpu else memory.token_budget(room, by_problem=options.group_by_problem)
        size = max(min(memory.options.token_budget or fitting, share), math.ceil(tokens / max(1, examples)))
        peaks, recomputed = [], []
        for n in (size, self.fit.longest):
            too_long = not self.card.is_cpu and memory.activations(n, 2 * n, checkpointing=False) > room
            recomputed.append(memory.options.activation_checkpointing or too_long)
            peaks.append(memory.peak(n, 2 * n, checkpointing=recomputed[-1]))
        work = (2 / 3 if memory.options.lora_rank else 1) + recomputed[0] / 3
        updates = self.speed.update * memory.trained / memory.counts.total / (memory.ranks if memory.sharded else 1)
        seconds = steps * (share * self.speed.train * work + updates)
        return Cost("training", steps * tokens / per_epoch, max(peaks), seconds)

    @property
    def _policy_bytes(self) -> float:
        return self.fit.memory.counts.bytes(self.fit.memory.itemsize, self.options.quantization)

    def _decode(self, name: str, sequences: float, length: float, prefill: float) -> Cost:
        """`prefill` is each sequence's share of the tokens that come before it."""
        memory, kind = self.fit.memory, "cpu" if self.card.is_cpu else "cuda"
        devices = (
            memory.ranks if name == "accuracy" else min(memory.ranks, math.ceil(self._count / self.options.shard_size))
        )
        slots, sequences = self.options.decode_slots or MOST_SLOTS[kind], sequences / devices
        free = self.fit.free / 3 if self.card.is_cpu else self.fit.free - self._policy_bytes
        held = prefill + self.lengths.template + 0.6 * length + PAGE_SIZE / 2  # by a sequence that is under way
        rows = max(1, min(slots, sequences, memory.shape.cache_tokens(max(0, free), memory.itemsize, slots) / held))
        steps = self.lengths.longest_response * length / self.lengths.response + (sequences - rows) * length / rows
        seconds = steps * self.speed.decode_step + sequences * (
            length * self.speed.decode_token + prefill * self.speed.forward
        )
        size = self._policy_bytes + rows * held * memory.shape.cache_bytes(memory.itemsize)
        return Cost(name, devices * sequences * length, size, seconds, math.ceil(rows))
