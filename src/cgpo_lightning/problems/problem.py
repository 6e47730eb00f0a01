"""A problem, and how one is read from a row."""

import json
from dataclasses import dataclass, field
from typing import Any

from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.problems.arithmetic import arithmetic_rows
from cgpo_lightning.storage.cache import digest
from cgpo_lightning.storage.tables import Row, read_rows

MAX_QUESTION_CHARACTERS = 1_000_000
QUESTION_COLUMNS = ("question", "problem", "prompt", "query", "messages")
LEETCODE_COLUMNS = ("prompt", "test", "entry_point")
LIVECODEBENCH_COLUMNS = ("public_test_cases", "private_test_cases", "metadata")

Messages = list[dict[str, str]]


@dataclass(frozen=True, slots=True)
class Problem:
    question: str
    gold: dict[str, str] = field(default_factory=dict)
    """What a response is graded against: `answer`, or a code problem's test columns. Empty if unknown."""
    earlier_messages: Messages | None = None
    """The system message and turns before the question, where the row held a chat."""
    where: str = ""

    @property
    def id(self) -> str:
        return problem_id(self.question)

    @property
    def answer(self) -> str | None:
        return self.gold.get("answer")


def problem_id(question: str) -> str:
    return digest(question.strip())[:16]


def read_problems(source: str, question_column: str | None = None, answer_column: str | None = None) -> list[Problem]:
    """Every row of a file, a hub data set or `arithmetic`, repeated ones included."""
    if built_in := arithmetic_rows(source):
        problems = [read_problem(row) for row in built_in]
    else:
        problems = [read_problem(row, question_column, answer_column) for row in read_rows(source)]
    require(problems, f"{source} has no rows. It needs a header or keys, and at least one question.")
    return problems


def read_problem(row: Row, question_column: str | None = None, answer_column: str | None = None) -> Problem:
    *earlier, last = _conversation(row, question_column)
    return Problem(last["content"], read_gold(row, answer_column), earlier or None, row.where)


def read_question(row: Row, column: str | None = None) -> str:
    return _conversation(row, column)[-1]["content"]


def read_gold(row: Row, column: str | None = None) -> dict[str, str]:
    if column:
        column = row.column([column.lower()], remedy="Name an existing column as answer_column.")
    else:
        for columns in (LEETCODE_COLUMNS, LIVECODEBENCH_COLUMNS):
            if all(name in row for name in columns):
                return {name: row[name] if isinstance(row[name], str) else json.dumps(row[name]) for name in columns}
        # MATH has no answer column: its answer is boxed in the solution.
        column = "solution" if "answer" not in row and "\\boxed" in str(row.get("solution")) else "answer"
    answer = row.text(column)
    return {"answer": answer.strip()} if answer else {}


def require_gold(problem: Problem, purpose: str) -> None:
    require(
        problem.gold,
        f"{problem.where} has no answer, which {purpose} needs. Fill it in, or name its column as answer_column.",
    )


def read_messages(row: Row, column: str) -> Messages:
    value: Any = row[column]
    if not (
        isinstance(value, list)
        and value
        and all(
            isinstance(m, dict) and isinstance(m.get("role"), str) and isinstance(m.get("content"), str) for m in value
        )
    ):
        raise CGPOError(f'{row.where}: `{column}` must be a list of {{"role": ..., "content": text}} messages.')
    return [{"role": message["role"], "content": message["content"]} for message in value]


def _conversation(row: Row, column: str | None) -> Messages:
    """The row's messages up to the user's last one, which is the question."""
    if column is None and "question_content" in row and "public_test_cases" in row:
        return _livecodebench_messages(row)
    if column is None and "entry_point" in row and "query" in row:
        column = "query"  # LeetCodeDataset's `prompt` is the Python preamble of its tests
    remedy = "Name the question's column as question_column."
    column = row.column([column.lower()] if column else QUESTION_COLUMNS, remedy=remedy)
    if isinstance(row[column], list) or column == "messages":
        messages = read_messages(row, column)
        while messages and messages[-1]["role"] != "user":
            messages.pop()
    else:
        messages = [{"role": "user", "content": row.text(column) or ""}]
    question = messages[-1]["content"].replace("\r\n", "\n").strip() if messages else ""
    require(question, f"{row.where}: the question (`{column}`) is empty. Fill it in, or delete the row.")
    require(
        len(question) <= MAX_QUESTION_CHARACTERS,
        f"{row.where}: the question is over the limit of {MAX_QUESTION_CHARACTERS:,} characters. Delete the row.",
    )
    return [*messages[:-1], {"role": "user", "content": question}]


def _livecodebench_messages(row: Row) -> Messages:
    """LiveCodeBench's generic prompt, to the letter, so that scores compare with published ones."""
    system = (
        "You are an expert Python programmer. You will be given a question (problem specification) and will generate "
        "a correct Python program that matches the specification and passes all tests."
    )
    starter = row.text("starter_code")
    form = (
        "You will use the following starter code to write the solution to the problem and enclose your code within "
        "delimiters."
        if starter
        else "Read the inputs from stdin solve the problem and write the answer to stdout (do not directly test on the "
        "sample inputs). Enclose your code within delimiters as follows. Ensure that when the python program runs, it "
        "reads the inputs, runs the algorithm and writes output to STDOUT."
    )
    user = (
        f"### Question:\n{row['question_content']}\n\n### Format: {form}\n```python\n{starter or '# YOUR CODE HERE'}\n"
        "```\n\n### Answer: (use the provided format with backticks)\n\n"
    )
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]
