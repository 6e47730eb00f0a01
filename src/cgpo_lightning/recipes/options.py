"""The `data` section of a config."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from cgpo_lightning.errors import AUTO, require
from cgpo_lightning.method import ForkRule
from cgpo_lightning.models.source import Quantization
from cgpo_lightning.problems.checker import checker_name
from cgpo_lightning.problems.task import DEFAULT_NEW_TOKENS, Task
from cgpo_lightning.recipes.interface import Recipe
from cgpo_lightning.rewards import Reward
from cgpo_lightning.rewards.interface import describe_instance
from cgpo_lightning.sampling.client import check_url
from cgpo_lightning.storage.tables import InMemory, plain_value

MAX_SAMPLES_PER_PROBLEM = 4096


@dataclass(kw_only=True)
class DataOptions(Task):
    problems: str | list[str] | None = None
    """A file (JSONL, JSON, CSV, Parquet), a hub data set (owner/name[@revision][:config][:split]),
    arithmetic[:count], or a list of these."""
    pairs: str | None = None
    """Ready-made pairs, as token ids or text, in place of problems."""
    samples: str | None = None
    """Responses that another engine sampled, in place of the first stage."""
    recipe: Recipe | None = None
    """The class that makes the rows to train on. By default Search. With data.pairs it is ReadyMade, with data.reward
    Paper, and with another option that Search does not read, such as data.candidates, Verified."""
    solution_column: str | None = None
    """The column of right responses, by default `solution`. Rows may lack one."""
    budget: int | None = None
    """The most tokens to generate in all rounds together. By default, a search gives each problem up to six tries."""
    reward: Reward | None = None
    """What ranks the candidates at a fork, for the paper's method, such as RolloutReward or ASPRML."""
    rounds: int = AUTO
    """Train in this many rounds, each on rows made by the model that the round before trained. By default 8
    for the search, and 1 with a reward."""
    samples_per_problem: int = AUTO
    """Responses sampled for each problem, by default 1."""
    temperature: float = AUTO
    """For sampling and for confidences. By default 0.7 with a reward (the paper states none), and 0.3 in Verified."""
    max_new_tokens: int = DEFAULT_NEW_TOKENS
    """The most tokens in a response."""
    max_length: int | None = None
    """The longest prompt plus response. By default, the model's context. Over-long rows are left out and counted."""
    candidates: int = AUTO
    """The most probable tokens that are tried at each fork. By default 8 with a reward, and 2 in Verified,
    where 0 makes no forks."""
    fork_rule: ForkRule | None = None
    """A function from a response's confidences to the position, or positions, to fork at. By default, the least
    confident token."""
    stop_quantile: float = AUTO
    """The share of sampled tokens under the confidence threshold, by default 0.02. Raising it shortens branches."""
    branches: Literal["step", "full", "recut"] = AUTO
    """step, the default, is CGPO, or Step-DPO on its data. full runs both branches to their end (plain DPO). recut
    cuts Step-DPO's pairs again by the policy's confidence."""
    seed: int = AUTO
    """For building and for the validation split. By default the run's; set it to let training seeds share pairs."""
    pairs_per_step: int = AUTO
    """Pairs in an optimizer step, over all devices. By default 128 with a reward, and from 16 up for the search."""
    group_by_problem: bool = False
    """Shuffle problems and not pairs, so that a problem's samples meet in one step and share their prompt."""
    validation_fraction: float = 0.0
    """The share of problems whose pairs are held out, for the validation loss."""
    validation_problems: str | None = None
    """Held-out problems with answers, for accuracy: a file, a hub data set or a benchmark's name."""
    hold_out: int | None = None
    """With no validation_problems, validate on this many of data.problems, and do not train on them. The default recipe
    takes a tenth of 100 problems or more, from 20 to 500. Set 0 to train on all."""
    test_problems: str | None = None
    """Held-out problems that are measured once, at the end, on the starting model and on the export."""
    cache_dir: str | None = None
    """Where stages are cached. By default, cgpo_lightning in the user's cache folder."""
    shard_size: int = 1024
    """Responses in a shard: the unit that ranks divide, and the most that a killed build loses."""
    decode_slots: int | None = None
    """The most sequences decoded at once, or the most requests in flight to a server."""
    server: str | None = None
    """The URL of a vLLM, SGLang or llama.cpp server that holds the policy, to generate there and not here.
    Then data.rounds is 1 unless you set it, since each later round replaces the server's weights."""
    server_sleeps: bool = False
    """Put the server to sleep whenever it is not generating, so that training can have its GPU."""
    quantization: Quantization | None = None
    """Load the policy in 8 or 4 bits for building."""
    spread: bool = False
    """For `build`: divide a model that is too large for one GPU over all of them, in one process."""

    def __post_init__(self) -> None:
        for name in ("problems", "pairs", "samples", "validation_problems", "test_problems", "cache_dir"):
            value = getattr(self, name)
            if name == "problems" and isinstance(value, list | tuple) and value and isinstance(value[0], str | Path):
                self.problems = list(map(str, value))
            elif not isinstance(value, str | None):
                setattr(self, name, str(value) if isinstance(value, Path) else InMemory.of(value, f"data.{name}"))
        require(self.fork_rule is None or callable(self.fork_rule), "data.fork_rule must be a function.")
        for name in (
            "rounds",
            "budget",
            "samples_per_problem",
            "max_new_tokens",
            "max_length",
            "pairs_per_step",
            "shard_size",
            "decode_slots",
        ):
            value = getattr(self, name)
            require(value is None or value >= 1, f"data.{name}={value} must be 1 or more.")
        require(
            (self.samples_per_problem or 1) <= MAX_SAMPLES_PER_PROBLEM,
            f"data.samples_per_problem={self.samples_per_problem} is over the limit of {MAX_SAMPLES_PER_PROBLEM}.",
        )
        require(
            self.candidates is None or self.candidates >= (2 if self.reward else 0),
            f"data.candidates={self.candidates} leaves no token to reject; use 2 or more.",
        )
        require(
            self.candidates != 0 or not self.fork_rule,
            "data.fork_rule has no effect with data.candidates=0. Unset one.",
        )
        require(
            self.rounds in (None, 1) or not (self.pairs or self.samples),
            f"data.rounds={self.rounds} samples anew in each round, so it cannot take data.pairs or data.samples.",
        )
        require((self.hold_out or 0) >= 0, f"data.hold_out={self.hold_out} must be 0 or more.")
        require(
            not self.hold_out or (self.problems and not (self.validation_problems or self.pairs)),
            "data.hold_out takes validation problems from data.problems. Unset it, or data.validation_problems.",
        )
        require(self.server or not self.server_sleeps, "data.server_sleeps has no effect without data.server.")
        if self.server is not None:
            check_url(self.server, "data.server")
            require(not self.pairs, "data.server has no effect on data.pairs, which need no sampling. Unset one.")
        require(
            self.temperature is None or 0 < self.temperature < math.inf,
            f"data.temperature={self.temperature} must be above 0, such as 0.7.",
        )
        for name, example in (("stop_quantile", 0.02), ("validation_fraction", 0.1)):
            value = getattr(self, name)
            require(0 <= (value or 0) < 1, f"data.{name}={value} must be at least 0 and under 1, such as {example}.")
        super().__post_init__()
        require(
            self.branches != "recut" or self.pairs,
            "data.branches=recut cuts ready-made pairs again. Set data.pairs to data in Step-DPO's layout.",
        )
        require(
            self.reward is None or isinstance(self.reward, Reward),
            f"data.reward={self.reward!r} is not a reward. Pass an instance, such as RolloutReward().",
        )
        require(
            self.recipe is None or isinstance(self.recipe, Recipe),
            f"data.recipe={self.recipe!r} is not a recipe. Pass an instance, such as Verified().",
        )

    @property
    def problem_sources(self) -> list[str]:
        return [self.problems] if isinstance(self.problems, str) else self.problems or []

    @property
    def sources(self) -> list[str | None]:
        return [*self.problem_sources, self.pairs, self.samples, self.validation_problems, self.test_problems]

    def as_plain_values(self) -> dict[str, Any]:
        """For loggers and checkpoints, which take no objects."""
        objects: dict[str, Any] = {
            "recipe": self.recipe and describe_instance(self.recipe),
            "reward": self.reward and self.reward.description(),
            "fork_rule": self.fork_rule and getattr(self.fork_rule, "__name__", type(self.fork_rule).__name__),
            "checker": self.checker and checker_name(self.checker),
        }
        return {name: plain_value(value, f"data.{name}") for name, value in (vars(self) | objects).items()}
