"""Problems in, steps of preference pairs out."""

import signal
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer

from cgpo_lightning import stopping
from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.log import log
from cgpo_lightning.models.devices import default_device
from cgpo_lightning.models.source import ModelSource, Placement, fastest_dtype
from cgpo_lightning.pairs.files import Summary
from cgpo_lightning.pairs.store import PairStore
from cgpo_lightning.recipes.corpus import Corpus
from cgpo_lightning.recipes.options import DataOptions
from cgpo_lightning.recipes.tools import Tools
from cgpo_lightning.run import Run
from cgpo_lightning.runs.loop import is_trial, limit_epochs
from cgpo_lightning.runs.rounds import served, workers_of, write_rows
from cgpo_lightning.runs.state import RunState, new_run
from cgpo_lightning.settings import Settings, resolve
from cgpo_lightning.storage.atomic import check_output, remove
from cgpo_lightning.storage.tables import write_jsonl
from cgpo_lightning.training.ranks import Ranks
from cgpo_lightning.training.steps import Step, StepLoader


class CGPODataModule(LightningDataModule):
    def __init__(
        self, policy: str, run_dir: str | None = None, trust_remote_code: bool = False, **options: Any
    ) -> None:
        """Gives each round's pairs, which a recipe makes in cached stages.

        Args:
            policy: The model to sample from: a hub id or a folder.
            run_dir: An earlier run's folder, to resume or validate with its pairs. By default, a new run is made.
            trust_remote_code: Let the policy run Python code that comes with it.
        """
        super().__init__()
        self.corpus = Corpus(ModelSource(str(policy), trust_remote_code=trust_remote_code), DataOptions(**options))
        self.run_dir = run_dir
        self.resumed: dict[str, Any] | None = None
        """The record of the checkpoint that `cgpo_lightning.fit` goes on from."""
        self.delivers = False
        """Whether `cgpo_lightning.fit` is running, which exports the most accurate step and so needs it saved."""
        self._state: RunState | None = None
        # Loggers get these with the prefix `data.`, since the module has options of the same names.
        self.save_hyperparameters({"policy": str(policy), **self.corpus.options.as_plain_values()}, logger=False)

    @property
    def state(self) -> RunState:
        require(self._state, "This data module has no run yet. A Trainer starts one, with a CGPOModule.")
        assert self._state
        return self._state

    @property
    def run(self) -> Run:
        return self.state.run

    @property
    def store(self) -> PairStore:
        """The present round's pairs."""
        return self.state.store

    def start(self, settings: Settings, trainer: Trainer) -> RunState:
        """The state of this Trainer's run. It is the one that the data module has been in, if that can go on."""
        corpus, ranks = self.corpus, Ranks.of(trainer)
        named = Run(Path(self.run_dir).expanduser().absolute()) if self.run_dir else None
        if is_trial(trainer) and not named:  # it builds only what its steps need
            options = settings.data
            count = max(32, -(-trainer.max_steps * options.pairs_per_step // options.samples_per_problem))
            limit = min(count, options.limit or count)
            settings = replace(settings, data=replace(options, limit=limit, rounds=1))
            corpus = Corpus(corpus.source, corpus.options if options.samples else settings.data, most_validated=8)
        state = self._state
        if not (state and state.is_open and state.corpus is corpus and named in (None, state.run)):
            self._state = RunState(corpus, settings, named or new_run(trainer.default_root_dir, ranks), ranks)
        self.state.settings, self.state.ranks = settings, ranks
        self.hparams.update(settings.data.as_plain_values())
        return self.state

    def build(
        self,
        output: str | Path,
        samples_output: str | Path | None = None,
        *,
        dtype: torch.dtype | None = None,
        ranks: Ranks | None = None,
    ) -> Summary:
        """Write the pairs to a .jsonl or .parquet file, and if asked all sampled responses to a .jsonl file."""
        options, output = resolve(self.corpus, one_round=True).data, Path(output).expanduser()
        ranks = ranks or Ranks(default_device())
        require(options.rounds == 1, f"data.rounds={options.rounds} needs training between the rounds: use `fit`.")
        check_output(output, options.sources, (".jsonl", ".parquet"))
        if samples_output:
            require(not options.pairs, "samples_output needs data.problems: ready-made pairs have no samples.")
            check_output(Path(samples_output).expanduser(), (*options.sources, output))
        ranks.require_shared(self.corpus.cache, "data.cache_dir")
        placement = Placement(ranks.device, dtype or fastest_dtype(ranks.device), options.spread)
        tools = Tools(self.corpus, options, self.corpus.responder(placement, building=True), workers_of(ranks))
        try:
            with served(self.corpus, options, ranks):
                write_rows(tools, output, ranks, allow_empty=False)
        finally:
            if samples_output and ranks.rank == 0 and tools.responses:
                write_jsonl(Path(samples_output).expanduser(), tools.sample_rows())
        return tools.summary

    def train_dataloader(self) -> StepLoader:
        """Lightning asks before each epoch. Once a round's steps are used up, this grows the next round."""
        state, trainer = self.state, self.trainer
        assert trainer
        step, epoch = trainer.global_step, trainer.current_epoch
        used_up = step >= state.steps.stop and epoch >= state.position(step)[0]
        length = state.order.steps_per_epoch
        if used_up and not (state.is_over(step) or trainer.should_stop):
            if stopping.signals.listening:  # on a resume, Lightning has just put in handlers of its own
                stopping.listen()
            length = state.order.steps_per_epoch if state.advance(step, epoch) else 0
            limit_epochs(trainer, state.total_epochs if length else epoch)
        first = state.round.first_step
        return StepLoader(length, lambda step: self._step(state.order[step]), lambda: trainer.global_step - first)

    def val_dataloader(self) -> StepLoader | list[StepLoader]:
        state = self.state
        size, indices = state.settings.data.pairs_per_step, state.store.validation
        if not len(indices) and self.trainer and self.trainer.state.fn == "validate":
            log.info("No pairs are held out (data.validation_fraction=0), so the loss is over all of them.")
            indices = state.store.train
        if not (len(indices) or state.held_out.validation):
            return []
        # With no pairs, one empty step still lets Lightning run the validation in which accuracy is measured.
        return StepLoader(max(1, -(-len(indices) // size)), lambda step: self._step(indices[step * size :][:size]))

    def _step(self, indices: np.ndarray) -> Step:
        return Step.of(self.store, indices, self.state.settings.data.group_by_problem)

    @classmethod
    def load_from_checkpoint(cls, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise CGPOError("A checkpoint does not hold the reward. Make the data module anew, with the run as run_dir.")

    def on_exception(self, exception: BaseException) -> None:
        """Take down the ranks that this process started: they may be deep in a build, far from any collective."""
        launcher = self.trainer and self.trainer.strategy.launcher
        if launcher and not isinstance(exception, SystemExit):
            launcher.kill(signal.SIGKILL)
        if self._state:
            self._state.unlock()
            if not (self._state.is_open or self.run_dir):  # the folder is this job's own, and holds no work
                remove(self.run.folder)


def data_of(trainer: Trainer) -> CGPODataModule:
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, CGPODataModule):
        raise CGPOError("CGPOModule needs datamodule=CGPODataModule(...).")
    return data


def state_of(trainer: Trainer) -> RunState:
    return data_of(trainer).state
