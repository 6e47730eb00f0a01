"""Prompt templates: the one place where a question becomes token ids, for building, training and evaluation."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import jinja2

from cgpo_lightning.errors import CGPOError, require
from cgpo_lightning.problems.problem import Messages, Problem

PROMPT_DATE = datetime(2024, 7, 26)
"""What a chat template gets as today's date, so that prompts stay the same from day to day. It is Llama 3's default."""
_DATE_FIELDS = "".join(f" | replace('%{key}', '{PROMPT_DATE:%{key}}')" for key in [*"aAbBdDeFHIjmMpSTyYzZ", "-d", "-m"])
_FIXED_DATE = "{% macro strftime_now(format) %}{{ format" + _DATE_FIELDS + " }}{% endmacro %}{{ '' }}"
SLOT = "{question}"
BOXED = "Please reason step by step, and put your final answer within \\boxed{}."
_ALPACA = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{question}\n\n### Response:"
)
_PLAIN_CHAT = """{%- set state = namespace(system='') -%}
{%- for message in messages -%}
  {%- if message['role'] == 'system' -%}
    {%- set state.system = state.system + message['content'] + '\\n\\n' -%}
  {%- elif message['role'] == 'user' -%}
    {%- set question = state.system + (message['content'] | trim) -%}
    {%- set state.system = '' -%}
    {{- FILLED -}}
  {%- else -%}
    {{- message['content'] + END -}}
  {%- endif -%}
{%- endfor -%}"""
_AROUND_THE_QUESTION = """{#- The last question is worded as in training. -#}
{%- set cgpo = namespace(last=-1, messages=[]) -%}
{%- for message in messages -%}
  {%- if message['role'] == 'user' -%}{%- set cgpo.last = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{%- for message in messages -%}
  {%- if loop.index0 == cgpo.last and message['content'] is string -%}
    {%- set question = message['content'] | trim -%}
    {%- set cgpo.messages = cgpo.messages + [{'role': 'user', 'content': FILLED}] -%}
  {%- else -%}
    {%- set cgpo.messages = cgpo.messages + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = cgpo.messages -%}
{#- The model's own template follows. #}{{- '' }}"""


@dataclass(frozen=True)
class Template:
    text: str
    """The whole prompt or, with `chat`, the user's turn. Filled by replacement, since prompts hold literal braces."""
    chat: bool = False
    stop_token: str | None = None
    before_steps: str | None = None
    """What Step-DPO trains on in front of given reasoning steps, where that is not `text`."""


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


def find_template(name: str) -> Template:
    """A named template, a whole prompt that holds {question}, or `chat:` and a user's turn that holds it."""
    if name in TEMPLATES:
        return TEMPLATES[name]
    require(SLOT in name, f"template={name!r} is unknown. Use {', '.join(TEMPLATES)}, or text that holds {SLOT}.")
    return Template(name.removeprefix("chat:"), chat=name.startswith("chat:"))


class Prompter:
    """A template joined to a tokenizer."""

    def __init__(self, tokenizer: Any, template: str | None) -> None:
        self.tokenizer = tokenizer
        if isinstance(tokenizer.chat_template, str):  # an export words the question itself, which `text` does here
            tokenizer.chat_template = tokenizer.chat_template.rpartition(_AROUND_THE_QUESTION.rpartition("\n")[2])[2]
        self.name = template or "chat"
        self.template = find_template(self.name)

    def text(self, problem: Problem, steps: str = "") -> str:
        """The prompt, followed by `steps` of a response where those are given."""
        earlier = problem.earlier_messages or []
        if self.template.chat:
            turn = {"role": "user", "content": self.template.text.replace(SLOT, problem.question)}
            return self._chat([*earlier, turn], problem.where, add_generation_prompt=True) + steps
        require(
            all(message["role"] == "system" for message in earlier),
            f"{problem.where} is a chat of several turns, which template={self.name!r} cannot hold. Use `chat`.",
        )
        question = "\n\n".join([*(message["content"] for message in earlier), problem.question])
        return ((steps and self.template.before_steps) or self.template.text).replace(SLOT, question) + steps

    def encode(self, texts: Sequence[str], *, templated: bool = True) -> list[list[int]]:
        """Ids with at most one leading BOS and no EOS. A chat template decides on BOS by itself."""
        lead = [] if templated and self.template.chat else self._bos
        rows = self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        return [ids if ids[:1] == lead else lead + ids for ids in rows]

    @cached_property
    def end_of_turn_id(self) -> int | None:
        """The token with which the template closes a response."""
        if not (self.template.chat and self.tokenizer.chat_template):
            return self.tokenizer.get_vocab().get(self.template.stop_token) if self.template.stop_token else None
        chat = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reply"}]
        closing = self._chat(chat, "The chat template").rpartition("Reply")[2].strip()
        added = self.tokenizer.get_added_vocab()
        return next((i for token, i in added.items() if token.strip() and closing.startswith(token)), None)

    def as_chat_template(self) -> str | None:
        """Jinja that renders the prompts that `text` does, for the export."""
        if self.name == "chat":
            return self.tokenizer.chat_template
        filled = " + question + ".join(json.dumps(part, ensure_ascii=False) for part in self.template.text.split(SLOT))
        if self.template.chat:
            return _AROUND_THE_QUESTION.replace("FILLED", filled) + self.tokenizer.get_chat_template()
        bos = "{{- bos_token -}}" if self._bos and not self.template.text.startswith(self.tokenizer.bos_token) else ""
        end = json.dumps(self.template.stop_token or self.tokenizer.eos_token or "", ensure_ascii=False)
        return bos + _PLAIN_CHAT.replace("END", end).replace("FILLED", filled)

    @cached_property
    def _bos(self) -> list[int]:
        first = self.tokenizer("a")["input_ids"][:1]
        return first if first == [self.tokenizer.bos_token_id] else []

    def _chat(self, messages: Messages, where: str, **options: bool) -> str:
        require(
            self.tokenizer.chat_template,
            f"{self.tokenizer.name_or_path} has no chat template. Set template to alpaca, deepseek-math, qwen2-boxed, "
            f"or text that holds {SLOT}.",
        )
        try:
            template = _FIXED_DATE + self.tokenizer.get_chat_template()
            return self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
        except jinja2.TemplateError as error:
            raise CGPOError(f"{where}: the chat template refuses these messages ({error}). Mend the roles.") from None
