"""Problems in, steps of preference pairs out."""

import os
import signal
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import ModelCheckpoint

from cgpo_lightning.errors import require
from cgpo_lightning.evaluation.benchmarks import read_benchmark
from cgpo_lightning.grading import check_gradable
from cgpo_lightning.log import log
from cgpo_lightning.models.source import ModelSource, Placement, fastest_dtype
from cgpo_lightning.pairs.build import Build
from cgpo_lightning.pairs.files import Summary, kept_pairs, write_pairs
from cgpo_lightning.pairs.options import DataOptions
from cgpo_lightning.pairs.ready_made import ready_made_candidates
from cgpo_lightning.pairs.store import PairStore
from cgpo_lightning.problems.problem import Problem, require_gold
from cgpo_lightning.sampling.policy import Policy
from cgpo_lightning.storage.atomic import check_output, lock_file, produce_once
from cgpo_lightning.storage.cache import cache_root
from cgpo_lightning.storage.tables import write_jsonl
from cgpo_lightning.training.ranks import Ranks
from cgpo_lightning.training.run import Run, new_run_name
from cgpo_lightning.training.steps import StepLoader, StepOrder
from cgpo_lightning.training.strategy import compute_dtype

_NO_EFFECT_ON_TRAINING = ("cache_dir", "shard_size", "decode_slots", "spread")


def run_seed() -> int:
    """What `seed_everything` was given."""
    return int(os.environ.get("PL_GLOBAL_SEED", 42))


class CGPODataModule(LightningDataModule):
    trainer: Any
    run: Run
    store: PairStore

    def __init__(self, policy: str, run_dir: str | None = None, **options: Any) -> None:
        """Builds preference pairs in cached stages, or takes ready-made ones.

        Args:
            policy: The model to sample from: a hub id or a folder.
            run_dir: An earlier run's folder, to resume or validate with its pairs. By default, a new run is made.
        """
        super().__init__()
        self.source, self.run_dir = ModelSource(str(policy)), run_dir
        self.options = DataOptions(**options)

    @property
    def seed(self) -> int:
        return run_seed() if self.options.seed is None else self.options.seed

    @cached_property
    def validation_problems(self) -> list[Problem]:
        options = self.options
        if not options.validation_problems:
            return []
        rows = read_benchmark(options.validation_problems, options.question_column, options.answer_column)
        problems = [problem for _, problem in rows]
        require(
            problems, f"{options.validation_problems} has no rows. Add problems, or unset data.validation_problems."
        )
        for problem in problems:
            require_gold(problem, "accuracy")
        check_gradable(problem.gold for problem in problems)
        return problems

    def policy(self, placement: Placement, source: ModelSource | None = None) -> Policy:
        """The policy, or with `source` another model that is prompted as it is."""
        options = self.options
        return Policy(
            source or self.source,
            options.template,
            placement,
            slots=options.decode_slots,
            max_length=options.max_length,
            quantization=None if source else options.quantization,
        )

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
        ranks = ranks or Ranks(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        inputs = options.problems, options.pairs, options.samples, options.validation_problems
        check_output(output, inputs, (".jsonl", ".parquet"))
        if samples_output:
            require(not options.pairs, "samples_output needs data.problems: ready-made pairs have no samples.")
            check_output(Path(samples_output), (*inputs, output))
        build, pairs = self._pairs(Placement(ranks.device, dtype or fastest_dtype(ranks.device), options.spread), ranks)
        if ranks.rank == 0:
            if samples_output:
                write_jsonl(Path(samples_output), build.sample_rows())
            write_pairs(output, pairs, build.summary)
        return build.summary

    def _pairs(self, placement: Placement, ranks: Ranks) -> tuple[Build, Iterator[pa.Table]]:
        ranks.require_shared(cache_root(self.options.cache_dir), "data.cache_dir")
        held_out = {problem.id for problem in self.validation_problems}
        build = Build(self.options, self.policy(placement), self.seed, held_out, ranks.rank, ranks.size)
        candidates = ready_made_candidates(build) if self.options.pairs else build.candidates()
        return build, kept_pairs(candidates, build.summary)

    def setup(self, stage: str) -> None:
        trainer, ranks = self.trainer, Ranks.of(self.trainer)
        trainer.lightning_module.check_setup()
        if not hasattr(self, "store"):
            root = Path(trainer.default_root_dir).absolute()
            ranks.require_shared(Path(self.run_dir or root), "run folder (trainer.default_root_dir)")
            self.run = Run(Path(self.run_dir).absolute() if self.run_dir else root / ranks.first(new_run_name()))
            if self.run_dir:
                require(
                    self.run.pairs.exists(), f"{self.run.pairs} is missing. Keep a checkpoint with its run's folder."
                )
            else:
                build, pairs = self._pairs(Placement(ranks.device, compute_dtype(trainer.precision)), ranks)
                produce_once(self.run.pairs, lambda path: write_pairs(path, pairs, build.summary))
            self.store = PairStore(self.run.pairs, self.options.validation_fraction, self.seed)
            log.info("%s\nRun folder: %s", self.store.summary, self.run.folder)
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                callback.dirpath = str(self.run.checkpoints)
        if stage == "fit" and not (len(self.store.validation) or self.validation_problems):
            trainer.limit_val_batches = 0

    @cached_property
    def order(self) -> StepOrder:
        return StepOrder(self.store, self.options.pairs_per_step, run_seed(), by_problem=self.options.group_by_problem)

    def train_dataloader(self) -> StepLoader:
        pack, trainer = self.trainer.lightning_module.pack, self.trainer
        return StepLoader(self.order.steps_per_epoch, lambda step: pack(self.order[step]), lambda: trainer.global_step)

    def val_dataloader(self) -> StepLoader:
        pack, size, indices = self.trainer.lightning_module.pack, self.options.pairs_per_step, self.store.validation
        if not len(indices) and self.trainer.state.fn == "validate":
            log.info("No pairs are held out (data.validation_fraction=0), so the loss is over all of them.")
            indices = self.store.train
        # With no pairs, one empty step still lets Lightning run the validation in which accuracy is measured.
        return StepLoader(max(1, -(-len(indices) // size)), lambda step: pack(indices[step * size :][:size]))

    def training_options(self) -> dict[str, Any]:
        """What must stay the same for a run to resume, as plain values."""
        values = {f.name: getattr(self.options, f.name) for f in fields(self.options)}
        values |= {"seed": self.seed, "reward": self.options.reward and self.options.reward.description()}
        return {f"data.{name}": value for name, value in values.items() if name not in _NO_EFFECT_ON_TRAINING}

    def on_exception(self, exception: BaseException) -> None:
        """Take down the ranks that this process started: they may be deep in a build, far from any collective."""
        if self.trainer.strategy.launcher and not isinstance(exception, SystemExit):
            self.trainer.strategy.launcher.kill(signal.SIGKILL)
        if hasattr(self, "run") and not self.run.pairs.exists():
            with suppress(OSError):
                lock_file(self.run.pairs).unlink(missing_ok=True)
                self.run.folder.rmdir()
