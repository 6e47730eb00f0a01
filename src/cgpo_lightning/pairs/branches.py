"""The third stage: the best and the worst candidate are each continued, which makes the pair."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from cgpo_lightning.pairs.schema import DRAFT_SCHEMA, SIDES
from cgpo_lightning.rewards import Fork
from cgpo_lightning.sampling.interface import Decoding, Request
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.cache import derive_seed
from cgpo_lightning.storage.shards import Advance


def grow_branches(
    forks: Sequence[Fork], rows: list[dict[str, Any]], threshold: float, *, full: bool, advance: Advance
) -> pa.Table:
    """Complete `rows`, which hold each fork's response, rewards and `choice` of two candidates.

    With `full`, whole responses are the branches.
    """
    responder, requests = forks[0].responder, {}
    for index, (fork, row) in enumerate(zip(forks, rows, strict=True)):
        if not row["choice"]:
            row["dropped"] = "with equal rewards" if row["candidate_rewards"] else "too long for the reward to score"
            continue
        for side, place in zip(SIDES, row["choice"], strict=True):
            token = fork.candidate_ids[place]
            row[f"{side}_candidate"], row[f"{side}_ids"] = place, [token]
            row[f"{side}_confidences"] = [fork.candidate_probabilities[place]]
            if fork.tokens_left > 0 and token not in responder.stop_ids:
                start = [*fork.prompt_ids, *fork.response_ids, token]
                requests[index, side] = Request(
                    start, fork.tokens_left, derive_seed(fork.seed, "branch", side), len(fork.response_ids) + 1
                )

    decoding = Decoding(
        stop_ids=responder.stop_ids, temperature=forks[0].temperature, threshold=0 if full else threshold
    )
    finished = 0

    def count(branches: int) -> None:
        nonlocal finished
        advance((finished + branches) // 2 - finished // 2)
        finished += branches

    for (index, side), completion in zip(
        requests, responder.sample([*requests.values()], decoding, count), strict=True
    ):
        rows[index][f"{side}_ids"] += completion.ids
        rows[index][f"{side}_confidences"] += completion.confidences
    advance(len(rows) - finished // 2)

    for fork, row in zip(forks, rows, strict=True):
        if "dropped" not in row:
            row["prefix_ids"] = fork.prompt_ids if full else fork.prompt_ids + fork.response_ids
            row |= {f"{side}_ids": fork.response_ids + row[f"{side}_ids"] for side in SIDES if full}
            row |= fork_columns(fork, row["response_ids"]) | pair_text(row, responder) | {"threshold": threshold}
    return pa.Table.from_pylist(rows, DRAFT_SCHEMA)


def pair_text(row: dict[str, Any], responder: Responder) -> dict[str, str]:
    """The columns that other DPO trainers read."""
    branches = {s: responder.continuation_text(row["prefix_ids"], ids) for s in SIDES if (ids := row.get(f"{s}_ids"))}
    return {"prompt": responder.text(row["prefix_ids"]), **branches}


def fork_columns(fork: Fork, response_ids: list[int]) -> dict[str, Any]:
    """What the report shows of a fork."""
    return {
        "problem_id": fork.problem.id,
        "question": fork.problem.question,
        "prompt_length": len(fork.prompt_ids),
        "response_tokens": fork.responder.token_texts(response_ids),
        "fork": len(fork.response_ids),
        "candidate_ids": fork.candidate_ids,
        "candidate_tokens": [fork.responder.token_texts([token])[0] for token in fork.candidate_ids],
        "candidate_probabilities": fork.candidate_probabilities,
    }
