"""The options that say what a task is, which `fit` and `evaluate` share, and reading its problems by them."""

import json
import pkgutil
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import islice
from typing import Any

from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.log import log
from cgpo_lightning.problems import layouts
from cgpo_lightning.problems.arithmetic import arithmetic_rows
from cgpo_lightning.problems.checker import CheckedRow, Checker
from cgpo_lightning.problems.choices import RIGHT_CHOICE, Choices, read_choices, shuffled_choices
from cgpo_lightning.problems.columns import as_given
from cgpo_lightning.problems.messages import holds_messages, read_messages, with_system
from cgpo_lightning.problems.problem import KnownAnswer, Messages, Problem
from cgpo_lightning.problems.templates import Prompting, find_template
from cgpo_lightning.storage.tables import Row, read_rows

MAX_QUESTION_CHARACTERS = 1_000_000
DEFAULT_NEW_TOKENS = 1024
_NO_VALUE = re.compile(r"nan|n/a|<na>|#(?:n/a|ref!|value!|div/0!|name\?|num!|null!|spill!|error!)", re.IGNORECASE)


@dataclass(kw_only=True)
class Task(Prompting):
    checker: Checker | None = None
    """A function check(response, row), such as my_task.check, in place of the built-in grader."""
    question_column: str | None = None
    """By default, the one of question, problem, prompt, query, messages and conversations that the rows have."""
    answer_column: str | None = None
    """By default answer, or another of the usual names. Reach a nested value with dots."""
    limit: int | None = None
    """Take only the first rows of each source of problems."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(name := self.checker, str):
            try:
                self.checker = pkgutil.resolve_name(name)
            except (ImportError, AttributeError, ValueError) as error:
                raise CGPOError(f"checker={name} cannot be imported ({error}). Name it as module.function.") from None
        require(self.checker is None or callable(self.checker), "checker must be a function check(response, row).")
        require(
            not (self.checker and self.answer_column),
            "answer_column has no effect with a checker, which gets the whole row. Unset it.",
        )
        require(self.limit is None or self.limit >= 1, f"limit={self.limit} must be 1 or more.")

    def for_model(self, trained_with: dict[str, Any]) -> Task:
        """These options alone, with an export's way of prompting wherever none is given."""
        own = {field.name: getattr(self, field.name) for field in fields(Task)}
        return Task(**own | vars(self.inheriting(trained_with)))

    def read_sources(self, sources: str | Sequence[str], also_used: Sequence[str] = ()) -> list[Problem]:
        """The rows of files, hub data sets or `arithmetic`, repeated ones included."""
        problems = []
        for source in [sources] if isinstance(sources, str) else sources:
            built_in = arithmetic_rows(source)
            reader = replace(self, question_column=None, answer_column=None) if built_in else self
            found = list(reader.read(islice(built_in or read_rows(source), self.limit), also_used=also_used))
            require(found, f"{source} has no rows. It needs a header or keys, and at least one question.")
            problems += found
        return problems

    def read(self, rows: Iterable[Row], *, quietly: bool = False, also_used: Sequence[str] = ()) -> Iterator[Problem]:
        """Says which columns of the first row take no part. The caller reads those that are `also_used`."""
        for number, row in enumerate(map(as_given, rows)):
            problem, used = self._read(row)
            used.update(map(str.lower, also_used))
            if not (number or quietly) and (
                unused := [name for name in row if name not in used and row[name] not in (None, "")]
            ):
                verb = "reach only the checker" if self.checker else "are not used"
                log.info("%s: these columns %s: %s.", row.where.rpartition(", ")[0], verb, ", ".join(unused))
            yield problem

    def problem(self, row: Row) -> Problem:
        return self._read(row)[0]

    def gold(self, row: Row, question: str | None = None) -> dict[str, str]:
        """A file of responses may lack its questions."""
        if self.checker:
            return CheckedRow(self.checker, dict(row.original), row.where)
        gold = KnownAnswer(self._gold(row))
        with suppress(CGPOError, IndexError):
            gold.question = question or self._chat(row, layouts.layout_of(row), set())[-1]["content"]
        return gold

    def _choices(self, row: Row) -> Choices | None:
        """A checker could not know the order of shuffled choices."""
        return read_choices(row) or (None if self.checker else shuffled_choices(row))

    def _gold(self, row: Row) -> dict[str, str]:
        layout, column = layouts.layout_of(row), self._answer_column(row)
        if layout.tests and not self.answer_column:
            return layout.tests(row)
        if column is None:
            return {}
        if column == "target" and isinstance(row.structured("nums") or row.structured("numbers"), list):
            return {"puzzle": str(row[column])}  # as in Countdown, whose question states the target
        cell, several = _answer_cell(row.nested(column), several=column.endswith(("answers", "aliases")))
        choices = self._choices(row)
        cells = [Row({column: item}, row.where) for item in (cell if isinstance(cell, list) else [cell])]
        texts = [None if isinstance(one[column], dict | list) else one.text(column) or "" for one in cells]
        answers = list(dict.fromkeys(text.strip() for text in texts if text))
        require(
            None not in texts and (len(answers) < 2 or several != bool(choices)),
            f"{row.where}: `{column}` holds a list of several values. If any one of them is right, name the column "
            "`answers`, with no choices. If all are needed, write them as one text with commas. Or write a checker.",
        )
        if answers and choices:
            letters = {choices.letter_of(one, column) for one in cells if one.text(column)}
            return {"answer": ", ".join(sorted(letters)), "choices": json.dumps(choices.texts)}
        for answer in answers:
            _require_a_value(answer, row, column)
        return ({"answer": answers[0]} if answers else {}) | (
            {"other_answers": json.dumps(answers[1:])} if answers[1:] else {}
        )

    def _answer_column(self, row: Row) -> str | None:
        if named := (self.answer_column or "").strip().lower():
            remedy = "Name an existing column as answer_column."
            return named if row.nested(named) is not None else row.column([named], remedy=remedy)
        names = [*layouts.layout_of(row).answer, *["solution"] * ("\\boxed" in str(row.get("solution")))]  # as in MATH
        names += [name for name in row if RIGHT_CHOICE.fullmatch(name) and shuffled_choices(row)]
        column = next((name for name in names if row.nested(name) is not None), None)
        others = (name for name in layouts.CHOICE_ANSWER_COLUMNS if not isinstance(row.get(name), bool | None))
        return column or next((name for name in others if read_choices(row)), None)

    def _read(self, row: Row) -> tuple[Problem, set[str]]:
        """The problem, and the columns that went into it."""
        row = as_given(row)
        layout, template = layouts.layout_of(row), find_template(self.template or "chat")
        answer, choices = None if self.checker else self._answer_column(row), self._choices(row)
        values = {}
        for name in template.columns:
            require(
                name.lower() != answer,
                f"The template's {{{name}}} would put the answer in the prompt. For the word, write {{{{{name}}}}}.",
            )
            require(
                name.lower() in row or row.nested(name) is not None,
                f"{row.where}: the template has {{{name}}}, which is no column (found: {', '.join(row)[:200]}). "
                f"Correct it or, for the word itself, write {{{{{name}}}}}.",
            )
            cell = choices if choices and [name.lower()] == choices.columns else row.nested(name)
            values[name] = (
                json.dumps(cell, ensure_ascii=False, default=str)
                if isinstance(cell, dict | list)
                else str(cell if cell is choices and cell else Row({"cell": cell}, row.where).text("cell") or "")
            )
        used = {name.lower().partition(".")[0] for name in (*values, answer or "", *layout.columns, *layout.optional)}
        chat = (
            self._chat(row, layout, used)
            if template.has_question
            else [{"role": "user", "content": "\n\n".join(values.values())}]
        )
        question = chat.pop()["content"].replace("\r\n", "\n").strip() if chat else ""
        require(question, f"{row.where}: the question is empty. Fill it in, or delete the row.")

        def parts(names: Iterable[str]) -> list[str]:
            """Those that neither the template nor the question has already."""
            texts = [_as_text(row, name) for name in names if name not in used]
            used.update(names)
            return [text for text in texts if text and text not in question]

        if template.has_question and not layout.tests:
            lettered = choices and (used - {answer}).isdisjoint(choices.columns)
            listed = [str(choices)] if choices and lettered and not choices.stand_in(question) else []
            has_table = isinstance(row.get("table"), dict | list) or "\n" in str(row.get("table"))  # and not its name
            before = parts(layouts.BEFORE_THE_QUESTION + layouts.TABLE_COLUMNS * has_table)
            question = "\n\n".join([*before, question, *parts(layouts.AFTER_THE_QUESTION), *listed])
            used.update(choices.columns if choices else ())
        require(
            len(question) + sum(map(len, values.values())) <= MAX_QUESTION_CHARACTERS,
            f"{row.where}: the question is over the limit of {MAX_QUESTION_CHARACTERS:,} characters. Delete the row.",
        )
        chat = with_system(chat, [_as_text(row, name) for name in layouts.SYSTEM_COLUMNS if name not in used])
        tools = row.structured("tools") or None
        problem = Problem(
            question, self.gold(row, question), chat or None, row.where, values, tools, dict(row.original)
        )
        return problem, used | {*layouts.SYSTEM_COLUMNS, "tools"}

    def _chat(self, row: Row, layout: layouts.Layout, used: set[str]) -> Messages:
        """The row's messages up to the user's last one, which is the question."""
        names = (self.question_column.strip().lower(),) if self.question_column else layout.question
        if callable(names):
            return names(row)
        if not self.question_column and "input" in row and row.keys().isdisjoint(names):  # as in BIG-Bench
            names = ("input",)
        column = row.column(names, remedy="Name the question's column as question_column.")
        used.update(names)
        if not holds_messages(row[column]) and column not in ("messages", "conversations"):
            return [{"role": "user", "content": row.text(column) or ""}]
        messages = read_messages(row, column)
        while messages and messages[-1]["role"] != "user":
            messages.pop()
        return messages


