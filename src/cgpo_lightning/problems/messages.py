"""Chat messages in OpenAI's and ShareGPT's forms, read into one."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from cgpo_lightning.errors import require
from cgpo_lightning.problems.problem import Messages
from cgpo_lightning.storage.tables import Row

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}
REASONING = ("reasoning_content", "thinking", "reasoning")
"""Chat templates look for a message's thought under different keys."""


def holds_messages(cell: Any) -> bool:
    """In a CSV file, messages are JSON or Python text."""
    if isinstance(cell, str) and re.match(r"""\s*\[\s*\{\s*["'](?:role|content|from)["']""", cell):
        return isinstance(Row({"cell": cell}, "").structured("cell"), list)
    return isinstance(cell, list | dict)


def read_messages(row: Row, column: str) -> Messages:
    cell = row.structured(column)
    messages = [cell] if isinstance(cell, dict) else cell
    require(
        isinstance(messages, list)
        and messages
        and all(isinstance(m, dict) and (m.get("role") or m.get("from")) for m in messages),
        f'{row.where}: `{column}` must be a list of {{"role": ..., "content": text}} messages.',
    )
    return [_message(message, f"{row.where}: `{column}`") for message in messages]


def _message(given: dict[str, Any], where: str) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if value is not None and value != []}  # Parquet adds nulls
    role, content = str(message.pop("from", None) or message["role"]), message.pop("value", message.get("content", ""))
    if isinstance(content, list):
        require(
            all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content),
            f"{where} has a part that is not text, such as an image. Only text can be trained on: delete the row.",
        )
        content = "\n".join(part["text"] for part in content)
    require(isinstance(content, str), f"{where} has a message whose content is not text.")
    if thought := next(filter(None, map(message.get, REASONING)), None):
        message |= dict.fromkeys(REASONING, thought)
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return message | {"role": _ROLES.get(role, role), "content": content}


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's API gives them as JSON text, and chat templates take a mapping."""
    with suppress(KeyError, TypeError, ValueError):
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    return call


def with_system(chat: Messages, texts: Iterable[str | None]) -> Messages:
    """The chat with `texts` at the start of its system message. Most templates take only one."""
    own = [message["content"] for message in chat[:1] if message["role"] == "system"]
    system = "\n\n".join(dict.fromkeys(filter(None, [*texts, *own])))
    return [{"role": "system", "content": system}, *chat[len(own) :]] if system else chat
