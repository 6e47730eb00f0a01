"""Sampling from the weights that are being trained."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch

from cgpo_lightning.models.memory import release_memory
from cgpo_lightning.recipes.corpus import Corpus
from cgpo_lightning.sampling.interface import Sampler
from cgpo_lightning.sampling.responder import Responder, make_sampler
from cgpo_lightning.training.model import TrainableModel
from cgpo_lightning.training.sharding import unsharded


class LiveResponder(Responder):
    """It cannot load weights, so it never falls back to the stored ones. Use it inside `decoding`."""

    model: TrainableModel

    def __init__(self, corpus: Corpus, model: TrainableModel) -> None:
        super().__init__(corpus.source, corpus.task, model.placement, **corpus.responder_settings)
        self.model = model
        self.checksums = model.ranks.gather(model.checksums())

    def identity(self, cache: Path) -> tuple[object, ...]:
        return *super().identity(cache), self.checksums

    @cached_property
    def sampler(self) -> Sampler:
        return make_sampler(self.model, self.slots, graphs=self.model.mesh is None)

    def release(self) -> None:
        vars(self).pop("sampler", None)
        release_memory()

    @contextmanager
    def decoding(self) -> Iterator[Callable[[], object]]:
        """All ranks enter this together. It gives a function in which a rank that is idle waits for the others."""
        model = self.model
        model.zero_grad()  # the last step's gradients would take the memory that decoding needs
        with torch.no_grad(), unsharded(model, model.ranks) as wait, model.compute_weights(), super().decoding():
            yield wait
