"""The first stage: a response for each prompt, with its confidences and the candidates at its least confident token."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import torch
from torch import Tensor

from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.tree import Ids
from cgpo_lightning.pairs.files import FLOATS, IDS
from cgpo_lightning.pairs.prompts import Prompt
from cgpo_lightning.sampling.draw import attach_candidates, softmax
from cgpo_lightning.sampling.interface import Completion, Decoding, Request, complete
from cgpo_lightning.sampling.policy import Policy
from cgpo_lightning.storage.shards import Advance

_SCHEMA = pa.schema(
    {"ids": IDS, "confidences": FLOATS, "finish": pa.string(), "candidate_ids": IDS, "candidate_probabilities": FLOATS}
)


def sample_responses(
    prompts: Sequence[Prompt], policy: Policy, decoding: Decoding, max_new_tokens: int, seed: int, advance: Advance
) -> pa.Table:
    if prompts[0].response_ids is None:
        requests = [Request(p.ids, policy.room(len(p.ids), max_new_tokens), p.seed(seed, "sample")) for p in prompts]
        completions = policy.sample(requests, decoding, advance)
    else:
        completions = _rescore(prompts, policy.model, decoding, advance)
    return pa.Table.from_pylist([vars(completion) for completion in completions], _SCHEMA)


def teacher_force(
    model: LanguageModel, prefixes: Sequence[Ids], responses: Sequence[Ids], temperature: float
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each response's index, its tokens' confidences, and the states that predict them, from one forward pass."""
    groups = [[[*prefix, *response]] for prefix, response in zip(prefixes, responses, strict=True)]
    for batch in model.split(groups, model.inference_budget):
        reading = model.continuations([prefixes[i] for i in batch], [responses[i] for i in batch])
        assert reading.targets is not None
        with torch.no_grad():
            states = model.states(reading)
            confidences = model.head.logprobs(states, reading.targets, temperature).exp()
        lengths = [len(responses[i]) for i in batch]
        yield from zip(batch, confidences.split(lengths), states.split(lengths), strict=True)


@torch.no_grad()
def _rescore(prompts: Sequence[Prompt], model: LanguageModel, decoding: Decoding, advance: Advance) -> list[Completion]:
    responses = [prompt.response_ids.tolist() for prompt in prompts if prompt.response_ids is not None]
    completions = {}
    for i, confidences, states in teacher_force(model, [p.ids for p in prompts], responses, decoding.temperature):
        completions[i] = complete(responses[i], confidences.tolist(), decoding)
        logits = model.head.logits(states[confidences.argmin()][None])
        attach_candidates([completions[i]], softmax(logits, decoding.temperature), decoding.candidates)
        advance(1)
    return [completions[i] for i in range(len(prompts))]
