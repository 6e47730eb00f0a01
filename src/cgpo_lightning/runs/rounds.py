"""Making a round's pairs file: from the stored policy, from the weights in training, or on a server."""

import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cgpo_lightning.export.model import export_model
from cgpo_lightning.log import log
from cgpo_lightning.models.memory import release_memory
from cgpo_lightning.models.source import ModelSource, Placement
from cgpo_lightning.pairs.files import write_pairs
from cgpo_lightning.recipes.corpus import Corpus
from cgpo_lightning.recipes.options import DataOptions
from cgpo_lightning.recipes.tools import Tools
from cgpo_lightning.run import Run
from cgpo_lightning.runs.live import LiveResponder
from cgpo_lightning.sampling.control import NEEDS, ServerControl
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
    with served(corpus, options, ranks):
        tools = Tools(corpus, options, corpus.responder(at, building=True), workers_of(ranks), run.all_pairs()[:number])
        write_rows(tools, run.round_pairs(number), ranks)


def grow_from_live(corpus: Corpus, options: DataOptions, run: Run, number: int, model: TrainableModel) -> None:
    """Its stages belong to the run."""
    ranks, earlier = model.ranks, run.all_pairs()[:number]
    with ExitStack() as stack:
        if options.server:  # which needs the weights in a folder
            export_model(model, run.sampler)
            model.zero_grad()
            release_memory()
            stack.enter_context(served(corpus, options, ranks, run.sampler))
            source = ModelSource(str(run.sampler), trust_remote_code=corpus.source.trust_remote_code)
            responder, workers = corpus.responder(model.placement, source, building=True), workers_of(ranks)
        else:
            responder = LiveResponder(corpus, model)
            workers = workers_of(ranks, stack.enter_context(responder.decoding()))
        write_rows(Tools(corpus, options, responder, workers, earlier, run.stages), run.round_pairs(number), ranks)


def free_the_gpu(options: DataOptions, ranks: Ranks) -> None:
    """Before memory is measured, and before a resumed run loads its weights."""
    control = ServerControl(options.server, sleeps=True) if options.server and options.server_sleeps else None
    if control and ranks.rank == 0 and control.takes_weights:
        control.sleep()
    ranks.gather(None)


@contextmanager
def served(corpus: Corpus, options: DataOptions, ranks: Ranks, trained: Path | None = None) -> Iterator[None]:
    """In this block the server, if there is one, holds the `trained` weights or else the starting ones.

    Afterwards it sleeps, or holds the starting ones again.
    """
    control = ServerControl(options.server, sleeps=options.server_sleeps) if options.server else None
    if control and (ranks.rank or not (options.rounds > 1 or control.sleeps)):
        control = None
    if control and not control.takes_weights:
        log.warning("The server takes no new weights, so the run stops before each round until it has them. %s", NEEDS)
        control = None
    if control and (trained or control.sleeps):
        control.serve(trained or corpus.source.folder)
    ranks.gather(None)
    try:
        yield
    finally:
        if control and control.sleeps:
            control.sleep()
        elif control and trained:
            control.serve(corpus.source.folder)
    ranks.gather(None)
