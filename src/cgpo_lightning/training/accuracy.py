"""Accuracy on the validation problems, measured with the weights that are being trained."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from tqdm.auto import tqdm

from cgpo_lightning.evaluation.answering import Answering, Question
from cgpo_lightning.evaluation.results import read_outcomes
from cgpo_lightning.evaluation.statistics import Outcome, accuracy, difference
from cgpo_lightning.grading import Grader
from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.memory import release_memory
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.run import Run
from cgpo_lightning.sampling.responder import Responder, make_sampler
from cgpo_lightning.storage.atomic import atomic, write_json
from cgpo_lightning.storage.tables import write_jsonl
from cgpo_lightning.training.ranks import Ranks
from cgpo_lightning.training.sharding import unsharded


def measure(
    responder: Responder,
    problems: Sequence[Problem],
    max_new_tokens: int,
    ranks: Ranks,
    output: Path | None,
    model: LanguageModel | None = None,
) -> float:
    """Greedy accuracy of `model`, or else of the policy's stored weights. Ranks divide the problems."""
    share = problems[ranks.rank :: ranks.size]
    questions = [Question(problem.id, ids) for problem, ids in zip(share, responder.prompt_ids(share), strict=True)]
    with (
        _decoding_with(responder, model, ranks),
        tqdm(desc="accuracy", total=len(share), leave=False, disable=ranks.rank > 0 or None) as bar,
    ):
        answers = Answering(max_new_tokens=max_new_tokens)(responder, questions, bar.update)
    with Grader() as grader:
        verdicts = grader.grade([answer["response"] for answer in answers], [problem.gold for problem in share])
    shares = ranks.gather([answer | {"correct": correct} for answer, correct in zip(answers, verdicts, strict=True)])
    outcomes: dict[str, list[bool]] = {}
    rows = []
    for index, problem in enumerate(problems):
        answer = shares[index % ranks.size][index // ranks.size]
        outcomes.setdefault(problem.id, []).append(answer["correct"])
        rows.append(
            {"question": problem.question, "answer": problem.answer, "template": responder.prompter.name} | answer
        )
    if output and ranks.rank == 0:
        write_jsonl(output, rows)
    return accuracy(outcomes).value


def conclude(run: Run, final: Path) -> dict[str, Any]:
    """Record the comparison of `final` with the accuracy before training, and return it with its `text`."""
    if final != run.results("after"):
        with atomic(run.results("after")) as draft:
            shutil.copyfile(final, draft)
    before, after = read_outcomes(run.results("before")), read_outcomes(final)
    result = Outcome(accuracy(before), accuracy(after), difference(before, after))
    outcome = asdict(result) | {"significantly_worse": result.difference.significantly_worse, "text": str(result)}
    write_json(run.outcome, outcome)
    return outcome


@contextmanager
def _decoding_with(responder: Responder, model: LanguageModel | None, ranks: Ranks) -> Iterator[None]:
    try:
        if model is None:
            yield
        else:
            responder.sampler = make_sampler(model, responder.slots, graphs=not isinstance(model, FSDPModule))
            with (
                torch.no_grad(),
                torch.compiler.set_stance("force_eager"),
                unsharded(model, ranks),
                model.compute_weights(),
            ):
                yield
    finally:
        responder.release()
        release_memory()
