"""The reference's score of every pair, computed once and cached."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from tqdm.auto import tqdm

from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.pairs.store import PairStore
from cgpo_lightning.storage.shards import Stage
from cgpo_lightning.training.ranks import Ranks
from cgpo_lightning.training.steps import pack_step

_SHARD_SIZE = 1024


@torch.no_grad()
def reference_scores(
    store: PairStore, folder: Path, initial_model: Callable[[], LanguageModel], budget: int, ranks: Ranks
) -> np.ndarray:  # -> (pairs, 2)
    """All ranks score each shard together, since a sharded model runs only when all of them call it."""
    stage = Stage(folder, len(store), _SHARD_SIZE)
    todo = ranks.first([span for span in stage.spans if not stage.path(span).exists()])
    fresh = {}
    with tqdm(desc="reference", total=sum(map(len, todo)), disable=ranks.rank > 0 or not todo, mininterval=1) as bar:
        for span in todo:
            model, scores = initial_model(), torch.zeros(len(span), 2, device=ranks.device)
            for batch in pack_step(store, np.array(span), model, budget, ranks).micro_batches:
                scores[model.send(torch.from_numpy(batch.indices - span.start))] = batch.logprobs(model)
                bar.update(min(len(batch.indices) * ranks.size, bar.total - bar.n))
            fresh[span] = ranks.sum(scores).cpu().numpy()
            if ranks.rank == 0:
                stage.write(span, pa.table(list(fresh[span].T), ["chosen", "rejected"]))
    return np.concatenate([fresh[s] if s in fresh else np.column_stack(stage.read(s).columns) for s in stage.spans])
