"""The `grade` verb."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.evaluation.results import read_flag, row_id, summarize
from cgpo_lightning.grading import Gold, Grader, check_gradable
from cgpo_lightning.grading.code import is_code, validate_tests
from cgpo_lightning.problems.problem import read_gold
from cgpo_lightning.storage.tables import Row, read_rows, write_jsonl

BATCH_ROWS = 256
BATCH_CHARACTERS = 2**28  # one LiveCodeBench row can hold many megabytes of tests


@dataclass(frozen=True)
class _Response:
    row: Row
    text: str
    gold: Gold


def grade(responses: str, output: str, response_column: str = "response", answer_column: str | None = None) -> None:
    """Grade responses that were made elsewhere, and print their accuracy.

    Args:
        responses: A JSONL, JSON, CSV, TSV or Parquet file. Each row has a response, and either an `answer` or the test
            columns of LeetCodeDataset or LiveCodeBench.
        output: The .jsonl file to write: the same rows in the same order, with `correct` added.
        response_column: The column that holds the response.
        answer_column: The column that holds the right answer, if it is not `answer`.
    """
    source, target = Path(responses).expanduser(), Path(output).expanduser()
    require(
        target.suffix.lower() == ".jsonl" and not target.is_dir(),
        f"output={output} must be a file whose name ends in .jsonl, such as results.jsonl.",
    )
    require(
        not (source.exists() and target.exists() and target.samefile(source)),
        f"output={output} is the responses file itself. Choose another name, so that the original is kept.",
    )
    total, blank = _validate(_read(responses, response_column, answer_column))
    require(total, f"{responses} has no rows. It needs a header or keys, and at least one response.")
    with Grader() as grader, tqdm(desc="grading", total=total, unit="response", delay=2, mininterval=1) as bar:
        write_jsonl(target, _graded_rows(_read(responses, response_column, answer_column), grader, bar))
    print(summarize(target))
    if blank:
        print(f"Empty, and counted as wrong: {blank:,} of {total:,}.")
    print(f"Wrote {output}. To compare it with another model's results: cgpo compare BASE_RESULTS {output}")


def _read(source: str, response_column: str, answer_column: str | None) -> Iterator[_Response]:
    for row in read_rows(source):
        column = row.column([response_column.strip().lower()], remedy="Name the responses' column as response_column.")
        gold = read_gold(row, answer_column)
        require(
            gold,
            f"{row.where}: nothing to grade against. Fill in `{answer_column or 'answer'}`, name another column as "
            "answer_column, or keep the test columns of LeetCodeDataset or LiveCodeBench.",
        )
        yield _Response(row, row.text(column) or "", gold)


def _validate(responses: Iterator[_Response]) -> tuple[int, int]:
    """Find what would stop the run before time is spent on it. Counts all responses, and the empty ones."""
    total = blank = 0
    last_code: Gold | None = None
    for response in responses:
        row_id(response.row, total)  # the summary reads these two
        read_flag(response.row, "cut_off")
        if is_code(response.gold) and response.gold != last_code:
            if last_code is None:
                check_gradable([response.gold])
            try:
                validate_tests(response.gold)
            except CGPOError as error:
                raise CGPOError(f"{response.row.where}: {error}") from None
            last_code = response.gold
        total, blank = total + 1, blank + (not response.text)
    return total, blank


def _graded_rows(responses: Iterator[_Response], grader: Grader, bar: tqdm) -> Iterator[dict[str, Any]]:
    for batch in _batches(responses):
        verdicts = grader.grade([response.text for response in batch], [response.gold for response in batch])
        for response, correct in zip(batch, verdicts, strict=True):
            kept = {name: cell for name, cell in response.row.original.items() if name.strip().lower() != "correct"}
            yield {**kept, "correct": correct}
        bar.update(len(batch))


def _batches(responses: Iterator[_Response]) -> Iterator[list[_Response]]:
    batch: list[_Response] = []
    characters = 0
    for response in responses:
        batch.append(response)
        characters += len(response.text) + sum(map(len, response.gold.values()))
        if len(batch) == BATCH_ROWS or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch
