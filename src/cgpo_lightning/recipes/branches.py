"""The third stage: the best and the worst candidate are each continued, which makes the pair."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from cgpo_lightning.pairs.schema import SIDES
from cgpo_lightning.rewards import Fork
from cgpo_lightning.rewards.playing import Trial, continue_forks
from cgpo_lightning.sampling.interface import Decoding, usage_of
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.storage.cache import derive_seed


def grow_branches(
    responder: Responder, forks: Iterable[tuple[int, Fork, dict[str, Any]]], decoding: Decoding, *, full: bool
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Complete each fork's row, which holds its response, its rewards, the threshold and a `choice` of two candidates.

    With `full`, whole responses are the branches.
    """

    def trials(fork: Fork, choice: Sequence[int] | None) -> list[Trial]:
        return [
            (place, derive_seed(fork.seed, "branch", side)) for side, place in zip(SIDES, choice or (), strict=False)
        ]

    planned = (((index, row), fork, trials(fork, row["choice"])) for index, fork, row in forks)
    for (index, row), fork, branches in continue_forks(responder, planned, decoding):
        if not branches:
            cause = "with equal rewards" if row["candidate_rewards"] else "too long for the reward to score"
            yield index, row | {"dropped": cause}
            continue
        row["prefix_ids"] = fork.prompt_ids if full else fork.prompt_ids + fork.response_ids
        for side, place, branch in zip(SIDES, row["choice"], branches, strict=True):
            row[f"{side}_ids"] = fork.response_ids + branch.ids if full else branch.ids
            row[f"{side}_candidate"], row[f"{side}_confidences"] = place, branch.confidences
        row |= fork_columns(fork, row["response_ids"]) | pair_text(row, responder)
        yield index, row | {"usage": usage_of(branches)}


def pair_text(row: dict[str, Any], responder: Responder) -> dict[str, Any]:
    """The columns that other DPO trainers and the report read."""
    text = partial(responder.continuation_text, row["prefix_ids"])
    columns: dict[str, Any] = {side: text(ids) for side in SIDES if (ids := row.get(f"{side}_ids"))}
    if row.get("branch_ids"):
        columns["branch_texts"] = list(map(text, row["branch_ids"]))
    return {"prompt": responder.text(row["prefix_ids"]), **columns}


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
