"""The third rule of grading: whether an answer equals the gold one, as a choice, as text, or as maths."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from cgpo_lightning.grading.answers import Answer, find_answer
from cgpo_lightning.grading.quantities import read_quantity, same_time_or_ratio
from cgpo_lightning.grading.spelling import trimmed, without_text, without_text_commands, words

MAX_WORDS = 12
Comparison = bool | tuple[str, str]
"""The verdict, or else the two formulas that math-verify must compare."""

_LETTER = re.compile(r"\(?([A-J])\)?")
_NAMED_LETTER = re.compile(
    r"\(([A-Za-z])\)|\b(?i:option|choice|letter|choose|pick|select|go with) \(?([A-Z])\b|"
    r"\*\*([A-Z])[.)]?\*\*|\bis:? ([A-Z])(?:[.)]|$)"
)
_LEADING_LETTER = re.compile(r"\(?([A-Z])(?:[.):,*]|$| -| (?:is|because|or|and)\b|(?<![AI]) )|\(?([a-z])\)?$")
_DENIED_LETTER = re.compile(r"(?:\bnot|n't) (?i:option )?\(?[A-Z]\b\)?|\(?\b[A-Z]\)? is (?:not|incorrect|wrong)\b")
_DATE = re.compile(r"\d{1,4}([-/])\d\d?\1\d{2,4}|\d{4}-\d{4}")
_YES_OR_NO = re.compile(r"(?i)\W{0,3}(?:(yes|true)|no|false)\**(?:[.,!:;\n]| -| because|$)")
_WORDS = re.compile(
    r"(?<![\\^_{])\b(?!(?:and|sin|cos|tan|log|mod|sqrt|min|max)\b)[^\W\d_]{3,}|[\u4e00-\u9fff]|^(?i:no)$"
)
_CODE = re.compile(
    r"(?is)\s*(?:```|(?:select\s.+?\bfrom|select\s[\d(*]|select\s\w+\(|with\s.+\bselect|insert\sinto|update\s.+\bset|delete\sfrom"
    r"|(?:create|drop|alter)\s(?:table|view|index))\b|(?:def|function)\s\w+\(|class\s\w+\s?[:({]|(?-i:import|return|lambda)\s|<\w+[^<>]*>.*</)"
)
_LIST_WORD = re.compile(r",? (?:and|or) (?![^{}]{0,50}\})|\\text\{\s?(?:and|or)\s?\}|;")
_TRAILING_UNIT = re.compile(
    r"(?<=[\d}])\s?\\(?:text|mathrm|mbox)\{\s?[a-zA-Z][a-zA-Z ./]*\}(?:\^\{?[23]\}?)?(?=\s?(?:,|$))|\^\{?\\circ\}?"
)


@lru_cache(maxsize=4096)
def read_gold_answer(text: str) -> Answer:
    """A gold answer is a worked solution that marks its answer, or else the answer and nothing more."""
    return find_answer(text.strip())


def why_not_judgeable(text: str) -> str | None:
    """What kind of gold answer this is, if it is not maths, a choice or short text."""
    gold = read_gold_answer(text)
    if _CODE.match(text) and not gold.boxed:
        return "SQL, code or markup"
    with suppress(ValueError, RecursionError):
        if text.lstrip()[:1] in "{[" and '"' in json.dumps(json.loads(text)):
            return "JSON"
    if not gold.marked and (
        len(_WORDS.findall(without_text(gold.text))) > MAX_WORDS or ("\n" in gold.text and gold.is_prose)
    ):
        return "a paragraph"
    return None


def compare(gold: Answer, given: Answer, choices: Sequence[str] = ()) -> Comparison:
    if gold.text == given.text:
        return bool(gold.text)
    if letter := _LETTER.fullmatch(without_text_commands(gold.text)):
        return _chosen_letter(given, choices) == letter[1]
    if truth := _YES_OR_NO.fullmatch(without_text_commands(gold.text)):
        said = _YES_OR_NO.match(without_text_commands(given.text[:200].replace("\n", ". ")))
        return bool(said) and bool(said and said[1]) == bool(truth[1])
    if _DATE.fullmatch(gold.text):  # as arithmetic, 2024-03-05 would equal 2024-05-03
        dates = [gold.text, *[date[0] for date in _DATE.finditer(given.text[-2000:])][-1:]]
        return len(dates) == 2 and len({tuple(map(int, re.findall(r"\d+", date))) for date in dates}) == 1
    is_number = read_quantity(gold.text) or same_time_or_ratio(gold.text, "") is not None
    states_a_formula = gold.marked and gold.is_prose and gold.formula()
    if not (is_number or states_a_formula) and _is_text(gold.text):
        first = re.split(r",(?![^.]{0,99} or ) | \(| because | - ", given.text)[0]
        return words(gold.text) in (words(given.text), words(first))
    return _compare_formulas(gold.formula(), given.formula())


def _is_text(gold: str) -> bool:
    """As algebra, a word would equal all its anagrams."""
    plain = without_text_commands(gold)
    return bool(_WORDS.search(plain) and not re.search(r"[\\^=+*<>$]", plain)) or bool(
        re.fullmatch("[A-Z][a-zA-Z]", plain)
    )


def _compare_formulas(gold: str, given: str) -> Comparison:
    gold, given = (_value_of(trimmed(formula)) for formula in (gold, given))
    if not (gold and given) or (_DATE.fullmatch(given) and given.count("-") == 2):
        return False
    if (verdict := same_time_or_ratio(gold, given)) is not None:
        return verdict
    numbers = read_quantity(gold), read_quantity(given)
    is_list = re.search(r",(?!\d{3}\b)", given) or _LIST_WORD.search(given)
    if numbers[0] and not numbers[1] and "=" in given and not is_list:  # working that ends in the answer
        return _compare_formulas(gold, given.rpartition("=")[2])
    if numbers[0] and numbers[1]:
        return numbers[0].equals(numbers[1])
    first, second = (
        f"\\boxed{{{number.value if number else _TRAILING_UNIT.sub('', _LIST_WORD.sub(', ', formula))}}}"
        for number, formula in zip(numbers, (gold, given), strict=True)
    )
    return first == second or (first, second)


def _value_of(formula: str) -> str:
    """Less the letter in front of a choice, as in (B) 24."""
    return re.sub(r"^(?:\\text\w*\{\s?\(?[A-J]\)\s?\}|\(?[A-J]\))\s?(?=\S)", "", formula)


def _chosen_letter(given: Answer, choices: Sequence[str]) -> str | None:
    """The one choice that the answer names, by its letter or else by its text."""
    text = re.sub(r"^(?i:option|choice) ", "", without_text_commands(given.text[:2000].replace("\n", " | ")))
    text = _DENIED_LETTER.sub("", text)
    hedged = re.match(r"\(?[A-Z]\)?(?:,|,? or|,? and|/) ?\(?[A-Z]\b(?! [a-z])", text)
    listed = len(set(re.findall(r"(?:^|\| )\(?([A-Z])[.)] ", text))) > 1  # a response that repeats the options
    if hedged:
        return None
    if (leading := _LEADING_LETTER.match(text)) and not listed:
        return (leading[1] or leading[2]).upper()
    last = (
        text
        if given.marked
        else re.split(r"[.!?] (?=[A-Z][a-z])| \| ", without_text_commands(given.text[-2000:].replace("\n", " | ")))[-1]
    )
    if listed and re.match(r"\(?[A-Z][.)] ", last):
        return None
    letters = {"".join(groups).upper() for groups in _NAMED_LETTER.findall(_DENIED_LETTER.sub("", last))}
    letters = letters or {chr(65 + n) for n in _named_by_text(given, last, choices)}
    return letters.pop() if len(letters) == 1 else None


def _named_by_text(given: Answer, sentence: str, choices: Sequence[str]) -> list[int]:
    """Numbers are compared with the answer's value. Other choices must stand in the sentence, and not be denied."""
    texts = [read_gold_answer(choice).text for choice in choices]
    numbers = [n for n, text in enumerate(texts) if read_quantity(text)]
    said = f" {words(sentence)} "
    named = {n: words(text) for n, text in enumerate(texts) if n not in numbers and f" {words(text)} " in said}
    return [n for n in numbers if _compare_formulas(texts[n], given.formula()) is True] + [
        n
        for n, own in named.items()
        if not any(own != other and own in other for other in named.values())
        and not re.search(
            rf"(?: not|n't)(?: be)?(?: an?| the)? {re.escape(own)} | {re.escape(own)} is (?:not|incorrect|wrong)", said
        )
    ]
