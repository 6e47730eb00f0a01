"""Accuracy on the validation problems, measured with the weights that are being trained."""

import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path
from typing import Any

from cgpo_lightning.errors import require
from cgpo_lightning.evaluation.answering import Answering, Question
from cgpo_lightning.evaluation.results import brevity_warning, grading_columns, read_outcomes, read_results
from cgpo_lightning.evaluation.statistics import Outcome, Outcomes, accuracy, best_by_cross_validation, difference
from cgpo_lightning.grading import Grader, grader_name
from cgpo_lightning.log import log
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.progress import Progress
from cgpo_lightning.run import Run
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.stopping import signals, stop_if_signalled
from cgpo_lightning.storage.atomic import atomic, write_json
from cgpo_lightning.storage.tables import read_rows, write_jsonl
from cgpo_lightning.training.ranks import Ranks


def measure(
    responder: Responder,
    problems: Sequence[Problem],
    max_new_tokens: int,
    ranks: Ranks,
    output: Path | None,
    when: str,
) -> dict[str, float]:
    """Greedy accuracy and mean response length, or nothing if a signal came first. `when` is for the log."""
    share = problems[ranks.rank :: ranks.size]
    questions = [Question(problem.id, ids) for problem, ids in zip(share, responder.prompt_ids(share), strict=True)]
    answering = Answering(max_new_tokens=max_new_tokens)
    found = {}
    with (
        responder.decoding(),
        Progress("accuracy", len(share), shown=ranks.rank == 0) as bar,
        closing(answering(responder, enumerate(questions))) as finished,
    ):
        for index, answer in takewhile(lambda _: not signals.received, finished):
            found[index] = answer
            bar.update()
    stop_if_signalled()
    if ranks.any(len(found) < len(share)):
        return {}
    answers = [found[index] for index in range(len(share))]
    golds = [problem.gold for problem in share]
    with Grader() as grader:
        graded = grading_columns(golds, grader.grade([answer["response"] for answer in answers], golds))
    tokens = sum(ranks.gather(responder.usage["tokens"]))
    shares = ranks.gather([answer | columns for answer, columns in zip(answers, graded, strict=True)])
    outcomes: dict[str, list[bool]] = {}
    rows, settings = [], answering.settings(responder)
    for index, problem in enumerate(problems):
        answer = shares[index % ranks.size][index // ranks.size]
        outcomes.setdefault(problem.id, []).append(answer["correct"])
        rows.append({"question": problem.question, "answer": problem.answer} | settings | answer)
    if output and ranks.rank == 0:
        write_jsonl(output, rows)
    score, cut_off = accuracy(outcomes), sum(bool(row["cut_off"]) for row in rows)
    advice = " That is most of them, so raise data.max_new_tokens." * (cut_off > len(rows) / 2)
    log.info("Accuracy %s: %s. Responses cut off: %s.%s", when, score, f"{cut_off:,} of {len(rows):,}", advice)
    return {"val/accuracy": score.value, "val/response_tokens": tokens / len(problems)}


def require_same_problems(run: Run, problems: Sequence[Problem], *, regrade: bool = True) -> None:
    """All of a run's accuracies must rest on the same answers. An earlier grader's verdicts are made again."""
    paths = [path for path in (run.results("before"), *run.step_results().values()) if path.exists()]
    for path in paths if problems else ():
        rows = [row.original for row in read_rows(path)]
        require(
            [(row["question"], row["answer"]) for row in rows] == [(p.question, p.answer) for p in problems],
            f"The content of data.validation_problems changed since {path} was written. Restore it, or start anew.",
        )
        if regrade and rows[0].get("grader") != grader_name(problems[0].gold):
            golds = [problem.gold for problem in problems]
            with Grader() as grader:
                graded = grading_columns(golds, grader.grade([row["response"] for row in rows], golds))
            anew = zip(rows, graded, problems, strict=True)
            write_jsonl(path, ({**row, **columns, "problem_id": problem.id} for row, columns, problem in anew))


def most_accurate_step(run: Run) -> int:
    """Of the steps that were validated. On a tie, the latest."""
    return max((score, step) for step, score in _step_scores(run).items())[1]


def is_most_accurate(run: Run, step: int) -> bool:
    scores = _step_scores(run)
    return scores.get(step) == max(scores.values())


def did_harm(run: Run, step: int) -> bool:
    """Whether this step was validated, and is significantly worse than the step that was validated before it."""
    paths = [run.results("before"), *(path for number, path in run.step_results().items() if number <= step)]
    return step in run.step_results() and difference(*map(read_outcomes, paths[-2:])).significantly_worse


def _step_scores(run: Run) -> dict[int, float]:
    return {step: accuracy(read_outcomes(path)).value for step, path in run.step_results().items()}


def conclude(run: Run, final: Path, step: int, *, chosen_by_accuracy: bool = False) -> dict[str, Any]:
    """Record the comparison of `final`, the results of `step`, with those before training, and return it."""
    if final != run.results("after"):
        with atomic(run.results("after")) as draft:
            shutil.copyfile(final, draft)
    start, end = read_results(run.results("before")), read_results(final)
    before, notes = start.outcomes, [brevity_warning(start, end)]
    after: Outcomes = end.outcomes
    own, rivals = accuracy(after).value, run.step_results() if chosen_by_accuracy else {}
    if len(rivals) > 1:
        after = best_by_cross_validation([after if n == step else read_outcomes(path) for n, path in rivals.items()])
        notes.append(f"The model is that of step {step}, the best of the {len(rivals)} that were measured.")
        if accuracy(after).value != own:
            notes.append(f"It scored {own:.1%}. The figure above is corrected for the luck in that choice.")
    result = Outcome(accuracy(before), accuracy(after), difference(before, after), " ".join(filter(None, notes)))
    outcome = asdict(result) | {"significantly_worse": result.difference.significantly_worse, "text": str(result)}
    outcome |= {"step": step, "beats_start": own > result.before.value}
    write_json(run.outcome, outcome)
    return outcome
