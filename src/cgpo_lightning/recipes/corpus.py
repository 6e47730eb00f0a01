"""The problems of a job, each file read once, and the model that is prompted with them."""

from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from cgpo_lightning.errors import require
from cgpo_lightning.evaluation.benchmarks import read_benchmark
from cgpo_lightning.grading import require_gradable
from cgpo_lightning.models.source import RECIPE_FILE, ModelSource, Placement
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.problems.task import Task
from cgpo_lightning.recipes.choice import choose_recipe
from cgpo_lightning.recipes.options import DataOptions
from cgpo_lightning.sampling.remote import RemoteResponder
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.cache import cache_root


@dataclass(eq=False)
class Corpus:
    source: ModelSource
    options: DataOptions
    """As the user gave them, with None for each one that the recipe chooses."""
    most_validated: int | None = None

    @property
    def cache(self) -> Path:
        return cache_root(self.options.cache_dir)

    @cached_property
    def task(self) -> Task:
        return self.options.for_model(self.source.json(RECIPE_FILE))

    @cached_property
    def problems(self) -> list[Problem]:
        options = self.options
        solutions = [options.solution_column or "solution"] * ("solution_column" in choose_recipe(options).reads)
        return [] if options.pairs else self.task.read_sources(options.problem_sources, solutions)

    @cached_property
    def validation_problems(self) -> list[Problem]:
        if not (source := self.options.validation_problems):
            return []
        problems = list(islice(read_benchmark(source, self.task), self.most_validated))
        require(problems, f"{source} has no rows. Add problems, or unset data.validation_problems.")
        require_gradable(problems, "accuracy")
        return problems

    def responder(self, placement: Placement, source: ModelSource | None = None, building: bool = False) -> Responder:
        """The policy, or with `source` another model that is prompted as it is."""
        options = self.options
        arguments = source or self.source, self.task, placement
        settings: dict[str, Any] = {"slots": options.decode_slots, "max_length": options.max_length}
        settings["quantization"] = options.quantization if building else None
        if building and options.server:
            return RemoteResponder(options.server, self.cache, *arguments, **settings)
        return Responder(*arguments, **settings)
