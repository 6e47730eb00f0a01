"""Problems in, steps of preference pairs out."""

import shutil
import signal
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, cast

import pyarrow as pa
import torch
from filelock import FileLock, Timeout
from lightning.pytorch import LightningDataModule

from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.evaluation.benchmarks import read_benchmark
from cgpo_lightning.grading import require_gradable
from cgpo_lightning.log import log
from cgpo_lightning.models.devices import default_device
from cgpo_lightning.models.source import RECIPE_FILE, ModelSource, Placement, fastest_dtype
from cgpo_lightning.pairs.build import Build
from cgpo_lightning.pairs.files import Summary, kept_pairs, write_pairs
from cgpo_lightning.pairs.options import DEPEND_ON_THE_RECIPE, DataOptions
from cgpo_lightning.pairs.paper import PaperBuild
from cgpo_lightning.pairs.ready_made import ready_made_drafts
from cgpo_lightning.pairs.store import PairStore
from cgpo_lightning.pairs.verified import VerifiedBuild
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.problems.task import Task
from cgpo_lightning.run import Round, Run, new_run_name
from cgpo_lightning.sampling.remote import RemoteResponder
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.atomic import atomic, check_output, lock_file, produce_once, require_writable
from cgpo_lightning.storage.cache import cache_root
from cgpo_lightning.storage.tables import write_jsonl
from cgpo_lightning.training.inputs import data_inputs
from cgpo_lightning.training.ranks import Ranks, run_seed
from cgpo_lightning.training.steps import Step, StepLoader, StepOrder
from cgpo_lightning.training.strategy import compute_dtype


