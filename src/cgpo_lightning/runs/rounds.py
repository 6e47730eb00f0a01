"""Making a round's pairs file: from the stored policy, from the weights in training, or on a server."""

import uuid
from collections import deque
from collections.abc import Callable
from pathlib import Path

from cgpo_lightning.export.model import export_model
from cgpo_lightning.models.source import ModelSource, Placement
from cgpo_lightning.pairs.files import write_pairs
from cgpo_lightning.recipes.corpus import Corpus
from cgpo_lightning.recipes.options import DataOptions
from cgpo_lightning.recipes.tools import Tools
from cgpo_lightning.run import Run
from cgpo_lightning.runs.live import LiveResponder
from cgpo_lightning.storage.shards import Workers
from cgpo_lightning.training.model import TrainableModel
from cgpo_lightning.training.ranks import Ranks


def workers_of(ranks: Ranks, wait: Callable[[], object] = tuple) -> Workers:
    return Workers(ranks.rank, ranks.size, ranks.first(uuid.uuid4().hex), wait)


def write_rows(tools: Tools, path: Path, ranks: Ranks, *, allow_empty: bool = True) -> None:
    """Every rank runs the recipe, and the first one writes the file."""
    rows = tools.rows(allow_empty=allow_empty)
    if ranks.rank == 0:
        write_pairs(path, rows, tools.summary)
    else:
        deque(rows, maxlen=0)
    ranks.gather(None)


def grow_from_start(corpus: Corpus, options: DataOptions, run: Run, number: int, at: Placement, ranks: Ranks) -> None:
    """Its stages go to the shared cache, since other runs start from the same weights."""
    ranks.require_shared(corpus.cache, "data.cache_dir")
    tools = Tools(corpus, options, corpus.responder(at, building=True), workers_of(ranks), run.all_pairs()[:number])
    write_rows(tools, run.round_pairs(number), ranks)


def grow_from_live(corpus: Corpus, options: DataOptions, run: Run, number: int, model: TrainableModel) -> None:
    """Its stages belong to the run."""
    ranks, earlier = model.ranks, run.all_pairs()[:number]
    if options.server:  # which needs the weights in a folder
        export_model(model, run.sampler)
        source = ModelSource(str(run.sampler), trust_remote_code=corpus.source.trust_remote_code)
        remote = corpus.responder(model.placement, source, building=True)
        write_rows(
            Tools(corpus, options, remote, workers_of(ranks), earlier, run.stages), run.round_pairs(number), ranks
        )
        return
    live = LiveResponder(corpus, model)
    with live.decoding() as wait:
        tools = Tools(corpus, options, live, workers_of(ranks, wait), earlier, run.stages)
        write_rows(tools, run.round_pairs(number), ranks)
