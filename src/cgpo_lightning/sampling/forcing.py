"""The confidences of tokens that were drawn elsewhere, from one forward pass."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.tree import Ids
from cgpo_lightning.sampling.draw import as_alternatives, attach_top_tokens, runners_up
from cgpo_lightning.sampling.interface import Alternatives, Completion, Decoding, complete


def teacher_force(
    model: LanguageModel, prefixes: Sequence[Ids], responses: Sequence[Ids], temperature: float
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each response's index, its tokens' confidences, and the states that predict them, from one forward pass."""
    groups = [[[*prefix, *response]] for prefix, response in zip(prefixes, responses, strict=True)]
    for batch in model.split(groups, model.inference_budget):
        inputs = model.continuations([prefixes[i] for i in batch], [responses[i] for i in batch])
        assert inputs.targets is not None
        with torch.no_grad():
            states = model.states(inputs)
            confidences = model.head.logprobs(states, inputs.targets, temperature).exp()
        lengths = [len(responses[i]) for i in batch]
        yield from zip(batch, confidences.split(lengths), states.split(lengths), strict=True)


@torch.no_grad()
def rescore(
    model: LanguageModel, prefixes: Sequence[Ids], responses: Sequence[list[int]], decoding: Decoding
) -> list[Completion]:
    """What a sampler would have reported, had it drawn these responses."""
    completions = {}
    for i, confidences, states in teacher_force(model, prefixes, responses, decoding.temperature or 1.0):
        values = confidences.tolist()
        end = next((n + 1 for n, value in enumerate(values) if value < decoding.threshold), None)
        alternatives: list[Alternatives] = []
        for part in states[:end].split(256) if decoding.alternatives else ():  # so that few logits are held at once
            alternatives += map(as_alternatives, runners_up(model.head.logits(part), decoding.alternatives).tolist())
        completions[i] = complete(responses[i][:end], values[:end], decoding, alternatives)
        if decoding.top_tokens:
            attach_top_tokens([completions[i]], model.head.logits(states[confidences.argmin()][None]), decoding)
    return [completions[i] for i in range(len(prefixes))]
