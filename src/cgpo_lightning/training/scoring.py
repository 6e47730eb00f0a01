"""Scoring a step: its examples are divided over ranks and micro-batches, and each micro-batch is one prefix tree."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cgpo_lightning.errors import require
from cgpo_lightning.method import Branches
from cgpo_lightning.models.backbone import ModelInput, summed
from cgpo_lightning.pairs.store import Example
from cgpo_lightning.run import LOSS_METRICS
from cgpo_lightning.training.model import TrainableModel
from cgpo_lightning.training.steps import Step


@dataclass
class MicroBatch:
    places: list[int]
    """Of its examples in the step. FSDP ranks must run the same number of passes, so a dummy batch has none."""
    inputs: ModelInput


def micro_batches(step: Step, model: TrainableModel) -> Iterator[MicroBatch]:
    """This rank's share. Each is packed when it is asked for, while the device still works on the one before."""
    groups = [[np.concatenate([e.prefix_ids, ids[:-1]]) for ids in e.branch_ids] for e in step.examples]
    ranks, budget = model.ranks, model.token_budget(by_problem=step.by_problem)
    for places in model.split(groups, budget, ranks.size)[ranks.rank :: ranks.size] if groups else ():
        rows = [(step.examples[i].prefix_ids, ids) for i in places for ids in step.examples[i].branch_ids]
        yield MicroBatch(places, model.continuations(*zip(*rows or [(np.zeros(3, int), np.arange(2))], strict=True)))


def run_step(
    step: Step, model: TrainableModel, loss: Callable[[Branches], Tensor], beta: float
) -> dict[str, tuple[Tensor, int]]:
    """Each metric's mean over all ranks, with the number of values in it; with none it is NaN.

    `tokens` is the total of tree tokens.

    If gradients are enabled, this also runs the backward pass of the mean loss.
    """
    totals = torch.zeros(len(LOSS_METRICS) + 1, device=model.placement.device)
    with model.compute_weights():
        for batch in micro_batches(step, model):
            with torch.no_grad():
                scores = model.resident[0].branch_logprobs(batch.inputs) if model.resident else None
            logprobs = model.token_logprobs(batch.inputs)
            total = logprobs.sum() * 0
            if batch.places:
                branches = _branches([step.examples[i] for i in batch.places], logprobs, scores, model.to_device)
                total = _checked(loss(branches), branches).sum()
                totals[:-1] += _sums(total, branches, beta)
                totals[-1] += batch.inputs.packed.input_ids.numel()
            if torch.is_grad_enabled():
                with torch.autocast(total.device.type, enabled=False):
                    (total * model.ranks.size / len(step.examples)).backward()  # gradients are averaged over ranks
    *sums, tokens = model.ranks.sum(totals)
    chosen, rejected = (np.array([(e.labels == label).sum() for e in step.examples]) for label in (True, False))
    scored = np.array([e.reference is None or np.isfinite(e.reference[0]) for e in step.examples], dtype=bool)
    pairs = chosen @ (rejected * scored)
    counts = [len(step.examples), chosen @ scored, rejected @ scored, chosen.sum(), rejected.sum(), pairs, pairs]
    means = {name: (total / int(n), int(n)) for name, total, n in zip(LOSS_METRICS, sums, counts, strict=True)}
    return means | {"tokens": (tokens, 1)}


def _branches(
    examples: list[Example], logprobs: Tensor, reference: Tensor | None, to_device: Callable[[Tensor], Tensor]
) -> Branches:
    labels = np.concatenate([example.labels for example in examples])
    prefixes = np.repeat(np.arange(len(examples)), [len(example.labels) for example in examples])
    columns = {
        "length": np.array([len(ids) for example in examples for ids in example.branch_ids]),
        "label": labels,
        "prefix": prefixes,
        "weight": np.concatenate(
            [np.ones(len(e.labels)) if e.weights is None else e.weights for e in examples], dtype="f"
        ),
        "score": np.concatenate([e.labels if e.scores is None else e.scores for e in examples], dtype="f"),
        "pair_indices": np.stack(np.nonzero((prefixes[:, None] == prefixes) & labels[:, None] & ~labels)),
    }
    if reference is None:
        stored = [example.reference for example in examples if example.reference is not None]
        require(len(stored) == len(examples), "These pairs have no reference scores. Run them through a Trainer.")
        reference = to_device(torch.from_numpy(np.concatenate(stored)))
    tensors = {name: to_device(torch.from_numpy(values)) for name, values in columns.items()}
    return Branches(
        logprob=summed(logprobs), token_logprobs=logprobs, reference=reference, prefix_count=len(examples), **tensors
    )


def _checked(losses: Tensor, branches: Branches) -> Tensor:
    require(
        losses.shape == (branches.prefix_count,),
        f"`loss` gave a tensor of shape {tuple(losses.shape)} for {branches.prefix_count} prefixes. It must give one "
        "value for each prefix, as `mean_by_prefix` does: the mean is taken later, over the whole step.",
    )
    return losses


@torch.no_grad()
def _sums(loss: Tensor, branches: Branches, beta: float) -> Tensor:
    """In the order of LOSS_METRICS."""
    chosen, rejected = branches.pairs()
    margins, labels = beta * (chosen.log_ratio - rejected.log_ratio), (branches.label, ~branches.label)
    by_label = [values * label for values in (beta * branches.log_ratio, branches.logprob) for label in labels]
    return torch.stack([loss.float(), *(values.float().nansum() for values in (*by_label, margins, margins > 0))])
