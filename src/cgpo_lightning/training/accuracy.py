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
from cgpo_lightning.evaluation.statistics import accuracy, difference
from cgpo_lightning.grading import Grader
from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.memory import free_memory, release_memory
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.sampling.policy import Policy, make_sampler
from cgpo_lightning.storage.atomic import atomic, write_json
from cgpo_lightning.storage.tables import write_jsonl
from cgpo_lightning.training.ranks import Ranks
from cgpo_lightning.training.run import Run


def measure(
    policy: Policy,
    problems: Sequence[Problem],
    max_new_tokens: int,
    ranks: Ranks,
    output: Path | None,
    model: LanguageModel | None = None,
) -> float:
    """Greedy accuracy of `model`, or else of the policy's stored weights. Ranks divide the problems."""
    share = problems[ranks.rank :: ranks.size]
    questions = [Question(problem.id, ids) for problem, ids in zip(share, policy.prompt_ids(share), strict=True)]
    with (
        _decoding_with(policy, model, ranks),
        tqdm(desc="accuracy", total=len(share), leave=False, disable=ranks.rank > 0 or None) as bar,
    ):
        answers = Answering(max_new_tokens=max_new_tokens)(policy, questions, bar.update)
    with Grader() as grader:
        verdicts = grader.grade([answer["response"] for answer in answers], [problem.gold for problem in share])
    shares = ranks.gather([answer | {"correct": correct} for answer, correct in zip(answers, verdicts, strict=True)])
    outcomes: dict[str, list[bool]] = {}
    rows = []
    for index, problem in enumerate(problems):
        answer = shares[index % ranks.size][index // ranks.size]
        outcomes.setdefault(problem.id, []).append(answer["correct"])
        rows.append({"question": problem.question, "answer": problem.answer, "template": policy.prompter.name} | answer)
    if output and ranks.rank == 0:
        write_jsonl(output, rows)
    return accuracy(outcomes).value


def conclude(run: Run, final: Path) -> dict[str, Any]:
    """Record the comparison of `final` with the accuracy before training, and return it with its `text`."""
    if final != run.results("after"):
        with atomic(run.results("after")) as draft:
            shutil.copyfile(final, draft)
    before, after = read_outcomes(run.results("before")), read_outcomes(final)
    change = difference(before, after)
    text = f"Accuracy on {len(after):,} validation problems\n"
    text += f"  before  {accuracy(before)}\n  after   {accuracy(after)}\n  change  {change}"
    if change.significantly_worse:
        text += (
            "\nThis model is significantly WORSE than the one it started from. Lower model.learning_rate, raise "
            "model.beta, or set model.nll_weight."
        )
    outcome = {"before": asdict(accuracy(before)), "after": asdict(accuracy(after)), "difference": asdict(change)}
    outcome |= {"significantly_worse": change.significantly_worse, "text": text}  # type: ignore[dict-item]
    write_json(run.outcome, outcome)
    return outcome


@contextmanager
def _decoding_with(policy: Policy, model: LanguageModel | None, ranks: Ranks) -> Iterator[None]:
    try:
        if model is None:
            yield
        else:
            policy.sampler = make_sampler(model, policy.slots, graphs=not isinstance(model, FSDPModule))
            with torch.compiler.set_stance("force_eager"), _unsharded(model, ranks):
                yield
    finally:
        policy.release()
        release_memory()


def has_room_for(model: LanguageModel) -> bool:
    """Whether a whole copy in the compute dtype leaves as much again for decoding."""
    size = sum(weight.numel() for weight in model.parameters()) * model.placement.dtype.itemsize
    return 2 * size < free_memory(model.placement.device)


@contextmanager
def _unsharded(model: LanguageModel, ranks: Ranks) -> Iterator[None]:
    """Let ranks decode different lengths on a sharded model, whose every pass would otherwise wait for all of them."""
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    lockstep = bool(units) and not ranks.all(has_room_for(model))
    gathered = units[:1] if lockstep else units  # the root always, since the sampler calls its parts
    if units and ranks.device.type == "cuda":
        torch.cuda.synchronize()  # only the root's own forward would wait for the optimizer
    for unit in gathered:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
    if lockstep:  # each pass is announced, and a rank that has finished joins it with a dummy
        hook = model.model.base_model.register_forward_pre_hook(lambda *_: ranks.any(True) and None)
    yield
    if lockstep:
        hook.remove()
        while ranks.any(False):
            with torch.no_grad():
                model.states(model.reading([[0, 0]], [1]))
    for unit in gathered:
        unit.set_reshard_after_forward(True, recurse=False)
        unit.reshard()