def _answer_cell(cell: Any, *, several: bool) -> tuple[Any, bool]:
    """The answer or answers, and whether any one of a list is right. An interval such as [1, 2] stays text."""
    value = Row({"cell": cell}, "").structured("cell")
    if isinstance(value, dict) and "aliases" in value:  # as TriviaQA has it
        return [value.get("value"), *value["aliases"]], True
    if isinstance(value, dict) and "text" in value and (several or "answer_start" in value):  # as SQuAD has it
        return value["text"], several
    holds_objects = isinstance(value, list) and not several and any(isinstance(item, dict) for item in value)
    if isinstance(value, dict) or holds_objects:
        with suppress(TypeError, ValueError):  # text that is JSON already stays as it was written
            json.loads(cell)
            return cell, several
        return json.dumps(value, ensure_ascii=False, default=str), several
    is_list = isinstance(value, list) and (several or all(isinstance(item, str) for item in value))
    return value if is_list else cell, several


def _require_a_value(answer: str, row: Row, column: str) -> None:
    require(
        not _NO_VALUE.fullmatch(answer),
        f"{row.where}: `{column}` is {answer}, which marks a missing value. Fill it in, or delete the row. "
        "If it is a real label, list the labels in a column `choices`.",
    )
    require(
        row.delimiter != ";" or not re.fullmatch(r"\W{0,2}[\d. ]*\d,(?!000\b)\d+(?: ?[^\d,]+)?", answer),
        f"{row.where}: `{column}` is {answer}, and in a file with semicolons that comma may be a decimal one. "
        "Write a decimal with a point, thousands with no comma, and a list with a space after each comma.",
    )


def _as_text(row: Row, column: str) -> str:
    """A list of paragraphs is one text."""
    cell = row.get(column)
    if isinstance(cell, list) and all(isinstance(part, str) for part in cell):
        return "\n\n".join(cell).strip()
    if column == "table" and isinstance(cell, dict | list):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return (row.text(column) or "").replace("\r\n", "\n").strip()


def read_problems(source: str) -> list[Problem]:
    """With the default options."""
    return Task().read_sources(source)
