"""Where a run stands: its folder, its present round and that round's pairs. With several ranks, all call alike."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import BaseFileLock, FileLock, Timeout

from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.log import log
from cgpo_lightning.models.source import Placement
from cgpo_lightning.pairs.files import Summary, read_summary, require_pairs
from cgpo_lightning.pairs.store import PairStore
from cgpo_lightning.problems.held_out import HeldOut
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.recipes.corpus import Corpus
from cgpo_lightning.run import Round, Run, new_run_name
from cgpo_lightning.runs.accuracy import did_harm
from cgpo_lightning.runs.reference import score_reference
from cgpo_lightning.runs.rounds import grow_from_live, grow_from_start
from cgpo_lightning.settings import Settings
from cgpo_lightning.storage.atomic import atomic, require_writable
from cgpo_lightning.training.model import TrainableModel
from cgpo_lightning.training.optimizers import learning_rate
from cgpo_lightning.training.options import ModelOptions
from cgpo_lightning.training.ranks import Ranks, run_seed
from cgpo_lightning.training.steps import StepOrder


def new_run(root: str | Path, ranks: Ranks) -> Run:
    return Run(Path(root).absolute() / ranks.first(new_run_name()))


class Learner(Protocol):
    """What a run needs of a CGPOModule."""

    model: TrainableModel

    def reads_reference(self, compared: bool) -> bool: ...
    def is_stock(self, method: str) -> bool: ...


class RunState:
    # These three are set by `open`.
    round: Round
    store: PairStore
    order: StepOrder
    # These two are set as each Trainer starts.
    learner: Learner
    options: dict[str, Any]
    """What a checkpoint records, and what must stay the same for the run to resume."""

    def __init__(self, corpus: Corpus, settings: Settings, run: Run, ranks: Ranks) -> None:
        require_writable(run.folder, "Name another place as trainer.default_root_dir.")
        ranks.require_shared(run.folder.parent, "run folder (trainer.default_root_dir)")
        self.corpus, self.settings, self.run, self.ranks = corpus, settings, run, ranks
        self.is_open = False
        self.validating = False
        """Whether the last step's validation was cut short, and Lightning is still to run it."""
        self._lock: BaseFileLock | None = None

    @property
    def model(self) -> TrainableModel:
        return self.learner.model

    @property
    def held_out(self) -> HeldOut:
        return self.corpus.held_out(self.settings.data.hold_out)

    @cached_property
    def problems(self) -> int | None:
        """How many there are to train on. A run that has its pairs goes on where their source is out of reach."""
        with suppress(CGPOError):
            return len({problem.id for problem in self.corpus.problems} - self.held_out.ids)
        return None

    def trained_problems(self) -> Iterator[Problem]:
        """Those of all the rounds so far, once each."""
        tables = (pq.read_table(path, columns=["problem_id", "question"]) for path in self.run.all_pairs())
        questions = {key: text for table in tables for key, text in zip(*table.to_pydict().values(), strict=True)}
        return (Problem(question or "") for question in questions.values())

    @property
    def rounds(self) -> int:
        return self.settings.data.rounds

    @property
    def steps(self) -> range:
        """Those of the present round. In a run of one round, `max_steps` may take the place of the epochs."""
        first, epochs = self.round.first_step, self.settings.epochs
        return range(first, first + (epochs * self.order.steps_per_epoch if epochs > 0 else self.settings.max_steps))

    @property
    def total_epochs(self) -> int:
        """Of the whole run, if no later round is skipped."""
        return self.round.first_epoch + (self.rounds - self.round.number) * self.settings.epochs

    def is_over(self, step: int) -> bool:
        last_round = self.round.number + 1 == self.rounds
        return 0 < self.settings.max_steps <= step or (last_round and step >= self.steps.stop)

    def position(self, step: int) -> tuple[int, int]:
        """The epoch, and the place in it, of the step that follows `step` finished ones."""
        epoch, place = divmod(step - self.round.first_step, self.order.steps_per_epoch)
        return self.round.first_epoch + epoch, place

    def learning_rate(self, step: int, options: ModelOptions) -> float:
        """On the run's one schedule. The lengths of later rounds are not known, so each takes an equal part of it."""
        part = self.round if step >= self.round.first_step else Round()  # else a new Trainer is about to start anew
        done, length = step - part.first_step, len(self.steps)
        if not (part.own_schedule and done < length):
            done, length = part.number * length + done, self.rounds * length
        limit = self.settings.max_steps
        cut_short = limit > 0 and (step / limit, length) > (done / length, limit)
        return part.rate_factor * learning_rate(*((step, limit) if cut_short else (done, length)), options)

    def begin(self, placement: Placement, *, grow: bool) -> None:
        """Open the first round that has rows. With `grow`, the stored policy makes them."""
        for number in range(self.rounds):
            if grow:
                self._announce(number)
                grow_from_start(self.corpus, self.settings.data, self.run, number, placement, self.ranks)
            if self._open_or_skip(Round(number=number)):
                return
        require_pairs(0, self._summary(self.run.round_pairs(self.rounds - 1)))

    def advance(self, step: int, epoch: int) -> bool:
        """Grow the next round from the trained weights, which are also its reference. False if none has rows."""
        factor = self.round.rate_factor
        if self.settings.recipe.slows_after_harm and self.ranks.first(
            self.ranks.rank == 0 and did_harm(self.run, step)
        ):
            log.warning("This round lowered the accuracy significantly, so the learning rate is halved from here on.")
            factor /= 2
        for number in range(self.round.number + 1, self.rounds):
            self._announce(number)
            grow_from_live(self.corpus, self.settings.data, self.run, number, self.model)
            if self._open_or_skip(Round(number=number, first_step=step, first_epoch=epoch, rate_factor=factor)):
                self.model.mark_start(anew=True)
                self.score_reference()
                return True
        return False

    def _announce(self, number: int) -> None:
        if self.rounds > 1:
            log.info("\nRound %d of %d", number + 1, self.rounds)

    def _summary(self, path: Path) -> Summary:
        require(path.exists(), f"{path} is missing. Keep a checkpoint with its run's folder.")
        try:
            return read_summary(path)
        except (pa.ArrowException, OSError, KeyError, TypeError) as error:
            raise CGPOError(f"{path} cannot be read ({first_line(error)}). Restore it, or start a new run.") from error

    def _read(self, number: int) -> PairStore | None:
        path, options = self.run.round_pairs(number), self.settings.data
        if not self._summary(path).kept:
            return None
        split_over = self.corpus.problems if options.validation_fraction and self.rounds > 1 else ()
        return PairStore(path, options.validation_fraction, options.seed, (problem.id for problem in split_over))

    def _open_or_skip(self, part: Round) -> bool:
        store = self._read(part.number)
        if store and len(store.train):
            self.open(part, store)
            return True
        if self.rounds > 1:
            causes = self._summary(self.run.round_pairs(part.number)).causes
            log.warning("Round %d has nothing to train on (dropped: %s), so it is skipped.", part.number + 1, causes)
        return False

    def open(self, part: Round, store: PairStore | None = None) -> None:
        options, store = self.settings.data, store or self._read(part.number)
        assert store
        self.round, self.store, self.is_open = part, store, True
        self.order = StepOrder(store, options.pairs_per_step, run_seed(), by_problem=options.group_by_problem)
        log.info("%s", store.summary)

    def restore(self, part: Round, source: Run) -> None:
        """Turn to a checkpoint's round. If this run lacks the rounds up to there, they are copied from `source`."""
        if self.ranks.rank == 0:
            for number in range(part.number + 1):
                if not self.run.round_pairs(number).exists() and source.round_pairs(number).exists():
                    with atomic(self.run.round_pairs(number)) as draft:
                        shutil.copyfile(source.round_pairs(number), draft)
        self.ranks.gather(None)
        if not self.is_open or part != self.round:
            self.open(part)

    def start_anew(self, root: str | Path) -> None:
        """Take the first round's pairs into a new folder."""
        self.unlock()
        earlier, self.run = self.run, new_run(root, self.ranks)
        first = next(n for n, path in enumerate(earlier.all_pairs()) if read_summary(path).kept)
        self.restore(Round(number=first), earlier)
        self.lock()

    def score_reference(self, *, resumed: bool = False, save: bool = True) -> None:
        """Give the store the reference's scores, unless it has those of this very reference."""
        model, store = self.model, self.store
        model.mark_start()
        if model.options.reference == "resident":
            model.keep_reference_resident()
            return
        wanted = np.where(store.compared, self.learner.reads_reference(True), self.learner.reads_reference(False))
        scorer = model.start_checksums, model.placement.dtype, model.options.quantization, wanted.sum()
        if store.scorer is None and store.reference is not None:  # it was read from the run's file
            trained_on = model.record.get("options", {}).get("the pairs")
            store.scorer = scorer if (model.trained() and trained_on == store.digest) or resumed else None
        if model.ranks.any(store.scorer != scorer):
            cache = self.corpus.cache if self.learner.is_stock("configure_model") else None
            by_problem = self.settings.data.group_by_problem
            store.reference, store.scorer = score_reference(store, wanted, model, cache, by_problem=by_problem), scorer
            if model.ranks.rank == 0 and save:
                store.save(self.run.round_pairs(self.round.number))

    def lock(self) -> None:
        """Keep other jobs out of the run until `unlock`. The system frees the lock of a job that dies."""
        if self.ranks.rank == 0 and not self._lock:
            with suppress(Timeout):
                self._lock = FileLock(self.run.lock, timeout=0).acquire().lock  # type: ignore[assignment]
        require(
            self.ranks.first(bool(self._lock)),
            f"Another job is training in {self.run.folder}. Wait for it to end, or stop it first.",
        )

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()
        self._lock = None
