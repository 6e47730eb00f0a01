"""The layouts that problems come in. One table says which columns make the prompt, and which the gold."""

import ast
import builtins
import json
import textwrap
from collections.abc import Callable
from dataclasses import dataclass

from cgpo_lightning.errors import CGPOError, first_line
from cgpo_lightning.problems.problem import Messages
from cgpo_lightning.storage.tables import Row

QUESTION_COLUMNS = ("question", "problem", "prompt", "query", "messages", "conversations")
ANSWER_COLUMNS = (
    "answer_number",
    "answer",
    "answers",
    "final_answer",
    "answerkey",
    "reward_model.ground_truth",
    "ground_truth",
    "target",
)
CHOICE_ANSWER_COLUMNS = ("answer_index", "label", "correct")
SYSTEM_COLUMNS = ("system", "system_prompt")
BEFORE_THE_QUESTION = ("context", "passage", "article", "story", "body")
TABLE_COLUMNS = ("table_title", "table")
AFTER_THE_QUESTION = ("input",)


@dataclass(frozen=True)
class Layout:
    name: str
    columns: tuple[str, ...]
    """A row that has all of these is in this layout."""
    question: tuple[str, ...] | Callable[[Row], Messages] = QUESTION_COLUMNS
    """The columns of which one holds the question, or a function that writes the whole chat."""
    answer: tuple[str, ...] = ANSWER_COLUMNS
    """The first of these that a row has holds its answer."""
    tests: Callable[[Row], dict[str, str]] | None = None
    """For code, in place of an answer."""
    optional: tuple[str, ...] = ()
    """Further columns that it reads."""


def _cells(*names: str) -> Callable[[Row], dict[str, str]]:
    return lambda row: {name: row[name] if isinstance(row[name], str) else json.dumps(row[name]) for name in names}


def _lines(row: Row, column: str) -> str:
    cell = row.structured(column) or ""
    return "\n".join(map(str, cell)) if isinstance(cell, list) else str(cell)


def _mbpp_messages(row: Row) -> Messages:
    """Only the asserts say what the function must be called."""
    task = row.text(row.column(["text", "prompt"], remedy="MBPP's task is in `text`."))
    return [{"role": "user", "content": f"{task}\nYour code should pass these tests:\n\n{_lines(row, 'test_list')}"}]


def _mbpp_tests(row: Row) -> dict[str, str]:
    """As a `check` function, whose argument has the name that the asserts call."""
    asserts = _lines(row, "test_list")
    try:
        calls = [node.func for node in ast.walk(ast.parse(asserts)) if isinstance(node, ast.Call)]
        names = [call.id for call in calls if isinstance(call, ast.Name)]
        name = min(names, key=lambda name: (f"def {name}(" not in str(row.get("code")), hasattr(builtins, name)))
    except (SyntaxError, ValueError) as error:
        raise CGPOError(
            f"{row.where}: `test_list` must be asserts that call a function ({first_line(error)})."
        ) from None
    body = textwrap.indent(asserts, "    ")
    test = f"{_lines(row, 'test_setup_code')}\ndef check({name}):\n{body}"
    return {"prompt": _lines(row, "test_imports"), "test": test, "entry_point": name}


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


_CHECKED = ("prompt", "test", "entry_point")
_LIVECODEBENCH = ("public_test_cases", "private_test_cases", "metadata")
LAYOUTS = (
    Layout(
        "LiveCodeBench",
        ("question_content", *_LIVECODEBENCH),
        _livecodebench_messages,
        tests=_cells(*_LIVECODEBENCH),
        optional=("starter_code",),
    ),
    Layout("LiveCodeBench's tests", _LIVECODEBENCH, tests=_cells(*_LIVECODEBENCH)),
    Layout("LeetCodeDataset", ("query", *_CHECKED), ("query",), tests=_cells(*_CHECKED)),  # `prompt` is a preamble
    Layout("HumanEval", _CHECKED, tests=_cells(*_CHECKED)),
    Layout(
        "MBPP",
        ("test_list",),
        _mbpp_messages,
        tests=_mbpp_tests,
        optional=("text", "prompt", "test_imports", "test_setup_code"),
    ),
    Layout("Alpaca", ("instruction",), ("instruction", *QUESTION_COLUMNS), (*ANSWER_COLUMNS, "output")),
    Layout("a question and an answer", ()),
)


def layout_of(row: Row) -> Layout:
    return next(layout for layout in LAYOUTS if all(name in row for name in layout.columns))
