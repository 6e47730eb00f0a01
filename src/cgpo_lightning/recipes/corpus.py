"""The problems of a job, each file read once, and the model that is prompted with them."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from cgpo_lightning.errors import require
from cgpo_lightning.evaluation.benchmarks import read_benchmark
from cgpo_lightning.grading import is_judgeable, require_gradable
from cgpo_lightning.log import log
from cgpo_lightning.models.source import RECIPE_FILE, ModelSource, Placement
from cgpo_lightning.problems.held_out import HeldOut
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.problems.task import Task
from cgpo_lightning.recipes.given import GivenSolutions
from cgpo_lightning.recipes.interface import FORK_OPTIONS
from cgpo_lightning.recipes.options import DataOptions
from cgpo_lightning.sampling.remote import RemoteResponder
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.cache import cache_root
from cgpo_lightning.storage.tables import Row


@dataclass(eq=False)
class Corpus:
    source: ModelSource
    options: DataOptions
    """As the user gave them, with None for each one that the recipe chooses."""
    most_validated: int | None = None
    _held_out: dict[int | None, HeldOut] = field(default_factory=dict, init=False)

    @property
    def cache(self) -> Path:
        return cache_root(self.options.cache_dir)

    @cached_property
    def task(self) -> Task:
        return self.options.for_model(self.source.json(RECIPE_FILE))

    @cached_property
    def problems(self) -> list[Problem]:
        options = self.options
        forks = any(getattr(options, name) is not None for name in (*FORK_OPTIONS, "reward"))
        reads_solutions = "solution_column" in options.recipe.reads if options.recipe else not forks
        solutions = [options.solution_column or "solution"] * reads_solutions
        return [] if options.pairs else self.task.read_sources(options.problem_sources, solutions)

    @cached_property
    def solutions(self) -> GivenSolutions:
        return GivenSolutions(self.problems, (self.options.solution_column or "solution").strip().lower())

    @cached_property
    def validation_problems(self) -> list[Problem]:
        """Those of `data.validation_problems`."""
        return self._measured("validation_problems")

    @cached_property
    def test_problems(self) -> list[Problem]:
        """One that is also a validation problem helps to pick the model, so it cannot test that."""
        given, validation = self._measured("test_problems"), HeldOut(self.validation_problems)
        problems = [problem for problem in given if problem not in validation]
        require(problems or not given, "data.test_problems holds only validation problems. Give it other ones.")
        if len(problems) < len(given):
            log.info("Test problems that are left out, as they are validated on: %d.", len(given) - len(problems))
        return problems

    def _measured(self, option: str) -> list[Problem]:
        if not (source := getattr(self.options, option)):
            return []
        problems = list(islice(read_benchmark(source, self.task), self.most_validated))
        require(problems, f"{source} has no rows. Add problems, or unset data.{option}.")
        require_gradable(problems, "accuracy")
        return problems

    @cached_property
    def can_hold_out(self) -> list[Problem]:
        """In the order of their hashes, so that every seed takes the same. A written solution is kept for training."""
        test = HeldOut(test=self.test_problems)
        usable = {p.id: p for p in reversed(self.problems) if is_judgeable(p.gold) and p not in test}
        return sorted(usable.values(), key=lambda p: (bool(Row(p.row, p.where).get(self.solutions.column)), p.id))

    def held_out(self, count: int | None) -> HeldOut:
        """`count` is the value of `data.hold_out`, once it is resolved."""
        if count not in self._held_out:
            require(
                not count or count < len(self.can_hold_out),
                f"data.hold_out={count} would take every problem that can be graded. Lower it.",
            )
            validation = self.can_hold_out[:count] if count else self.validation_problems
            require_gradable(validation, "accuracy")
            self._held_out[count] = HeldOut(validation, self.test_problems)
        return self._held_out[count]

    @cached_property
    def responder_settings(self) -> dict[str, Any]:
        return {"slots": self.options.decode_slots, "max_length": self.options.max_length, "encoded": {}}

    def responder(self, placement: Placement, source: ModelSource | None = None, building: bool = False) -> Responder:
        """The policy, or with `source` another model that is prompted as it is."""
        options = self.options
        arguments = source or self.source, self.task, placement
        settings: dict[str, Any] = self.responder_settings | {
            "quantization": options.quantization if building else None
        }
        if building and options.server:
            return RemoteResponder(options.server, self.cache, *arguments, **settings)
        return Responder(*arguments, **settings)
