"""The first stage: a response for each prompt, with its confidences.

The most probable tokens at the position of the lowest confidence are stored too. They cost nothing here, and save
the forks stage a forward pass whenever the fork rule picks that position.
"""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import torch
from torch import Tensor

from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.tree import Ids
from cgpo_lightning.pairs.prompts import Prompt
from cgpo_lightning.pairs.schema import FLOATS, IDS
from cgpo_lightning.sampling.draw import attach_top_tokens
from cgpo_lightning.sampling.interface import Completion, Decoding, Request, complete
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.shards import Advance

_SCHEMA = pa.schema(
    {"ids": IDS, "confidences": FLOATS, "finish": pa.string(), "candidate_ids": IDS, "candidate_probabilities": FLOATS}
)


def sample_responses(
    prompts: Sequence[Prompt],
    responder: Responder,
    decoding: Decoding,
    max_new_tokens: int,
    seed: int,
    advance: Advance,
) -> pa.Table:
    if prompts[0].response_ids is None:
        requests = [
            Request(p.ids, responder.response_limit(len(p.ids), max_new_tokens), p.seed(seed, "sample"))
            for p in prompts
        ]
        completions = responder.sample(requests, decoding, advance)
    else:
        completions = _rescore(prompts, responder.model, decoding, advance)
    rows = [vars(c) | {"candidate_ids": c.top_ids, "candidate_probabilities": c.top_probabilities} for c in completions]
    return pa.Table.from_pylist(rows, _SCHEMA)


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
def _rescore(prompts: Sequence[Prompt], model: LanguageModel, decoding: Decoding, advance: Advance) -> list[Completion]:
    responses = [prompt.response_ids.tolist() for prompt in prompts if prompt.response_ids is not None]
    completions = {}
    for i, confidences, states in teacher_force(model, [p.ids for p in prompts], responses, decoding.temperature):
        completions[i] = complete(responses[i], confidences.tolist(), decoding)
        logits = model.head.logits(states[confidences.argmin()][None])
        attach_top_tokens([completions[i]], logits, decoding)
        advance(1)
    return [completions[i] for i in range(len(prompts))]
