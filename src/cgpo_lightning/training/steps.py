"""Which examples make each optimizer step. A step is one of Lightning's batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from cgpo_lightning.pairs.store import Example, PairStore


@dataclass
class Step:
    """Every rank gets all of a step's examples, and scores its own share of them."""

    indices: Tensor
    """The examples' places in the run's pairs file."""
    examples: list[Example]
    by_problem: bool = False
    """Whether the samples of a problem were kept together."""

    @classmethod
    def of(cls, store: PairStore, indices: np.ndarray, by_problem: bool = False) -> Step:
        return cls(torch.from_numpy(indices), [store[index] for index in indices], by_problem)

    def to(self, *_: object, **__: object) -> Step:
        """Lightning calls this. The examples stay on the host until their micro-batch runs."""
        return self


class StepOrder:
    """A step's pairs follow from the seed and the step's number alone, which makes resuming exact on any devices."""

    def __init__(self, store: PairStore, pairs_per_step: int, seed: int, *, by_problem: bool) -> None:
        self.pairs_per_step = pairs_per_step
        self.steps_per_epoch = -(-len(store.train) * store.summary.passes // pairs_per_step)

        @lru_cache(maxsize=2)
        def shuffled(epoch: int) -> np.ndarray:
            rng = np.random.default_rng([seed, epoch])
            return np.concatenate([one_pass(rng) for _ in range(store.summary.passes)])

        def one_pass(rng: np.random.Generator) -> np.ndarray:
            if not by_problem:
                return rng.permutation(store.train)
            places = rng.permutation(store.problems.max() + 1)[store.problems[store.train]]
            return store.train[np.argsort(places, kind="stable")]

        self._shuffled = shuffled

    def __getitem__(self, step: int) -> np.ndarray:
        epoch, place = divmod(step, self.steps_per_epoch)
        return self._shuffled(epoch)[place * self.pairs_per_step :][: self.pairs_per_step]


class StepLoader:
    """An epoch of steps, for Lightning."""

    def __init__(self, length: int, make: Callable[[int], Step], position: Callable[[], int] | None = None) -> None:
        """`position` gives the number of the step to make next. Without it, each epoch counts from 0."""
        self.length, self.make, self.position = length, make, position

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Step]:
        return (self.make(self.position() if self.position else count) for count in range(self.length))

    # These tell Lightning that it can resume mid-epoch. The position is the trainer's own step.
    def state_dict(self) -> dict[str, int]:
        return {}

    def load_state_dict(self, state: dict[str, int]) -> None:
        pass
