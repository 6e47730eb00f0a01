"""The one place where a problem becomes token ids, for building, training and evaluation."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

import jinja2

from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.problems import thoughts
from cgpo_lightning.problems.chat_export import exported_template, own_template
from cgpo_lightning.problems.literal import LiteralEncoder
from cgpo_lightning.problems.messages import REASONING, with_system
from cgpo_lightning.problems.problem import Messages, Problem
from cgpo_lightning.problems.templates import SLOT, Prompting, find_template

PROMPT_DATE = datetime(2024, 7, 26)
"""What a chat template gets as today's date, so that prompts stay the same from day to day. It is Llama 3's default."""
_TAG = r"<[^<>]+>|\[[^\[\]]+\]"
_DATE_FIELDS = "".join(f" | replace('%{key}', '{PROMPT_DATE:%{key}}')" for key in [*"aAbBdDeFHIjmMpSTyYzZ", "-d", "-m"])
_FIXED_DATE = "{% macro strftime_now(format) %}{{ format" + _DATE_FIELDS + " }}{% endmacro %}{{ '' }}"


class Prompter:
    """A way of prompting, joined to a tokenizer."""

    def __init__(self, tokenizer: Any, prompting: Prompting | str | None) -> None:
        self.tokenizer, self._literal = tokenizer, LiteralEncoder(tokenizer)
        if isinstance(tokenizer.chat_template, str):
            tokenizer.chat_template = own_template(tokenizer.chat_template)
        self.prompting = prompting if isinstance(prompting, Prompting) else Prompting(template=prompting)
        self.name = self.prompting.template or "chat"
        self.template = find_template(self.name)
        self.stops = [] if self.prompting.stop == [] else [*(self.prompting.stop or ()), *self.template.restarts]
        for name in self.prompting.template_args or ():
            require(
                name.isidentifier() and re.search(rf"\b{name}\b", str(tokenizer.chat_template)),
                f"template_args has `{name}`, which this model's chat template does not read. Correct or drop it.",
            )

    def text(self, problem: Problem, steps: str = "") -> str:
        """The prompt, followed by `steps` of a response where those are given."""
        if self.template.chat:
            return self.render(self.chat(problem), problem.where, problem.tools, add_generation_prompt=True) + steps
        earlier = with_system(problem.earlier_messages or [], [self.prompting.system])
        require(
            all(message["role"] == "system" for message in earlier) and not problem.tools,
            f"{problem.where} is a chat of several turns or with tools, which template={self.name!r} cannot hold. "
            "Use `chat`.",
        )
        system, template = "".join(f"{message['content']}\n\n" for message in earlier), self.template
        if steps and template.before_steps:
            template = replace(template, text=template.before_steps)
        start = "" if template.has_question else self._literal.protect(system)
        return start + template.fill(self._values(problem, system + problem.question)) + steps

    def chat(self, problem: Problem) -> Messages:
        earlier = with_system(problem.earlier_messages or [], [self.prompting.system])
        turn = {"role": "user", "content": self.template.fill(self._values(problem, problem.question))}
        return [*self.protected(earlier), turn]

    def protected(self, messages: Messages) -> Messages:
        return [message | {"content": self._literal.protect(message["content"])} for message in messages]

    def _values(self, problem: Problem, question: str) -> dict[str, str]:
        for name in self.template.columns:
            require(
                name in problem.fields,
                f"{problem.where}: the template has {{{name}}}, which ready-made pairs do not fill.",
            )
        return {name: self._literal.protect(value) for name, value in (problem.fields | {"question": question}).items()}

    def encode(self, texts: Sequence[str], *, templated: bool = True) -> list[list[int]]:
        """Ids with at most one leading BOS and no EOS. A chat template decides on BOS by itself."""
        lead = [] if templated and self.template.chat else self._bos
        return [ids if ids[:1] == lead else lead + ids for ids in self._literal.encode(texts)]

    @cached_property
    def end_of_turn_id(self) -> int | None:
        """The token with which the template closes a response."""
        if not (self.template.chat and self.tokenizer.chat_template):
            return self.tokenizer.get_vocab().get(self.template.stop_token) if self.template.stop_token else None
        chat = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reply"}]
        closing = self.render(chat, "The chat template").rpartition("Reply")[2].strip()
        added = self.tokenizer.get_added_vocab()
        return next((i for token, i in added.items() if token.strip() and closing.startswith(token)), None)

    def with_thought_marked(self, response: str) -> str:
        """As a grader needs it: with the mark of a thought that the prompt opened, and with marks that it knows."""
        return self._opened_thought + self._with_common_marks(response)

    def as_response(self, problem: Problem, text: str) -> str:
        """A finished answer, as it would follow the prompt. A thought that the prompt opened is closed first."""
        if self._opened_thought and not thoughts.END.search(self._with_common_marks(text)):
            own = [mark for mark, common in self._own_marks.items() if common == "</think>"]
            text = f"\n{own[0] if own else re.sub(r'^(.)', r'\1/', self._opened_thought)}\n\n{text}"
        apart = self.template.chat or self.text(problem)[-1:].isspace()
        return " " * (not apart) + self._literal.protect(text)

    def _with_common_marks(self, text: str) -> str:
        for own, common in self._own_marks.items():
            text = text.replace(own, common)
        return text

    @cached_property
    def _opened_thought(self) -> str:
        """Instructions that only name the mark, as in "use <think> tags", open nothing."""
        prompt = self.text(Problem("QUESTION", fields=dict.fromkeys(self.template.columns, "QUESTION")))
        instructions = self.template.parts[-1].strip() if self.template.chat else ""
        ending = prompt.rpartition(instructions or "QUESTION")[2]
        ending = thoughts.END.split(self._with_common_marks(ending))[-1]
        opened = re.search(rf"({thoughts.START.pattern})(?! [a-z])", ending)
        return opened[1] if opened else ""

    @cached_property
    def _own_marks(self) -> dict[str, str]:
        """What the chat template writes around a reply's reasoning, where those are not among the common marks."""
        reply = {"role": "assistant", "content": "REPLY"}
        with suppress(CGPOError):  # it has no chat template, or that takes no reasoning
            plain, thinking = (
                self.render([{"role": "user", "content": "QUESTION"}, turn], "The chat template")
                for turn in (reply, reply | dict.fromkeys(REASONING, "THOUGHT"))
            )
            marks = re.search(rf"({_TAG})\s*THOUGHT\s*({_TAG})", thinking)
            if marks and not thoughts.START.search(thinking) and (marks[1] in plain) == (marks[2] in plain):
                return {marks[1]: "<think>", marks[2]: "</think>"}
        return {}

    def as_chat_template(self) -> str | None:
        """For the export. None where the model's own renders the prompt."""
        return exported_template(self.prompting, self.tokenizer, adds_bos=bool(self._bos))

    @cached_property
    def _bos(self) -> list[int]:
        first = self.tokenizer("a")["input_ids"][:1]
        return first if first == [self.tokenizer.bos_token_id] else []

    def render(self, messages: Messages, where: str, tools: Any = None, **options: Any) -> str:
        require(
            self.tokenizer.chat_template,
            f"{self.tokenizer.name_or_path} has no chat template. Set template to alpaca, deepseek-math, qwen2-boxed, "
            f"or text that holds {SLOT}.",
        )
        require(
            not tools or "tools" in str(self.tokenizer.chat_template),
            f"{where} has tools, and this model's chat template has no place for them. Drop them, or change model.",
        )
        options |= {"tools": tools, **(self.prompting.template_args or {})}
        try:
            template = _FIXED_DATE + self.tokenizer.get_chat_template()
            return self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
        except jinja2.TemplateError as error:
            raise CGPOError(f"{where}: the chat template refuses these messages ({error}). Mend the roles.") from None
