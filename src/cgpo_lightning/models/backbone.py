"""A Hugging Face model behind one interface, on the prefix tree where that is proven right and else on plain rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from cgpo_lightning.errors import first_line, require
from cgpo_lightning.log import log
from cgpo_lightning.models.attention import BLOCKED, IMPLEMENTATION, Attention, BlockedTree, FlashTree, usable_kernels
from cgpo_lightning.models.batching import split_by_budget
from cgpo_lightning.models.blocked import plan_blocks
from cgpo_lightning.models.cpu.linear import use_onednn
from cgpo_lightning.models.guards import layer_windows, obstacle, rope_depends_on_length, short_windows
from cgpo_lightning.models.head import Head
from cgpo_lightning.models.norms import fuse_norms
from cgpo_lightning.models.source import Placement
from cgpo_lightning.models.substitution import substituted
from cgpo_lightning.models.tree import Ids, Packed, joined, pack_rows, pack_tree

PLAIN = "plain"
NOT_FINITE = "The model's output is not finite: its weights hold NaN or infinity, or they overflow. Use other weights."
PROBE_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.25}
"""The mean absolute difference between the two paths: nats a token, or deviations of a reward model's states."""


@dataclass
class ModelInput:
    """Packed sequences, and the positions whose states are wanted."""

    packed: Packed
    positions: Tensor  # (N,) into the flattened input
    tail: int
    """On the plain path, the positions lie in this many last columns."""
    targets: Tensor | None = None  # (N,) the token that follows each position
    cells: Tensor | None = None  # (N,) each position's place in a flattened table of (B, longest branch)
    longest: int = 0


def summed(token_logprobs: Tensor) -> Tensor:
    """In fp64, so that a branch's sum does not depend on the length of its neighbours."""
    return token_logprobs.double().sum(1).float()


class Backbone(nn.Module):
    """Gives final hidden states at chosen positions. Call `choose_path` once the weights are in place."""

    def __init__(self, model: Any, placement: Placement) -> None:
        super().__init__()
        self.hf = model
        """The Hugging Face model."""
        self.placement = placement
        self.kernel, self.compiled = PLAIN, False
        if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # SDPA has no soft-cap
        self._own_implementation = model.config._attn_implementation
        self.train()
        fuse_norms(model)
        if placement.device.type == "cpu" and placement.dtype == torch.float32:
            use_onednn(model)

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode: it is the one switch for every kind of dropout and noise, and gradients still flow."""
        return super().train(False)

    @property
    def on_tree(self) -> bool:
        return self.kernel != PLAIN

    @property
    def inference_budget(self) -> int:
        """Tokens in a pass that keeps no activations."""
        return 1024 if self.placement.device.type == "cpu" else 4096

    @property
    def blocks(self) -> list[nn.Module]:
        return [
            module
            for module in self.hf.modules()
            if type(module).__name__.removeprefix("FSDP") in (self.hf._no_split_modules or ())
        ]

    def split(self, groups: Sequence[Sequence[Ids]], budget: int, multiple: int = 1) -> list[list[int]]:
        if rope_depends_on_length(self.hf.config.get_text_config()):
            budget = 1  # a longer neighbour in the batch would change the frequencies
        return split_by_budget(groups, budget, shared=self.on_tree, multiple=multiple)

    def pack(self, sequences: Sequence[Ids], counts: Sequence[int]) -> ModelInput:
        """Pack sequences, to read the last `counts[i]` positions of each. Needs no device."""
        # Matrix products are an eighth slower at an odd number of tokens.
        packed = pack_tree(sequences, multiple=8) if self.on_tree else pack_rows(sequences)
        positions = joined([path[len(path) - count :] for path, count in zip(packed.paths, counts, strict=True)])
        width = packed.input_ids.shape[1]
        return ModelInput(packed, positions, tail=width - int((positions % width).min()))

    def hidden(self, packed: Packed, attention: Attention | None = None) -> Tensor:  # -> (T, E)
        options = {}
        if packed.position_ids is not None:
            attention = attention or self.tree_attention(packed)
            options = {"position_ids": self.to_device(packed.position_ids), "cgpo_attention": attention}
        return self.hf.base_model(input_ids=self.to_device(packed.input_ids), use_cache=False, **options)[0].flatten(
            0, 1
        )

    def tree_attention(self, packed: Packed) -> Attention:
        layout = packed.layout
        assert layout and packed.position_ids is not None
        if self.kernel != BLOCKED:
            index, queries, keys = map(self.to_device, (layout.key_index, layout.query_offsets, layout.key_offsets))
            return FlashTree(self.kernel, index, queries, keys, layout.longest)
        plans = {}
        for window in set(layer_windows(self.hf)):
            table, masks = plan_blocks(layout.ends, packed.position_ids[0].numpy(), window, self.placement.dtype)
            plans[window] = table, self.to_device(masks)
        return BlockedTree(plans)

    def states(self, inputs: ModelInput) -> Tensor:  # -> (N, E)
        hidden = self.hidden(inputs.packed)
        return hidden.index_select(0, self.to_device(inputs.positions).to(hidden.device))

    def forward(self, inputs: ModelInput) -> Tensor:
        return self.states(inputs)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Copy to the device without waiting for the work queued there."""
        if tensor.is_cpu and self.placement.device.type == "cuda":
            return tensor.pin_memory().to(self.placement.device, non_blocking=True)
        return tensor

    def choose_path(self, all_agree: Callable[[bool], bool] = bool) -> Self:
        """Take the tree if the config allows it and a probe scores the same both ways, here and on all other ranks."""
        name, reason = type(self.hf).__name__, None
        with torch.no_grad():
            require(all_agree(bool(self._probe_values([range(1, 4)]).isfinite().all())), NOT_FINITE)
        for kernel in usable_kernels(self.placement.device, self.placement.dtype):
            if reason and not obstacle(self.hf):
                log.info("%s tries the %s attention kernel, since the one before failed: %s.", name, kernel, reason)
            reason = obstacle(self.hf, kernel)
            if all_agree(reason is None) and all_agree((reason := self._probe(kernel)) is None):
                log.debug("%s runs on the prefix tree, with the %s attention kernel.", name, kernel)
                return self
            self.kernel = PLAIN
            self.hf.set_attn_implementation(self._own_implementation)
        log.info("%s takes the plain path: %s.", name, reason or "another rank needs it")
        return self

    @contextmanager
    def own_attention(self) -> Iterator[None]:
        """For calling the Hugging Face model directly, on padded rows."""
        self.hf.set_attn_implementation(self._own_implementation)
        try:
            yield
        finally:
            if self.on_tree:
                self.hf.set_attn_implementation(IMPLEMENTATION)

    @torch.no_grad()
    def _probe(self, kernel: str) -> str | None:
        ids = np.random.default_rng(0).integers(self.hf.config.get_text_config().vocab_size, size=48)
        sequences = [ids[:20], np.r_[ids[:12], ids[20:28]], np.r_[ids[:4], ids[28:38]], ids[38:]]
        with short_windows(self.hf):
            plain = self._probe_values(sequences)
            self.kernel = kernel
            self.hf.set_attn_implementation(IMPLEMENTATION)
            try:
                difference = (self._probe_values(sequences) - plain).abs().mean().item()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # whatever a model's own code makes of a packed row
                return f"the tree fails on it ({first_line(error)})"
        if np.isnan(difference):
            return "its attention takes a mask, bias or sinks"
        return None if difference <= PROBE_TOLERANCE[self.placement.dtype] else f"a probe differs by {difference:.2g}"

    def _probe_values(self, sequences: Sequence[Ids]) -> Tensor:
        states = self(self.pack(sequences, [len(ids) for ids in sequences])).float()
        return states / states.std()


