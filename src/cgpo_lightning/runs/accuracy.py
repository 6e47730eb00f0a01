"""A run's accuracy on held-out problems: measuring it, and keeping its stored verdicts comparable."""

import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from cgpo_lightning.errors import require
from cgpo_lightning.evaluation.answering import Answering, Question
from cgpo_lightning.evaluation.results import grading_columns, read_outcomes, read_results
from cgpo_lightning.evaluation.statistics import Outcomes, accuracy, difference
from cgpo_lightning.evaluation.verdict import Outcome, judge
from cgpo_lightning.grading import Grader, grader_name
from cgpo_lightning.log import log
from cgpo_lightning.problems.checker import CheckedRow
from cgpo_lightning.problems.columns import RESPONSE_COLUMNS, VERDICT_COLUMNS, set_aside
from cgpo_lightning.problems.problem import Problem
from cgpo_lightning.progress import Progress
from cgpo_lightning.run import Run
from cgpo_lightning.sampling.responder import Responder
from cgpo_lightning.stopping import signals, stop_if_signalled
from cgpo_lightning.storage.atomic import atomic, write_json
from cgpo_lightning.storage.tables import read_rows, without_columns, write_jsonl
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
    graded = _graded([found[index] for index in range(len(share))], share)
    tokens, shares = sum(ranks.gather(responder.usage["tokens"])), ranks.gather(graded)
    outcomes: dict[str, list[bool]] = {}
    rows, settings = [], answering.settings(responder)
    for index, problem in enumerate(problems):
        answer = shares[index % ranks.size][index // ranks.size]
        outcomes.setdefault(problem.id, []).append(answer["correct"])
        rows.append(_about(problem) | settings | answer)
    if output and ranks.rank == 0:
        write_jsonl(output, rows)
    score, cut_off = accuracy(outcomes), sum(bool(row["cut_off"]) for row in rows)
    advice = " That is most of them, so raise data.max_new_tokens." * (cut_off > len(rows) / 2)
    log.info("Accuracy %s: %s. Responses cut off: %s.%s", when, score, f"{cut_off:,} of {len(rows):,}", advice)
    return {"val/accuracy": score.value, "val/response_tokens": tokens / len(problems)}


def _about(problem: Problem) -> dict[str, Any]:
    """With the row's short cells, which `compare --by` can group by."""
    short = {name: cell for name, cell in problem.row.items() if isinstance(cell, str | int) and len(str(cell)) <= 100}
    own = set_aside(without_columns(short, "question", "answer"), RESPONSE_COLUMNS + VERDICT_COLUMNS)
    return {"question": problem.question, "answer": problem.answer} | own


def _graded(rows: Sequence[dict[str, Any]], problems: Sequence[Problem]) -> list[dict[str, Any]]:
    """No verdict comes from the cache, since a checker may rest on more than this package can see."""
    golds = [problem.gold for problem in problems]
    with Grader(cached=False) as grader:
        verdicts = grader.submit([row["response"] for row in rows], golds).in_full()
    graded = zip(rows, grading_columns(golds, verdicts), strict=True)
    return [without_columns(row, *VERDICT_COLUMNS) | columns for row, columns in graded]


def _stored(run: Run, problems: Sequence[Problem]) -> dict[Path, list[dict[str, Any]]]:
    paths = [path for path in (run.results("before"), *run.step_results().values()) if problems and path.exists()]
    return {path: [dict(row.original) for row in read_rows(path)] for path in paths}


def require_same_problems(run: Run, problems: Sequence[Problem]) -> None:
    for path, rows in _stored(run, problems).items():
        require(
            [(row["question"], row["answer"]) for row in rows] == [(p.question, p.answer) for p in problems],
            f"The content of data.validation_problems changed since {path} was written. Restore it, or start anew.",
        )


def regrade(run: Run, problems: Sequence[Problem], *, resumed: bool) -> None:
    """Both sides of a comparison need one grader. After a stop, what a checker reads may have changed unseen."""
    for path, rows in _stored(run, problems).items():
        if (resumed and isinstance(problems[0].gold, CheckedRow)) or rows[0].get("grader") != grader_name(
            problems[0].gold
        ):
            anew = zip(_graded(rows, problems), problems, strict=True)
            write_jsonl(path, (row | {"problem_id": problem.id} for row, problem in anew))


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


def compared(before: Path, after: Path, problems: Sequence[Problem], rivals: Sequence[Outcomes] = ()) -> Outcome:
    """With a checker no answers are known, so the model's own commonest responses are tried as constants."""
    end, constants = read_results(after), []
    for text, count in end.responses.most_common(5) if isinstance(problems[0].gold, CheckedRow) else ():
        if count >= max(2, len(problems) / 10):
            graded = zip(problems, _graded([{"response": text}] * len(problems), problems), strict=True)
            constants.append({problem.id: [row["correct"]] for problem, row in graded})
    return judge(read_results(before), end, rivals=rivals, constants=constants)


def conclude(run: Run, problems: Sequence[Problem], final: Path, step: int, *, picked: bool = False) -> Outcome:
    """Compare `final`, the results of `step`, with those before training. `picked` says that accuracy chose it."""
    regrade(run, problems, resumed=False)
    if final != run.results("after"):
        with atomic(run.results("after")) as draft:
            shutil.copyfile(final, draft)
    rivals = [read_outcomes(final if n == step else path) for n, path in run.step_results().items() if picked]
    outcome = compared(run.results("before"), final, problems, rivals)
    choice = f"The model is that of step {step}, the best of the {len(rivals)} that were measured." * (len(rivals) > 1)
    return replace(outcome, note=f"{choice} {outcome.note}".strip())


def write_outcome(run: Run, outcome: Outcome, step: int) -> dict[str, Any]:
    write_json(run.outcome, record := outcome.record() | {"step": step})
    return record
