"""What kind of answer a gold is. That is decided once, and settles how responses are compared with it."""

import json
import re
from contextlib import suppress
from functools import lru_cache

from cgpo_lightning.grading.answers import Answer, find_answers
from cgpo_lightning.grading.quantities import is_time_or_ratio, read_quantity
from cgpo_lightning.grading.spelling import list_items, trimmed, without_text, without_text_commands
from cgpo_lightning.grading.values import is_prose, stated_values

MAX_WORDS = 12
_WORDS = re.compile(r"(?<![\\^_{])\b(?!(?:and|sin|cos|tan|log|exp|mod|sqrt|min|max)\b)[^\W\d_]{3,}|[\u4e00-\u9fff]")
_CODE = re.compile(
    r"(?is)\s*(?:```|(?:select\s.+?\bfrom|select\s[\d(*]|select\s\w+\(|with\s.+\bselect|insert\sinto|update\s.+\bset|delete\sfrom"
    r"|(?:create|drop|alter)\s(?:table|view|index))\b|(?:def|function)\s\w+\(|class\s\w+\s?[:({]|(?-i:import|return|lambda)\s|<\w+[^<>]*>.*</)"
)
_LITERAL = re.compile(  # numerals and names such as 0x4a, 52_8 and H2O; dates and codes; and bare symbols
    r"-?(?=\w*\d)[a-zA-Z\d]+(?:_\{?\d+\}?)?|\d+([-/.])\d+(?:\1\d+)+|\d{4}-\d{4}|[\W_]+"
    r"|[a-zA-Z]+\d+(?:\.\d\w*)+|[A-Z]{2,}-\d+"  # such as E11.9, v1.10 and AB-012, whose zeros matter
)
_SPELLING_MATTERS = re.compile(r"hexadecimal|\bhex\b|\bbase[- ]?\d|(?:upper|lower)[- ]?case|capitali[sz]e", re.I)


@lru_cache(maxsize=4096)
def read_gold(gold: str, question: str = "") -> tuple[str, str]:
    """Its kind and its answer. A gold is a worked solution that marks its answer, or else the answer and no more."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(gold), dict | list) and re.search(r'["{]|^\[\]', json.dumps(value)):
            return "JSON", gold
    answers = find_answers(gold) or [Answer(trimmed(gold))]
    answer = Answer(", ".join(found.text for found in answers), answers[-1].marked, answers[-1].boxed)
    if _CODE.match(gold) and not answer.boxed:
        return "SQL, code or markup", gold
    if answer.marked and is_prose(answer) and (values := stated_values(answer)):
        answer = Answer(", ".join(values))
    words = len(_WORDS.findall(without_text(answer.text)))
    if not answer.marked and (words > MAX_WORDS or (words and "\n" in answer.text)):
        return "a paragraph", gold
    return kind_of(answer.text, question), answer.text


def kind_of(text: str, question: str = "") -> str:
    plain = without_text_commands(text)
    if re.fullmatch(r"\(?[A-J]\)?", plain):
        return "choice"
    if plain.casefold() in ("yes", "no", "true", "false"):
        return "yes or no"
    if _SPELLING_MATTERS.search(question) and re.fullmatch(r"-?(?!\d+$)[\w ]+", plain):
        return "text"
    if read_quantity(text) or is_time_or_ratio(text):
        return "number"
    if _LITERAL.fullmatch(plain):
        return "text"
    is_label = (_WORDS.search(plain) and not re.search(r"[\\^=*<>$]", plain)) or re.fullmatch("[A-Za-z]{2}", plain)
    if len(list_items(text)) > 1 and ("," in text or not is_label):
        return "list"
    return "label" if is_label else "expression"
