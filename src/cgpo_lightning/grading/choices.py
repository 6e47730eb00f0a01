"""Which choices, or which of yes and no, an answer commits to."""

import re
from collections.abc import Callable, Mapping

from cgpo_lightning.grading.answers import MAX_ANSWER, Answer
from cgpo_lightning.grading.quantities import read_quantity
from cgpo_lightning.grading.spelling import without_text_commands
from cgpo_lightning.grading.values import REASON

_LETTER = re.compile(
    r"(?<![\w'«.-])(?!I\b(?![.),]|$)|A (?!is|or|and|because)[a-z«])([A-Z])(?![\w'»-]|\.\w|[+#](?![A-Z]))|\(([a-z])\)"
)
_DENIED = re.compile(
    r"(?:\b[Nn]ot|n't|\bnor|than|out)(?: be)?(?: an?| the| option)? \W?\w\b\W?|\W?\b\w\W? is(?: not|n't| wrong| inc)"
)
_TRUTH = re.compile(
    r"\b(?:(yes|true|not false)|false|not true|no(?=\W*$|\**[.,!:;/]| (?:-|because|it|or|and)\b| -))\b", re.I
)
_CONCLUDES = re.compile(r"\b(?:so|therefore|thus|hence|choose|pick|select|go with|leaves)\b", re.I)


def listed_choices(question: str) -> dict[str, str]:
    return dict(re.findall(r"\b([A-J])[.)] (.+?)(?=,? \(?[A-J][.)] |\n|$)", question))


def chosen_letters(answer: Answer, choices: Mapping[str, str]) -> set[str]:
    """By their letters, or else by their texts. A letter in front of another choice's text names both."""
    text = re.sub(r"^[a-z](?=$|[.)])", lambda letter: letter[0].upper(), answer.text)
    text = ", ".join(text) if re.fullmatch("[A-J]{2,6}", text) and text not in choices.values() else text
    for letter, choice in sorted(choices.items(), key=lambda item: -len(item[1])):
        spelled = "[ _]".join(map(re.escape, re.split("[ _]", choice.rstrip("."))))
        start = r"(?<=[A-Z][.):] )" if read_quantity(choice) or len(choice) == 1 else r"(?<![\w«])"
        text = re.sub(rf"{start}{spelled}(?![\w»]|[.,/]\d)", f"«{letter}»", text, flags=re.I) if choice else text
    text = re.sub(r"(?<=\b[A-Z])[.):]+ «(\w)»(?=[.,*]|$)", r", \1)", text)

    def letters(sentence: str) -> set[str]:
        return {"".join(found).upper() for found in _LETTER.findall(_main_clause(sentence))} & set(choices)

    return _committed(text, letters) or _committed(text, lambda said: set(re.findall("«(.)»", _main_clause(said))))


def said_truths(answer: Answer) -> set[str]:
    return _committed(answer.text, lambda said: {"yes" if found else "no" for found in _TRUTH.findall(said)})


def _main_clause(sentence: str) -> str:
    sentence = _DENIED.sub("", sentence)
    return sentence if " or " in sentence else REASON.split(sentence)[0] or sentence.partition(",")[2]


def _committed(text: str, named_in: Callable[[str], set[str]]) -> set[str]:
    """What the first and the last sentence that name anything agree on, unless the last draws a conclusion."""
    ends = text if len(text) < 2 * MAX_ANSWER else f"{text[:MAX_ANSWER]}\n{text[-MAX_ANSWER:]}"
    sentences = map(without_text_commands, re.split(r"(?<=[.!?]) (?=[A-Z][a-z ]|«)|\n", ends))
    naming = [sentence for sentence in sentences if named_in(sentence) and not sentence.endswith("?")]
    if naming and _CONCLUDES.search(naming[-1]):
        return named_in(_CONCLUDES.split(naming[-1])[-1]) or named_in(naming[-1])
    return named_in(naming[0]) | named_in(naming[-1]) if naming else set()
