"""Prompt templates, and the options that say how a problem is put to the model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache, cached_property
from typing import Any

from cgpo_lightning.errors import require

SLOT = "{question}"
BOXED = "Please reason step by step, and put your final answer within \\boxed{}."
_ALPACA = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{question}\n\n### Response:"
)
_PLACEHOLDER = re.compile(
    r"""(?:\\[a-zA-Z]+|[\^_])(?:\{(?!question\})[^{}]*\})+  # the arguments of LaTeX, such as \\boxed{answer}
    | \{\{(?!question\})(?P<escaped>[^\W\d][\w.-]*)\}\}
    | \{(?P<name>[^\W\d][\w.-]*)\}""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Template:
    text: str
    """The whole prompt or, with `chat`, the user's turn. Braces around anything but a name stay as they are."""
    chat: bool = False
    stop_token: str | None = None
    before_steps: str | None = None
    """What Step-DPO trains on in front of given reasoning steps, where that is not `text`."""

    @cached_property
    def parts(self) -> list[str]:
        """Literal text and the names of placeholders in turn, beginning and ending with text."""
        parts, end = [""], 0
        for found in _PLACEHOLDER.finditer(self.text):
            literal = "" if found["name"] else f"{{{found['escaped']}}}" if found["escaped"] else found[0]
            parts[-1] += self.text[end : found.start()] + literal
            parts += [found["name"], ""] if found["name"] else []
            end = found.end()
        return [*parts[:-1], parts[-1] + self.text[end:]]

    @property
    def has_question(self) -> bool:
        return "question" in self.parts[1::2]

    @property
    def columns(self) -> list[str]:
        return [name for name in self.parts[1::2] if name != "question"]

    def fill(self, values: Mapping[str, str]) -> str:
        """In one pass, so that braces in a value stay text."""
        return "".join(values[part] if n % 2 else part for n, part in enumerate(self.parts))

    @property
    def restarts(self) -> list[str]:
        """How a model begins this prompt again, to invent another problem: by its first line, or its first label."""
        lines = [line.strip()[:40] for line in self.parts[0].splitlines() if line.strip()]
        if self.chat or self.stop_token or not lines:
            return []
        spaces = ["\n"] if "\n" in self.text else ["\n", " "]
        return list(dict.fromkeys(space + line for line in (lines[0], lines[-1]) for space in spaces if len(line) > 1))


TEMPLATES = {
    "chat": Template(SLOT, chat=True),
    "chat-boxed": Template(f"{SLOT}\n{BOXED}", chat=True),
    "alpaca": Template(f"{_ALPACA} Let's think step by step.", before_steps=f"{_ALPACA}\n"),
    "deepseek-math": Template(
        f"User: {SLOT}\n{BOXED}\n\nAssistant:", before_steps=f"User: {SLOT}\n{BOXED}\n\nAssistant: "
    ),
    "qwen2-boxed": Template(
        f"<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n{SLOT}\n{BOXED}<|im_end|>\n"
        "<|im_start|>assistant\n",
        stop_token="<|im_end|>",
    ),
}


@cache
def find_template(name: str) -> Template:
    """A named template, a whole prompt with placeholders, or `chat:` and a user's turn with them."""
    template = TEMPLATES.get(name) or Template(name.removeprefix("chat:"), chat=name.startswith("chat:"))
    require(
        template.has_question or template.columns,
        f"template={name!r} is unknown. Use {', '.join(TEMPLATES)}, or text that holds {SLOT} or other columns.",
    )
    return template


@dataclass(kw_only=True)
class Prompting:
    """How a problem is put to the model. An export remembers these, and they are its defaults."""

    template: str | None = None
    """chat, chat-boxed, alpaca, deepseek-math, qwen2-boxed, or text that holds {question} or any other {column}; with
    chat: in front, that text is the user's turn. By default an export's own, or else chat."""
    system: str | None = None
    """A system message for every problem."""
    template_args: dict[str, Any] | None = None
    """Variables for the model's chat template, such as {enable_thinking: false}."""
    stop: list[str] | None = None
    """Texts that end a response. Unless this is [], so does the start of a plain-text template."""

    def __post_init__(self) -> None:
        template = find_template(self.template or "chat")
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop
        require(
            all(isinstance(text, str) and text for text in self.stop or ()),
            f"stop={self.stop!r} must list texts that are not empty.",
        )
        require(
            template.chat or not self.template_args,
            f"template_args is for the chat template, which template={self.template!r} does not use.",
        )

    def inheriting(self, trained_with: dict[str, Any]) -> Prompting:
        """A new template takes none of the old one's arguments or stops."""
        if self.template not in (None, trained_with.get("template")):
            trained_with = {"system": trained_with.get("system")}
        own = {field.name: getattr(self, field.name) for field in fields(Prompting)}
        return Prompting(**{name: trained_with.get(name) if value is None else value for name, value in own.items()})