class CGPODataModule(LightningDataModule):
    trainer: Any
    _lock: Any = None
    _trial: int | None = None
    """Under `fast_dev_run`, the number of problems or pairs that are used."""

    def __init__(
        self, policy: str, run_dir: str | None = None, trust_remote_code: bool = False, **options: Any
    ) -> None:
        """Builds preference pairs in cached stages when they are first needed, or takes ready-made ones.

        Args:
            policy: The model to sample from: a hub id or a folder.
            run_dir: An earlier run's folder, to resume or validate with its pairs. By default, a new run is made.
            trust_remote_code: Let the policy run Python code that comes with it.
        """
        super().__init__()
        self.source, self.run_dir = ModelSource(str(policy), trust_remote_code=trust_remote_code), run_dir
        self.options = DataOptions(**options)
        self.unset_options = {name for name in DEPEND_ON_THE_RECIPE if options.get(name) is None}
        self.round, self._sampled_from = Round(), cast(ModelSource | None, None)
        # Loggers get these with the prefix `data.`, since the module has options of the same names.
        self.save_hyperparameters({"policy": str(policy), **self.options.as_plain_values()}, logger=False)

    @property
    def seed(self) -> int:
        return run_seed() if self.options.seed is None else self.options.seed

    @cached_property
    def task(self) -> Task:
        return self.options.for_model(self.source.json(RECIPE_FILE))

    @cached_property
    def problems(self) -> list[Problem]:
        return [] if self.options.pairs else self.task.read_sources(self.options.problem_sources)

    @cached_property
    def validation_problems(self) -> list[Problem]:
        if not (source := self.options.validation_problems):
            return []
        problems = list(read_benchmark(source, self.task))
        require(problems, f"{source} has no rows. Add problems, or unset data.validation_problems.")
        require_gradable(problems, "accuracy")
        return problems

    @cached_property
    def inputs(self) -> dict[str, str]:
        """Hashes of the files and the code that the pairs come from, taken before any of that code runs."""
        return data_inputs(self)

    def responder(
        self, placement: Placement, source: ModelSource | None = None, *, building: bool = False
    ) -> Responder:
        """The policy, or with `source` another model that is prompted as it is."""
        options, arguments = self.options, (source or self.source, self.task, placement)
        settings: dict[str, Any] = {"slots": options.decode_slots, "max_length": options.max_length}
        if building and options.server:
            cache = cache_root(options.cache_dir)
            return RemoteResponder(options.server, cache, *arguments, **settings, quantization=options.quantization)
        return Responder(*arguments, **settings, quantization=options.quantization if building else None)

    def build(
        self,
        output: str | Path,
        samples_output: str | Path | None = None,
        *,
        dtype: torch.dtype | None = None,
        ranks: Ranks | None = None,
    ) -> Summary:
        """Write the pairs to a .jsonl or .parquet file, and if asked all sampled responses to a .jsonl file."""
        options, output = self.options, Path(output).expanduser()
        ranks = ranks or self._ranks
        require(
            (options.rounds or 1) == 1, f"data.rounds={options.rounds} needs training between the rounds: use `fit`."
        )
        inputs = *options.problem_sources, options.pairs, options.samples, options.validation_problems
        check_output(output, inputs, (".jsonl", ".parquet"))
        if samples_output:
            require(not options.pairs, "samples_output needs data.problems: ready-made pairs have no samples.")
            check_output(Path(samples_output).expanduser(), (*inputs, output))
        build, pairs = self._pairs(Placement(ranks.device, dtype or fastest_dtype(ranks.device), options.spread), ranks)
        if ranks.rank == 0:
            if samples_output:
                write_jsonl(Path(samples_output).expanduser(), build.sample_rows())
            write_pairs(output, pairs, build.summary)
        return build.summary

    def _pairs(self, placement: Placement, ranks: Ranks) -> tuple[Build, Iterator[pa.Table]]:
        ranks.require_shared(cache_root(self.options.cache_dir), "data.cache_dir")
        held_out = {key for problem in self.validation_problems for key in (problem.id, problem.loose_id)}
        responder = self.responder(placement, self._sampled_from, building=True)
        job = ranks.first(uuid.uuid4().hex)
        recipe = VerifiedBuild if self.options.verified else PaperBuild
        options = (
            replace(self.options, limit=min(self._trial, self.options.limit or self._trial))
            if self._trial
            else self.options
        )
        problems = self.problems if options.samples else self.problems[: self._trial]  # given samples may be of any
        build = recipe(
            options,
            responder,
            self.seed,
            problems,
            held_out,
            ranks.rank,
            ranks.size,
            self.round,
            job,
        )
        drafts = ready_made_drafts(build) if self.options.pairs else build.drafts()
        return build, kept_pairs(drafts, build.summary)

    @property
    def _ranks(self) -> Ranks:
        if self.trainer:
            return Ranks.of(self.trainer)
        return Ranks(default_device())

    @property
    def stages(self) -> list[str]:
        """The names of the stages that make the pairs."""
        options = self.options
        if options.pairs or (self.run_dir and self.round.is_last):
            return ["confidences"] if options.branches == "recut" else []
        found = ["candidates"] if options.fork_rule else []
        if options.verified:
            return ["samples", "grades", *found, "rollouts"] if options.candidates else ["samples", "grades"]
        return ["samples", *found, "forks", "branches"]

    @property
    def would_sample(self) -> bool:
        """Whether the pairs are still to be made from the policy's stored weights."""
        return not (self.options.pairs or self.run_dir or self.round.number or "store" in vars(self))

    @cached_property
    def run(self) -> Run:
        folder = Path(self.run_dir).expanduser().absolute() if self.run_dir else self._new_folder()
        require_writable(folder, "Name another place as trainer.default_root_dir.")
        self._ranks.require_shared(folder.parent, "run folder (trainer.default_root_dir)")
        return Run(folder)

    def _new_folder(self) -> Path:
        root = Path(self.trainer.default_root_dir if self.trainer else "runs")
        return root.absolute() / self._ranks.first(new_run_name())

    def lock_run(self) -> None:
        """Keep other jobs out of the run until `unlock_run`. The system frees the lock of a job that dies."""
        if self._ranks.rank == 0 and not self._lock:
            with suppress(Timeout):
                self._lock = FileLock(self.run.lock, timeout=0).acquire().lock
        require(
            self._ranks.first(bool(self._lock)),
            f"Another job is training in {self.run.folder}. Wait for it to end, or stop it first.",
        )

    def unlock_run(self) -> None:
        if self._lock:
            self._lock.release()
        self._lock = None

    def start_new_run(self) -> None:
        """Take the same pairs into a new folder."""
        self.unlock_run()
        earlier, self.run = self.run, Run(self._new_folder())
        if self._ranks.rank == 0:
            with atomic(self.run.pairs) as draft:
                shutil.copyfile(earlier.pairs, draft)

    def start_trial(self, steps: int) -> None:
        """Build only what `fast_dev_run` needs for this many steps. With 0, go back to all the data, in a new run."""
        if self._trial:
            for name in ("store", "order", "run", "validation_problems"):
                vars(self).pop(name, None)
        self._trial = None
        if steps and "store" not in vars(self) and not self.run_dir:
            self._trial = max(32, -(-steps * self._step_size // self.options.samples_per_problem))
            self.validation_problems = self.validation_problems[:8]

    def start_round(self, part: Round, model: ModelSource | None = None) -> None:
        """Turn to another round. `model` samples its pairs, unless the run holds them already."""
        self.round, self._sampled_from = part, model
        for name in ("store", "order"):
            vars(self).pop(name, None)

    @cached_property
    def store(self) -> PairStore:
        """The run's pairs. With several ranks, all must ask for them together the first time."""
        path, ranks, _ = self.run.round_pairs(self.round.number), self._ranks, self.inputs
        if self.run_dir and not self._sampled_from:
            require(path.exists(), f"{path} is missing. Keep a checkpoint with its run's folder.")
        else:
            dtype = compute_dtype(self.trainer.precision) if self.trainer else fastest_dtype(ranks.device)
            build, pairs = self._pairs(Placement(ranks.device, dtype), ranks)
            produce_once(path, lambda path: write_pairs(path, pairs, build.summary))
        try:
            return PairStore(path, self.options.validation_fraction, self.seed)
        except (pa.ArrowException, OSError, KeyError) as error:
            raise CGPOError(f"{path} cannot be read ({first_line(error)}). Restore it, or start a new run.") from error

    @cached_property
    def order(self) -> StepOrder:
        return StepOrder(self.store, self._step_size, run_seed(), by_problem=self.options.group_by_problem)

    def train_dataloader(self) -> StepLoader:
        position = self.trainer and (lambda: self.trainer.global_step - self.round.first_step)
        return StepLoader(self.order.steps_per_epoch, lambda step: self._step(self.order[step]), position)

    def val_dataloader(self) -> StepLoader | list[StepLoader]:
        size, indices = self._step_size, self.store.validation
        if not len(indices) and self.trainer and self.trainer.state.fn == "validate":
            log.info("No pairs are held out (data.validation_fraction=0), so the loss is over all of them.")
            indices = self.store.train
        if not len(indices) and not self.validation_problems:
            return []
        # With no pairs, one empty step still lets Lightning run the validation in which accuracy is measured.
        return StepLoader(max(1, -(-len(indices) // size)), lambda step: self._step(indices[step * size :][:size]))

    @property
    def _step_size(self) -> int:
        return self.options.pairs_per_step or 128  # it is settled when a Trainer starts

    def _step(self, indices: Any) -> Step:
        return Step.of(self.store, indices, self.options.group_by_problem)

    @classmethod
    def load_from_checkpoint(cls, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise CGPOError("A checkpoint does not hold the reward. Make the data module anew, with the run as run_dir.")

    def on_exception(self, exception: BaseException) -> None:
        """Take down the ranks that this process started: they may be deep in a build, far from any collective."""
        if self.trainer.strategy.launcher and not isinstance(exception, SystemExit):
            self.trainer.strategy.launcher.kill(signal.SIGKILL)
        self.unlock_run()
        if "run" in vars(self) and not self.run.pairs.exists():
            with suppress(OSError):
                lock_file(self.run.pairs).unlink(missing_ok=True)
                self.run.folder.rmdir()
