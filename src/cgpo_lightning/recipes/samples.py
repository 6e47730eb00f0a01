"""The first stage: a response for each prompt, with its confidences.

The most probable tokens at the position of the lowest confidence are stored too. They cost nothing here, and save
the forks stage a forward pass whenever the fork rule picks that position.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from cgpo_lightning.pairs.schema import FLOATS, IDS
from cgpo_lightning.recipes.options import DataOptions
from cgpo_lightning.recipes.prompts import Prompt
from cgpo_lightning.recipes.work import Decode, Lengths, Score, Work
from cgpo_lightning.sampling.forcing import rescore
from cgpo_lightning.sampling.interface import Completion, Decoding, Request, usage_of
from cgpo_lightning.sampling.responder import Responder

SAMPLES_SCHEMA = pa.schema(
    {"ids": IDS, "confidences": FLOATS, "finish": pa.string(), "candidate_ids": IDS, "candidate_probabilities": FLOATS}
)


def sample_responses(
    prompts: Sequence[Prompt],
    spans: Iterable[range],
    responder: Responder,
    decoding: Decoding,
    max_new_tokens: int,
    seed: int,
) -> Iterator[tuple[int, dict[str, Any]]]:
    def request(prompt: Prompt) -> Request:
        return Request(
            prompt.ids, responder.response_limit(len(prompt.ids), max_new_tokens), prompt.seed(seed, "sample")
        )

    if prompts[0].response_ids is None:
        for index, [done] in responder.stream(((i, [request(prompts[i])]) for span in spans for i in span), decoding):
            assert done
            yield index, _row(done) | {"usage": usage_of([done])}
        return
    for span in spans:
        given = prompts[span.start : span.stop]
        responses = [prompt.response_ids.tolist() for prompt in given if prompt.response_ids is not None]
        scored = rescore(responder.model, [prompt.ids for prompt in given], responses, decoding)
        yield from zip(span, map(_row, scored), strict=True)


def sampling_work(options: DataOptions, lengths: Lengths, count: float) -> Work:
    if options.samples:
        return Score("confidences", count * (lengths.own_prompt + lengths.response))
    sharing = math.ceil(options.samples_per_problem / options.rounds)
    return Decode("samples", count, lengths.response, lengths.own_prompt / sharing)


def _row(completion: Completion) -> dict[str, Any]:
    return vars(completion) | {
        "candidate_ids": completion.top_ids,
        "candidate_probabilities": completion.top_probabilities,
    }
