"""Which pairs make each optimizer step, and how they are divided over ranks and micro-batches."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from cgpo_lightning.models.backbone import LanguageModel, Reading
from cgpo_lightning.pairs.store import Pair, PairStore
from cgpo_lightning.training.ranks import Ranks

# Sharded ranks must all run the same number of passes. One that is short of pairs runs this, with no weight.
_FILLER = Pair(np.zeros(3, np.int32), np.zeros(2, np.int32), np.ones(2, np.int32))


@dataclass
class MicroBatch:
    indices: np.ndarray
    """Its pairs' places in the store. Empty for a filler."""
    reading: Reading
    """Chosen and rejected branches, alternating."""
    chosen_lengths: Tensor
    reference: Tensor | None  # (pairs, 2)

    def logprobs(self, model: LanguageModel) -> Tensor:  # -> (pairs, 2)
        return model.branch_logprobs(self.reading).view(-1, 2)[: len(self.indices)]


@dataclass
class Step:
    pairs: int
    """Over all ranks."""
    micro_batches: list[MicroBatch]
    """This rank's."""

    def to(self, *_: object, **__: object) -> "Step":
        """Lightning calls this. The tensors stay on the host until their micro-batch runs."""
        return self


def pack_step(store: PairStore, indices: np.ndarray, model: LanguageModel, budget: int, ranks: Ranks) -> Step:
    pairs = [store[index] for index in indices]
    groups = [[np.concatenate([p.prefix_ids, ids[:-1]]) for ids in (p.chosen_ids, p.rejected_ids)] for p in pairs]
    micro_batches = []
    for batch in model.split(groups, budget, ranks.size)[ranks.rank :: ranks.size]:
        members = [pairs[place] for place in batch] or [_FILLER]
        prefixes = [pair.prefix_ids for pair in members for _ in range(2)]
        reading = model.continuations(prefixes, [ids for p in members for ids in (p.chosen_ids, p.rejected_ids)])
        lengths = torch.tensor([len(pairs[place].chosen_ids) for place in batch])
        reference = None if store.reference is None else torch.from_numpy(store.reference[indices[batch]])
        micro_batches.append(MicroBatch(indices[batch], reading, lengths, reference))
    return Step(len(indices), micro_batches)


class StepOrder:
    """A step's pairs follow from the seed and the step's number alone, which makes resuming exact on any devices."""

    def __init__(self, store: PairStore, pairs_per_step: int, seed: int, *, by_problem: bool) -> None:
        self.pairs_per_step = pairs_per_step
        self.steps_per_epoch = -(-len(store.train) // pairs_per_step)

        @lru_cache(maxsize=2)
        def shuffled(epoch: int) -> np.ndarray:
            rng = np.random.default_rng([seed, epoch])
            if not by_problem:
                return rng.permutation(store.train)
            places = rng.permutation(store.problems.max() + 1)[store.problems[store.train]]
            return store.train[np.argsort(places, kind="stable")]

        self._shuffled = shuffled

    def __getitem__(self, step: int) -> np.ndarray:
        epoch, place = divmod(step, self.steps_per_epoch)
        return self._shuffled(epoch)[place * self.pairs_per_step :][: self.pairs_per_step]


class StepLoader:
    """An epoch of steps, for Lightning. The next one is packed on another thread while this one runs."""

    def __init__(self, length: int, pack: Callable[[int], Step], position: Callable[[], int] | None = None) -> None:
        """`position` gives the number of the step to make next. Without it, each epoch counts from 0."""
        self.length, self.pack, self.position = length, pack, position

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Step]:
        with ThreadPoolExecutor(1) as thread:
            ahead: dict[int, Future[Step]] = {}
            for count in range(self.length):
                number = self.position() if self.position else count
                step = ahead[number].result() if number in ahead else self.pack(number)
                ahead = {number + 1: thread.submit(self.pack, number + 1)} if (number + 1) % self.length else {}
                yield step

    # These tell Lightning that it can resume mid-epoch. The position is the trainer's own step.
    def state_dict(self) -> dict[str, int]:
        return {}

    def load_state_dict(self, state: dict[str, int]) -> None:
        pass
