"""The marks between which a model thinks before it answers."""

import re

START = re.compile(
    r"<(?:\w+:)?think(?:ing)?>|\[THINK\]|◁think▷|<\|(?:begin_of_thought\|>|START_THINKING\|>|channel\|>analysis|channel>)"
)
END = re.compile(
    r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]|◁/think▷|<channel\|>"
    r"|<\|(?:end_of_thought\|>|END_THINKING\|>|channel\|>final<\|message\|>)"
)
"""The common marks. Responses that were made elsewhere come with no template to tell."""
_SPECIAL_TOKEN = re.compile(r"<[|｜][\w▁]+[|｜]>|</s>|<(?:end_of_turn|eos|turn\|)>")  # other engines can leave these in


def after_thinking(response: str) -> str:
    """The part of a response that may hold its answer: nothing, if it never stopped thinking."""
    text = END.split(response)[-1]
    return "" if START.search(text) else _SPECIAL_TOKEN.sub("", text).replace("\r\n", "\n").rstrip()
