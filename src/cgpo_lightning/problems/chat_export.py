"""The chat template of an export, which renders in Jinja the prompt that training built in Python."""

import json
from typing import Any

from cgpo_lightning.problems.templates import Prompting, find_template

_END_OF_OURS = "{#- The model's own template follows. #}{{- '' }}"
_SYSTEM = """{%- if messages[0]['role'] != 'system' -%}
  {%- set messages = [{'role': 'system', 'content': SYSTEM}] + messages -%}
{%- elif messages[0]['content'] != SYSTEM -%}
  {%- set messages = [{'role': 'system', 'content': SYSTEM + '\\n\\n' + messages[0]['content']}] + messages[1:] -%}
{%- endif -%}
"""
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
"""


def own_template(chat_template: str) -> str:
    """Less what an export put in front of it, since the prompter does that itself."""
    return chat_template.rpartition(_END_OF_OURS)[2]


def exported_template(prompting: Prompting, tokenizer: Any, *, adds_bos: bool) -> str | None:
    """A chat message has no columns, so with a template that needs some it must hold that template filled in."""
    template = find_template(prompting.template or "chat")
    filled = "question" if template.columns else " + question + ".join(map(_literal, template.parts[::2]))
    ours = _SYSTEM.replace("SYSTEM", _literal(prompting.system)) if prompting.system else ""
    if not template.chat:
        bos = "{{- bos_token -}}" if adds_bos and not template.text.startswith(tokenizer.bos_token) else ""
        end = _literal(template.stop_token or tokenizer.eos_token or "")
        return bos + ours + _PLAIN_CHAT.replace("END", end).replace("FILLED", filled)
    if template.parts != ["", "question", ""] and not template.columns:
        ours += _AROUND_THE_QUESTION.replace("FILLED", filled)
    for name, value in (prompting.template_args or {}).items():
        ours += f"{{%- if {name} is not defined -%}}{{%- set {name} = {_literal(value)} -%}}{{%- endif -%}}"
    return ours + _END_OF_OURS + tokenizer.get_chat_template() if ours else None


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool | int | float) else repr(value)
