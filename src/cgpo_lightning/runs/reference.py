"""The reference's score of each branch that the loss reads it for, computed once and kept with the round's pairs."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from cgpo_lightning.pairs.store import PairStore
from cgpo_lightning.progress import Progress
from cgpo_lightning.storage.cache import entry
from cgpo_lightning.storage.shards import Stage
from cgpo_lightning.training.model import TrainableModel
from cgpo_lightning.training.scoring import micro_batches
from cgpo_lightning.training.steps import Step

_SHARD_SIZE = 1024


def score_reference(
    store: PairStore, wanted: np.ndarray, model: TrainableModel, cache: Path | None, *, by_problem: bool
) -> np.ndarray:  # -> (examples, branches)
    """The scores of the `wanted` rows, and NaN for the others. With a `cache`, runs of the same policy share them."""
    ranks, rows = model.ranks, np.flatnonzero(wanted)
    scores = np.full((len(store), store.branch_counts.max()), np.nan, np.float32)
    folder = None
    if cache and len(rows) and model.starts_as_stored() and model.loaded_dtype == model.placement.dtype:
        casting = str(model.placement.dtype), model.options.quantization, model.kernel, model.compiled
        subset = [] if wanted.all() else [rows.tolist()]
        folder = entry(cache, "reference", model.source.identity(cache), casting, store.digest, *subset)
    stage = Stage(folder or Path(), len(rows), _SHARD_SIZE)
    todo = ranks.first([span for span in stage.spans if not (folder and stage.path(span).exists())])
    start = model.at_start() if todo else model
    with Progress("reference", sum(map(len, todo)), shown=ranks.rank == 0 and bool(todo)) as bar:
        for span in stage.spans:
            own = rows[span.start : span.stop]
            if span not in todo:
                scores[own] = np.column_stack(stage.read(span).columns)
                continue
            scores[own] = _score(Step.of(store, own, by_problem), start, scores.shape[1], bar)
            if folder and ranks.rank == 0:
                stage.write(span, pa.table({str(n): column for n, column in enumerate(scores[own].T)}))
    return scores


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
