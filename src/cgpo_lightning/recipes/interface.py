"""What a recipe decides: its options' defaults, its stages, and the rows of each round."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import pyarrow as pa

from cgpo_lightning.recipes.work import Decode, Lengths, Train, Work

if TYPE_CHECKING:
    from cgpo_lightning.recipes.corpus import Corpus
    from cgpo_lightning.recipes.options import DataOptions
    from cgpo_lightning.recipes.tools import Tools

Draft = dict[str, Any]
"""A row of a pairs file, or {"dropped": cause} for one that is left out and counted."""

FORK_OPTIONS: set[str] = {
    "samples",
    "samples_per_problem",
    "temperature",
    "candidates",
    "fork_rule",
    "stop_quantile",
    "branches",
}
RECIPE_OPTIONS = {*FORK_OPTIONS, "pairs", "reward", "budget", "solution_column"}
"""The options under `data` that only some recipes read."""
_MOST_ROUNDS, _LEAST_SAMPLES_A_ROUND = 8, 70
_RATE_TIMES_WIDTH = 1.25e-5 * 576  # tuned at a width of 576. Adam's best rate falls in proportion to the width.


class Recipe(ABC):
    """Write a subclass as a frozen dataclass. Its fields are then options, such as `--data.recipe.tries`."""

    reads: ClassVar[set[str]] = {"temperature", "samples_per_problem"}
    """Those of RECIPE_OPTIONS that it takes. Any other is refused."""
    compares: ClassVar[bool] = True
    """Whether its rows can have rejected branches, so that the reference has something to score."""
    slows_after_harm: ClassVar[bool] = False
    """Whether the learning rate is halved after a round that lowered the validation accuracy significantly."""

    @abstractmethod
    def grow(self, tools: Tools) -> Iterable[Draft | pa.Table]:
        """One round's rows, singly or in tables. Every rank runs this, and the tools divide the work among them."""

    def defaults(self, corpus: Corpus, *, lora: bool) -> dict[str, Any]:
        """Values for options that the user left unset, by their dotted names. These suit likelihood training."""
        options = corpus.options
        samples = len(corpus.problems) * (options.samples_per_problem or 1) * (not options.samples)
        rounds = options.rounds or max(1, min(_MOST_ROUNDS, samples // _LEAST_SAMPLES_A_ROUND))
        width = corpus.source.config.get_text_config().hidden_size
        return {
            "data.rounds": rounds,
            "data.temperature": 0.3,
            "data.pairs_per_step": min(128, max(8, samples // rounds // 64)),
            "model.learning_rate": float(f"{_RATE_TIMES_WIDTH / width * (10 if lora else 1):.2g}"),
            "model.warmup_ratio": 0.0,
            "model.nll_weight": 1.0,
            "trainer.max_epochs": 1,
        }

    def describe(self, options: DataOptions) -> str:
        """For the log and the model card. It completes the sentence "The model is trained ..."."""
        return f"with the recipe {type(self).__name__}"

    def stages(self, options: DataOptions) -> list[str]:
        """The names of the stages that `grow` runs, for the progress bars."""
        return ["search"]

    def grades(self, options: DataOptions) -> bool:
        """Whether it grades responses, and so needs answers or a checker."""
        return True

    def work(self, options: DataOptions, lengths: Lengths, count: float) -> Iterator[Work]:
        """What a round of `count` samples computes, for `cgpo plan`."""
        yield Decode("search", count, lengths.response, lengths.own_prompt)
        yield Train(count * lengths.solved, count * lengths.solved * (lengths.own_prompt + lengths.response))
