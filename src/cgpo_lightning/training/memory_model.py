"""The memory that training takes on each device. `plan`, the token budget and `fit`'s first check all ask here."""

from dataclasses import dataclass

from cgpo_lightning.models.footprint import Shape, WeightCounts, usable
from cgpo_lightning.models.plain_memory import Kept
from cgpo_lightning.training.options import ModelOptions

LEAST_BUDGET, MOST_BUDGET = 256, 16384
_HEAD_CHUNK = 2**27  # logits that the head holds at once on a GPU


@dataclass(frozen=True)
class MemoryModel:
    """All sizes are in bytes."""

    shape: Shape
    counts: WeightCounts
    options: ModelOptions
    itemsize: int
    ranks: int = 1
    sharded: bool = False
    plain: Kept | None = None
    """What the model keeps, if it takes the plain path."""

    @property
    def trained(self) -> float:
        """How many weights get gradients."""
        return self.options.lora_rank * self.counts.linear_sides or self.counts.total

    @property
    def weights(self) -> float:
        """As they are loaded."""
        frozen = self._frozen_copy if self.options.lora_rank else 0
        return (frozen + self.trained * self._trained_itemsize) / self._shards

    @property
    def reference(self) -> float:
        return self._frozen_copy / self._shards if self.options.reference == "resident" else 0

    @property
    def optimizer_itemsize(self) -> float:
        return 8 if self.options.optimizer == "adamw" else 2.03

    @property
    def static(self) -> float:
        """Weights, gradients and the optimizer's state."""
        gradients = self._trained_itemsize * (2 if self.ranks > 1 and not self.sharded else 1)  # DDP has its buckets
        cast = self.itemsize if self.itemsize < self._trained_itemsize and not self.sharded else 0
        return (
            self.weights + self.reference + self.trained * (gradients + cast + self.optimizer_itemsize) / self._shards
        )

    def activations(self, tokens: int, keys: int, *, checkpointing: bool) -> float:
        """Of a micro-batch, with what its backward pass needs for a moment. `keys` counts each branch's whole path."""
        shape = self.shape
        if self.plain:  # the tokens are taken to be one pair, whose two rows share nothing
            block = self.plain.bytes(tokens, tokens // 2) / shape.layers
            kept = shape.layers * (tokens * shape.width * self.itemsize if checkpointing else block)
            return kept + block * checkpointing + max(block / 2, 12 * tokens * shape.vocabulary)
        block = tokens * (4 * shape.width + 2 * shape.query_width + 4 * shape.inner_width) + keys * 2 * shape.key_width
        kept = shape.layers * tokens * shape.width + block if checkpointing else shape.layers * block
        in_backward = tokens * 2 * shape.inner_width * self.itemsize if checkpointing else 0
        logits = 5 * min(_HEAD_CHUNK, tokens * shape.vocabulary)
        return kept * self.itemsize + max(in_backward, logits)

    def peak(self, tokens: int, keys: int, *, checkpointing: bool) -> float:
        return self.static + self._passing + self.activations(tokens, keys, checkpointing=checkpointing)

    def room(self, free: float) -> float:
        """What is left for activations, of `free` bytes before anything is loaded."""
        return usable(free) - self.static - self._passing

    def token_budget(self, room: float, *, by_problem: bool) -> int:
        """The most tokens whose activations fit. Samples that share a prompt each gather its keys."""
        keys, checkpointing = 8 if by_problem else 2, self.options.activation_checkpointing
        sizes = range(MOST_BUDGET, LEAST_BUDGET, -LEAST_BUDGET)
        return next(
            (n for n in sizes if self.activations(n, keys * n, checkpointing=checkpointing) <= room), LEAST_BUDGET
        )

    @property
    def _passing(self) -> float:
        """The head's gradient before it is added up, and under FSDP the weights that are gathered."""
        head = 0 if self.options.lora_rank else self.shape.vocabulary * self.shape.width * self.itemsize
        if not self.sharded:
            return head
        block, outside = self.counts.in_blocks / self.shape.layers, self.counts.total - self.counts.in_blocks
        return head + (1.5 * outside + 2 * block) * self.itemsize

    @property
    def _frozen_copy(self) -> float:
        return self.counts.bytes(self.itemsize, self.options.quantization)

    @property
    def _trained_itemsize(self) -> int:
        return self.itemsize if self.options.stochastic else 4

    @property
    def _shards(self) -> int:
        return self.ranks if self.sharded else 1
