"""The reference's score of every branch, computed once and kept with the run's pairs."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from lightning.pytorch import Callback

from cgpo_lightning.pairs.store import PairStore
from cgpo_lightning.progress import Progress
from cgpo_lightning.storage.cache import cache_root, entry
from cgpo_lightning.storage.shards import Stage
from cgpo_lightning.training.model import TrainableModel
from cgpo_lightning.training.scoring import micro_batches
from cgpo_lightning.training.steps import Step

_SHARD_SIZE = 1024


class ReferenceScores(Callback):
    def __init__(self, *, cache: bool) -> None:
        """`cache` says whether other runs of the same policy may share the scores."""
        self.cache = cache

    def score(self, trainer: Any, module: Any, *_: Any, **__: Any) -> None:
        data, model = trainer.datamodule, module.model
        model.mark_start()
        if module.options.reference == "resident":
            model.keep_reference_resident()
            return
        store, scorer = data.store, (model.start_checksums, model.placement.dtype, model.options.quantization)
        if store.scorer is None and store.reference is not None:  # it was read from the run's file
            trained_on = getattr(module, "record", {}).get("options", {}).get("the pairs")
            store.scorer = scorer if (model.trained() and trained_on == store.digest) or trainer.ckpt_path else None
        if model.ranks.any(store.scorer != scorer):
            store.reference, store.scorer = self._scores(store, model, data.options), scorer
            if model.ranks.rank == 0 and (trainer.state.fn == "fit" or not data.run.has_steps()):
                store.save(data.run.round_pairs(data.round.number))

    # Lightning's Tuner saves a checkpoint and then trains, before any other callback's `on_fit_start`.
    on_fit_start = on_validation_start = on_save_checkpoint = score  # type: ignore[assignment]

    def _scores(self, store: PairStore, model: TrainableModel, options: Any) -> np.ndarray:
        root, ranks = cache_root(options.cache_dir), model.ranks
        shared = self.cache and model.starts_as_stored() and model.loaded_dtype == model.placement.dtype
        casting = str(model.placement.dtype), model.options.quantization, model.kernel, model.compiled
        stage = Stage(
            entry(root, "reference", model.source.identity(root), casting, store.digest), len(store), _SHARD_SIZE
        )
        todo = ranks.first([span for span in stage.spans if not (shared and stage.path(span).exists())])
        start, fresh = model.at_start() if todo else model, {}
        with Progress("reference", sum(map(len, todo)), shown=ranks.rank == 0 and bool(todo)) as bar:
            for span in todo:
                step = Step.of(store, np.array(span), options.group_by_problem)
                fresh[span] = _score(step, start, store.branch_counts.max(), bar)
                if shared and ranks.rank == 0:
                    stage.write(span, pa.table({str(n): column for n, column in enumerate(fresh[span].T)}))
        return np.concatenate([fresh[s] if s in fresh else np.column_stack(stage.read(s).columns) for s in stage.spans])


@torch.no_grad()
def _score(step: Step, model: TrainableModel, width: int, bar: Progress) -> np.ndarray:  # -> (examples, width)
    """All ranks score each shard together, since a sharded model runs only when all of them call it."""
    scores = torch.zeros(len(step.examples) * width, device=model.ranks.device)
    with model.compute_weights():
        for batch in micro_batches(step, model):
            cells = [place * width + n for place in batch.places for n in range(len(step.examples[place].labels))]
            logprobs = model.branch_logprobs(batch.inputs)
            scores[model.to_device(torch.tensor(cells, dtype=torch.int64))] = logprobs[: len(cells)]
            bar.update(len(batch.places) * model.ranks.size)
    return model.ranks.sum(scores).view(-1, width).cpu().numpy()
