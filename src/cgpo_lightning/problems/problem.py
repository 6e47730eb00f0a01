"""A problem: all that its prompt is made from, and what a response is graded against."""

from dataclasses import dataclass, field
from typing import Any

from cgpo_lightning.storage.cache import digest

Messages = list[dict[str, Any]]


class KnownAnswer(dict[str, str]):
    """A gold for the built-in grader. Its question shows an echo and whether order counts, and is in no key."""

    question = ""


@dataclass(frozen=True, slots=True)
class Problem:
    question: str
    """The user's last message, with any passage and choices."""
    gold: dict[str, str] = field(default_factory=dict)
    """What a response is graded against: `answer`, a code problem's tests, or a checker's row. It may be empty."""
    earlier_messages: Messages | None = None
    """The system message and the turns before the question."""
    where: str = ""
    fields: dict[str, str] = field(default_factory=dict)
    """The values of the template's placeholders other than {question}."""
    tools: list[Any] | None = None
    row: dict[str, Any] = field(default_factory=dict)
    """As the user gave it."""

    @property
    def is_bare(self) -> bool:
        return not (self.earlier_messages or self.fields or self.tools)

    @property
    def id(self) -> str:
        """A hash of the whole prompt, less what the options add to every problem."""
        if self.is_bare:
            return problem_id(self.question)
        return digest(self.question, self.earlier_messages, self.fields, self.tools)[:16]

    @property
    def answer(self) -> str | None:
        return self.gold.get("answer")


def problem_id(question: str) -> str:
    return digest(question.strip())[:16]
