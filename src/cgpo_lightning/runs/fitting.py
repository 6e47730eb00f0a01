"""Whether a job fits its devices, and if not, which mode would."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.models.footprint import GIB, Shape, WeightCounts, usable
from cgpo_lightning.models.guards import obstacle
from cgpo_lightning.models.plain_memory import kept_on_plain_path
from cgpo_lightning.models.source import ModelSource, Quantization
from cgpo_lightning.recipes.corpus import Corpus
from cgpo_lightning.rewards.model import ModelReward
from cgpo_lightning.training.memory_model import LEAST_BUDGET, MemoryModel
from cgpo_lightning.training.options import ModelOptions

MODES: dict[str, dict[str, Any]] = {
    "hardware/fsdp": {},
    "hardware/fsdp-large": {"optimizer": "adamw_8bit", "activation_checkpointing": True},
    "hardware/one-gpu": {"optimizer": "adamw_8bit_stochastic"},
    "hardware/lora": {"lora_rank": 16},
    "hardware/qlora": {"lora_rank": 16, "quantization": "4bit", "activation_checkpointing": True},
}
"""What each shipped overlay sets. Those that change the result least come first."""


@dataclass(frozen=True)
class Fit:
    """A way to train, on devices that each have `free` bytes."""

    memory: MemoryModel
    free: float
    longest: int
    """Tokens in the longest pair, which is never split."""

    @classmethod
    def of(
        cls,
        source: ModelSource,
        options: ModelOptions,
        longest: int,
        itemsize: int,
        free: float,
        ranks: int,
        sharded: bool,
    ) -> Self:
        plain = kept_on_plain_path(source, itemsize) if obstacle(source.skeleton) else None
        memory = MemoryModel(Shape.of(source.config), WeightCounts.of(source), options, itemsize, ranks, sharded, plain)
        return cls(memory, free, longest or LEAST_BUDGET)

    @property
    def least(self) -> float:
        """The peak with the longest pair alone in a micro-batch, under activation checkpointing."""
        tokens = self.longest * (2 if self.memory.plain else 1)  # there, each branch has its own copy of the prefix
        return self.memory.peak(tokens, 2 * self.longest, checkpointing=True)

    @property
    def fits(self) -> bool:
        return self.least <= usable(self.free)

    def modes(self) -> Iterator[tuple[str, Fit]]:
        """Each overlay that can be added to these options."""
        memory = self.memory
        for name, changes in MODES.items():
            sharded = memory.sharded or "fsdp" in name
            if not (sharded and (memory.ranks == 1 or (vars(memory.options) | changes)["quantization"])):
                itemsize = memory.itemsize if "lora" in name else 2
                mode = replace(memory, options=replace(memory.options, **changes), itemsize=itemsize, sharded=sharded)
                yield name, replace(self, memory=mode)

    def sharded_if_needed(self) -> Fit:
        """FSDP does the same maths as DDP. It is taken where DDP would leave little room or none."""
        memory = self.memory
        roomy = self.fits and memory.token_budget(memory.room(self.free), by_problem=False) >= 2048
        if roomy or memory.ranks == 1 or memory.options.quantization:
            return self
        return replace(self, memory=replace(memory, sharded=True))

    @property
    def remedy(self) -> str:
        name = next((name for name, mode in self.modes() if mode.fits), None)
        advice = f"Add --config {name}, with which it fits." if name else "No mode fits: use more or larger devices."
        if replace(self, longest=LEAST_BUDGET).fits:
            advice += f" It also fits with shorter pairs than {self.longest:,} tokens: lower data.max_length."
        return advice

    def require(self) -> None:
        if not self.fits:
            raise CGPOError(
                f"Training needs {self.least / GIB:.1f} GiB on each device, and {usable(self.free) / GIB:.1f} GiB can "
                f"be used. {self.remedy} `cgpo plan` with the same options compares the modes."
            )


def longest_pair(corpus: Corpus) -> int:
    """Before a build, this is the most that the options allow. Ready-made pairs are measured once they are read."""
    options = corpus.options
    if options.pairs or options.samples or not options.problems:
        return LEAST_BUDGET
    # Characters stand in for tokens, at three to one, since tokenizing every prompt would hold up the start.
    prompt = max((len(problem.question) for problem in corpus.problems), default=0) // 3 + 64
    return min(prompt + options.max_new_tokens, options.max_length or corpus.source.context_length)


def loaded_for_building(corpus: Corpus) -> Iterator[tuple[ModelSource, Quantization | None, str]]:
    """Each model that a build loads, one at a time, with its quantization and the option that sets that."""
    options = corpus.options
    if not (options.pairs and options.branches != "recut"):
        yield corpus.source, options.quantization, "data.quantization"
    if isinstance(options.reward, ModelReward) and not options.pairs:
        yield options.reward.source, options.reward.quantization, "data.reward.quantization"


def require_room_to_build(corpus: Corpus, itemsize: int, free: float) -> None:
    for source, quantization, option in loaded_for_building(corpus):
        counts = WeightCounts.of(source)
        smaller = next((kind for kind in ("8bit", "4bit") if counts.bytes(itemsize, kind) < 0.8 * usable(free)), None)
        remedy = f"Add --{option}={smaller}, or build" if smaller else "Build"
        require(
            counts.bytes(itemsize, quantization) <= usable(free),
            f"The weights of {source.name} take {counts.bytes(itemsize, quantization) / GIB:.1f} GiB, and "
            f"{usable(free) / GIB:.1f} GiB can be used. {remedy} over several GPUs with "
            "`cgpo build --data.spread=true`.",
        )
