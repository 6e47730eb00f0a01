"""The `grade` verb."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.problems.checker import Checker
from cgpo_lightning.problems.columns import VERDICT_COLUMNS, as_given, set_aside, without_verdict
from cgpo_lightning.problems.task import Task
from cgpo_lightning.storage.atomic import check_output
from cgpo_lightning.storage.tables import Row, read_rows, without_columns, write_jsonl
lazy from cgpo_lightning.evaluation.results import grading_columns, read_flag, row_id, summarize
lazy from cgpo_lightning.grading import Gold, Grader, check_gradable, require_judgeable
lazy from cgpo_lightning.grading.code import is_code, validate_tests
lazy from cgpo_lightning.progress import Progress

BATCH_ROWS = 256
BATCH_CHARACTERS = 2**28  # one LiveCodeBench row can hold many megabytes of tests


@dataclass(frozen=True)
class Response:
    row: Row
    text: str
    gold: Gold
    column: str = "response"


def grade(
    responses: str,
    output: str,
    response_column: str = "response",
    answer_column: str | None = None,
    checker: Checker | None = None,
    cache_dir: str | None = None,
) -> None:
    """Grade responses that were made elsewhere, and print their accuracy.

    Args:
        responses: A JSONL, JSON, CSV, TSV or Parquet file. Each row has a response or a list of them, and its
            answer or tests.
        output: The .jsonl file to write: the same rows in the same order, each with its verdict.
        response_column: The column that holds the response.
        answer_column: The column that holds the right answer, if it is not `answer`.
        checker: A function check(response, row), such as my_task.check, in place of the built-in grader.
        cache_dir: Where the checker's verdicts are cached. By default, cgpo_lightning in the user's cache folder.
    """
    target, task = Path(output).expanduser(), Task(answer_column=answer_column, checker=checker)
    require(checker or not cache_dir, "cache_dir has no effect without a checker. Leave it out.")
    check_output(target, [responses])
    total, blank = _validate(_read(responses, response_column, task))
    require(total, f"{responses} has no rows. It needs a header or keys, and at least one response.")
    write_graded(target, _read(responses, response_column, task), total, cache_dir)
    print(summarize(target))
    if blank:
        print(f"Empty, and counted as wrong: {blank:,} of {total:,}.")
    print(f"Wrote {output}. To compare it with another model's results: cgpo compare BASE_RESULTS {output}")


def write_graded(path: Path, responses: Iterator[Response], total: int, cache_dir: str | None) -> None:
    with Grader(cache_dir) as grader, Progress("grading", total) as bar:
        write_jsonl(path, _graded_rows(responses, grader, bar))


def check_tests(gold: Gold, where: str, last_checked: Gold | None) -> Gold | None:
    """Refuse a code problem's broken tests and, at the first one, a missing sandbox. Returns the last tests checked."""
    if not is_code(gold) or gold == last_checked:
        return last_checked
    if last_checked is None:
        check_gradable([gold])
    try:
        validate_tests(gold)
    except CGPOError as error:
        raise CGPOError(f"{where}: {error}") from None
    return gold


def _read(source: str, response_column: str, task: Task) -> Iterator[Response]:
    for position, row in enumerate(read_rows(source)):
        column = row.column([response_column.strip().lower()], remedy="Name the responses' column as response_column.")
        gold = task.gold(_for_a_checker(row, column) if task.checker else as_given(row))
        require(
            gold,
            f"{row.where}: nothing to grade against. Fill in `{task.answer_column or 'answer'}`, set "
            "answer_column, keep the columns of its tests, or name a --checker.",
        )
        require_judgeable(gold, row.where)
        if not isinstance(row[column], list):
            yield Response(row, row.text(column) or "", gold, column)
            continue
        require(row[column], f"{row.where}: `{column}` is an empty list. Give it a response, or delete the row.")
        for sample, response in enumerate(row[column]):  # the results have a row for each
            own = set_aside(without_columns(row.original, column), ("sample", "problem_id"))
            one = Row(own | {column: response, "sample": sample, "problem_id": row_id(row, position)}, row.where)
            yield Response(one, one.text(column) or "", gold, column)


def _for_a_checker(row: Row, column: str) -> Row:
    """The user's own row. It lacks the response, or a checker could compare that with itself."""
    given = as_given(row)
    cells = dict(given.original)
    if given is row or f"input_{column}" not in row:
        cells = without_columns(cells, column)
    if "settings" in row and "input_answer" in given:  # `evaluate` wrote the answer that it read in its place
        cells["answer"] = cells.pop(next(name for name in cells if name.lower() == "input_answer"))
    return Row(cells, row.where)


def _validate(responses: Iterator[Response]) -> tuple[int, int]:
    """Find what would stop the run before time is spent on it. Counts all responses, and the empty ones."""
    total = blank = 0
    last_code: Gold | None = None
    for response in responses:
        row_id(response.row, total)  # the summary reads these two
        read_flag(response.row, "cut_off")
        last_code = check_tests(response.gold, response.row.where, last_code)
        total, blank = total + 1, blank + (not response.text)
    return total, blank


def _graded_rows(responses: Iterator[Response], grader: Grader, bar: Progress) -> Iterator[dict[str, Any]]:
    for batch in _batches(responses):
        golds = [response.gold for response in batch]
        verdicts = grader.submit([response.text for response in batch], golds).in_full()
        for index, (response, added) in enumerate(zip(batch, grading_columns(golds, verdicts), strict=True)):
            added |= {"timed_out": True} if index in grader.timed_out else {}
            added |= {"response_column": response.column} if response.column != "response" else {}
            yield set_aside(without_verdict(response.row.original), VERDICT_COLUMNS) | added
        bar.update(len(batch))


def _batches(responses: Iterator[Response]) -> Iterator[list[Response]]:
    batch: list[Response] = []
    characters = 0
    for response in responses:
        batch.append(response)
        characters += len(response.text) + sum(map(len, response.gold.values()))
        if len(batch) == BATCH_ROWS or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch
