"""Whether a server holds the weights that we take it to hold, judged by its greedy answers to a few questions."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cgpo_lightning.errors import require
from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.tree import common_length
from cgpo_lightning.sampling.client import Client
from cgpo_lightning.sampling.forcing import teacher_force
from cgpo_lightning.storage.atomic import write_json

QUESTIONS = (
    "A shelf holds 14 books and another holds 29. How many books are there?",
    "Write a Python function that reverses a list.",
    "Why is the sky blue?",
    "A train covers 180 km in 3 hours. How far does it go in 5 hours?",
)
TOLERANCE = 0.06
"""The mean absolute difference in nats a token that rounding explains."""
_TOKENS = 24

Answers = list[tuple[list[int], list[float]]]
"""For each question, the ids of the answer and their log-probabilities."""


def ask(client: Client, prompts: Sequence[list[int]]) -> Answers:
    return [client.greedy(prompt, _TOKENS) for prompt in prompts]


def distance(first: Answers, second: Answers) -> float:
    """Over the tokens up to where the answers part, including that one: the two favourites should tie there."""
    gaps = [
        abs(a - b)
        for (ids, values), (others, other_values) in zip(first, second, strict=True)
        for a, b in zip(values[: common_length(ids, others) + 1], other_values, strict=False)
    ]
    return float(np.mean(gaps)) if gaps else np.inf


def require_same_weights(
    client: Client, model: LanguageModel, prompts: Sequence[list[int]], memo: Path, remedy: str
) -> None:
    """`memo` keeps our values for the weights that this server passed with last.

    One round of training can move a model by less than the tolerance. A server that is much nearer to those earlier
    values than to the present ones has not been given the new weights.
    """
    theirs = ask(client, prompts)
    asked = [n for n, (ids, _) in enumerate(theirs) if ids]
    forced = teacher_force(model, [prompts[n] for n in asked], [theirs[n][0] for n in asked], 1.0) if asked else ()
    values = {asked[index]: confidences.log().tolist() for index, confidences, _ in forced}
    ours = [(ids, values.get(n, [])) for n, (ids, _) in enumerate(theirs)]
    gap = distance(theirs, ours)
    require(
        gap <= TOLERANCE,
        f"The server {client.url} does not hold the policy: log-probabilities differ by {gap:.2g} a token. {remedy}",
    )
    earlier = json.loads(memo.read_bytes()) if memo.exists() else ours
    require(
        distance(theirs, earlier) >= gap / 2 or gap < 1e-4,
        f"The server {client.url} still holds the weights that it had before. {remedy}",
    )
    write_json(memo, ours)