class LanguageModel(Backbone):
    """Scores continuations. On the plain path, states are the logits of the model's own forward."""

    @property
    def head(self) -> Head:
        if not self.on_tree:
            return Head(None)
        softcap = getattr(self.hf.config.get_text_config(), "final_logit_softcapping", None)
        return Head(self.hf.get_output_embeddings(), softcap or 0.0)

    def hidden(self, packed: Packed, attention: Attention | None = None) -> Tensor:
        """Granite and Cohere scale their logits. Their head has no bias, so scaling the states does the same."""
        hidden = super().hidden(packed, attention)
        return hidden if self._logit_scale == 1 else hidden * self._logit_scale

    @cached_property
    def _logit_scale(self) -> float:
        config = self.hf.config.get_text_config()
        return (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)

    def compute_weights(self) -> AbstractContextManager[None]:
        """Inside this block the model computes with copies of its weights, cast once to the compute dtype.

        Gradients flow back to the real parameters. Sharded weights are left alone, since FSDP casts them itself.
        """

        def cast(weight: Tensor) -> Tensor:
            copy = weight.to(self.placement.dtype)
            if copy.grad_fn and copy is not weight:
                # Autograd runs the earliest nodes last, and would hold every copy's gradient until then.
                copy.grad_fn._set_sequence_nr(2**63)  # type: ignore[attr-defined]
            return copy if copy is weight or copy.requires_grad else nn.Parameter(copy, weight.requires_grad)

        return substituted(self, cast)

    def continuations(self, prefixes: Sequence[Ids], branches: Sequence[Ids]) -> ModelInput:
        """Pack to score each branch after its prefix. A branch's last token is only a target."""
        counts = [len(branch) for branch in branches]
        inputs = [np.concatenate([prefix, branch])[:-1] for prefix, branch in zip(prefixes, branches, strict=True)]
        longest = max(counts)
        cells = joined([row * longest + np.arange(count) for row, count in enumerate(counts)])
        return replace(self.pack(inputs, counts), targets=joined(branches), cells=cells, longest=longest)

    def states(self, inputs: ModelInput) -> Tensor:
        if self.on_tree:
            return super().states(inputs)
        input_ids, positions = self.to_device(inputs.packed.input_ids), self.to_device(inputs.positions)
        logits = self.hf(input_ids=input_ids, use_cache=False, logits_to_keep=inputs.tail).logits
        width = input_ids.shape[1]
        return logits[positions // width, positions % width - width]

    def forward(self, inputs: ModelInput) -> Tensor:  # -> (N,)
        """Each target's fp32 log-probability. Backbone and head run in one call, as FSDP needs for tied weights."""
        assert inputs.targets is not None
        return self.head.logprobs(self.states(inputs), self.to_device(inputs.targets))

    def token_logprobs(self, inputs: ModelInput) -> Tensor:  # -> (B, longest branch), with 0 past a branch's end
        assert inputs.cells is not None
        with self.compute_weights(), torch.autocast(self.placement.device.type, enabled=False):
            logprobs = self(inputs)
        table = logprobs.new_zeros(len(inputs.packed.paths) * inputs.longest)
        return table.index_copy(0, self.to_device(inputs.cells), logprobs).view(-1, inputs.longest)

    def branch_logprobs(self, inputs: ModelInput) -> Tensor:  # -> (B,)
        return summed(self.token_logprobs(inputs))

    def _probe_values(self, sequences: Sequence[Ids]) -> Tensor:
        with self.compute_weights():
            return self(self.continuations([ids[:1] for ids in sequences], [ids[1:] for ids in sequences]))
