"""Whether a response's answer equals the gold: one strict comparison for each kind."""

import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cgpo_lightning.grading.answers import MAX_ANSWER, SENTENCE_END, Answer, find_answers
from cgpo_lightning.grading.choices import chosen_letters, listed_choices, said_truths
from cgpo_lightning.grading.kinds import kind_of, read_gold
from cgpo_lightning.grading.quantities import is_time_or_ratio, read_quantity, same_time_or_ratio
from cgpo_lightning.grading.spelling import compact, for_algebra, list_items, normalised, trimmed, words
from cgpo_lightning.grading.values import stated_values

_ARITHMETIC = re.compile(r"[(\d. /]+(?:(?:[-+*]|(?<= )x(?= \d)|\\times|\\cdot|\\div)[()\d. /]+)+")
_CALCULUS = re.compile(r"\\(?:int|sum|prod|lim)(?![a-z])")
_ANY_ORDER = re.compile(
    r"\b(?:all|solve|solutions|roots|zeros|values|which|name|factors|divisors|any order)\b|^$", re.I
)
_IN_ORDER = re.compile(
    r"\b(?:(?<!any )order\w*|sort\w*|arrange|rank|sequence|respectively|[a-z]+est to|\w+creasing)\b", re.I
)
_LEAD_IN = re.compile(r"^.*?(?:\b(?:is|are|was|be|get|gives|say|as|it's)\b(?: \w+ by| called| in|:)?|:) ", re.I)
_EXPLANATION = re.compile(r",? (?:because|since|which)\b|, (?:the|an?|as|not)\b| \(| - |—")


@dataclass(frozen=True)
class Comparison:
    question: str
    choices: Sequence[str]
    algebra: Callable[[str, str], bool]
    """Whether two formulas are equal."""

    def is_right(self, gold: str, response: str) -> bool:
        """Every answer that the response offers must be the gold, unless together they are its list."""
        kind, expected = read_gold(gold, self.question)
        if kind == "JSON":
            values = _json_values(response)
            return bool(values) and all(_same_json(json.loads(gold), value) for value in values)
        kind, answers = "choice" if self.choices else kind, find_answers(response)
        if answers and all(self.equal(kind, expected, answer) for answer in answers):
            return True
        return len(answers) > 1 and self.equal(kind, expected, Answer(", ".join(a.text for a in answers), True, True))

    def equal(self, kind: str, gold: str, given: Answer) -> bool:
        if given.text == gold:
            return bool(gold)
        match kind:
            case "choice":
                is_hedge = "," in gold and " or " in given.text
                return not is_hedge and self._chosen(given) == set(re.findall(r"\b[A-Z]\b", gold))
            case "yes or no":
                return said_truths(given) == said_truths(Answer(gold))
            case "label":
                return words(gold) in map(words, self._phrases(given))
            case "text":
                return any(_same_text(gold, phrase) for phrase in self._phrases(given))
            case "list":
                return any(self._same_list(gold, phrase) for phrase in self._phrases(given))
        values = stated_values(given, self.question)
        return bool(values) and all(self._same_value(gold, trimmed(value)) for value in values)

    def _chosen(self, given: Answer) -> set[str]:
        choices = {chr(ord("A") + n): text for n, text in enumerate(self.choices)}
        choices = choices or dict.fromkeys("ABCDEFGHIJ", "") | listed_choices(self.question)
        numbers = {letter: text for letter, text in choices.items() if read_quantity(text)}
        named = chosen_letters(given, choices)
        return named or {letter for letter, text in numbers.items() if self.equal("number", text, given)}

    def _phrases(self, given: Answer) -> list[str]:
        """The answer, and what its one conclusion says without a lead-in or an explanation."""
        sentences = [trimmed(text) for text in SENTENCE_END.split(given.text[-MAX_ANSWER:]) if text.strip()] or [""]
        explained = len(sentences[0].split()) < 3 < len(sentences[-1].split()) and " so " not in sentences[-1]
        said = sentences[0] if explained else sentences[-1]
        lines_of_options = len(sentences) > 1 and all(len(text.split()) < 4 for text in sentences[-2:])
        if lines_of_options or re.search(r"\(or |\bor (?:maybe|perhaps)|, (?:the|an?) .* or |\?$", said):
            return [given.text]
        said = _EXPLANATION.split(re.split(r"\b[sS]o ", said)[-1])[0]
        return [given.text, said, trimmed(_LEAD_IN.sub("", said)), trimmed(re.split(" is the | was the ", said)[0])]

    def _same_list(self, gold: str, given: str) -> bool:
        expected, items = list_items(gold), list_items(given, enclosed=True)
        any_order = re.search(r",|;|and|or", gold) and gold[0] not in "[(" and _ANY_ORDER.search(self.question)
        reach = len(items) if any_order and not _IN_ORDER.search(self.question) else 1
        if len(items) != len(expected):
            return False
        for wanted in expected:
            equal = (item for item in items[:reach] if self.equal(kind_of(wanted), wanted, Answer(item, True)))
            if (found := next(equal, None)) is None:
                return False
            items.remove(found)
        return True

    def _same_value(self, gold: str, given: str) -> bool:
        number = read_quantity(gold)
        if "=" not in gold and len(list_items(given)) == 1:  # working that ends in the answer
            given = re.split(r"(?<![<>!])=|\\approx|≈", given)[-1].strip()
        given = re.sub(r"^(-?\d+),(\d\d?)(?![\d,])", r"\1.\2", given) if number else given  # a decimal comma
        given = re.sub(r"^(?:\\text\w*\{\s?\(?[A-J]\)\s?\}|\(?[A-J]\))\s?(?=\S)", "", given)  # as in (B) 24
        if compact(gold) == compact(given) or not given:
            return bool(given)
        if is_time_or_ratio(gold) or is_time_or_ratio(given):
            return same_time_or_ratio(gold, given)
        if self._is_unfinished(gold, given):
            return False
        if number and (other := read_quantity(given)):
            return number.equals(other)
        is_formula = not number or (re.search(r"[\\^!/]", given) and len(list_items(given)) == 1)
        return bool(is_formula) and self.algebra(for_algebra(gold), for_algebra(given))

    def _is_unfinished(self, gold: str, given: str) -> bool:
        """Whether it has the gold's value only because it repeats the question, or is not in the form asked for."""
        asked, numbers = compact(normalised(self.question)).lower(), re.findall(r"\d+", given)
        if _ARITHMETIC.fullmatch(gold) or ("primes" in asked and not read_quantity(gold)):
            return sorted(numbers) != sorted(re.findall(r"\d+", gold))
        if (fraction := re.fullmatch(r"-?(\d{1,30})/(\d{1,30})", compact(given))) and math.gcd(*map(int, numbers)) > 1:
            return all(n in asked for n in fraction.groups()) or bool(re.search("lowest|simpl|reduc", asked))
        if re.search(r"(?i)\b(?:expand|factor)", self.question) and ("(" in gold) != ("(" in given):
            return not read_quantity(gold)
        has_work_left = _ARITHMETIC.fullmatch(compact(given.replace(" x ", "*"))) or _CALCULUS.search(given)
        is_copied = compact(given).lower() in asked and re.search(r"[-+*/^\\!]", gold + given)
        is_echo = is_copied and not (read_quantity(given) and compact(gold) in asked)  # it may ask which is larger
        return bool(is_echo or (has_work_left and read_quantity(gold)))


def _same_text(gold: str, given: str) -> bool:
    """Spacing does not count. Nor do a numeral's case and the mark of its base, or the padding of a date."""
    gold, given = compact(gold), compact(given)
    if re.fullmatch(r"\d{1,4}([-/])\d\d?\1\d{2,4}", gold):
        return re.split(r"(?:^|[-/])0*", gold) == re.split(r"(?:^|[-/])0*", given)
    if re.fullmatch(r"-?(?:0[xob])?[\da-f]*\d[\da-f]*(?:_\d+)?|-?0x[a-f]+", gold, re.I):
        return given.lower() in (gold.lower(), re.sub(r"(?<!\w)0[xob]|_\d+$", "", gold.lower()))
    return gold == given


def _json_values(text: str) -> list[Any]:
    """The outermost objects and lists. One that is not valid JSON spoils the response, though a part of it is."""
    values, end = list[Any](), 0
    while (start := re.compile(r'\{\s*+(?:["\'}]|\w+:)|\[\s*+["{\[\]]').search(text, end)) and len(values) < 50:
        values.append(None)
        end = len(text)
        with suppress(ValueError, RecursionError):
            values[-1], end = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode(text, start.start())
    return values


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any] | None:
    return dict(pairs) if len(dict(pairs)) == len(pairs) else None


def _same_json(gold: Any, given: Any) -> bool:
    """A key whose gold is null may be left out, since Parquet fills in every key that any row has."""
    if isinstance(gold, dict) and isinstance(given, dict):
        return given.keys() <= gold.keys() and all(_same_json(value, given.get(key)) for key, value in gold.items())
    if isinstance(gold, list) and isinstance(given, list):
        return len(gold) == len(given) and all(_same_json(*pair) for pair in zip(gold, given, strict=True))
    return gold == given and isinstance(gold, bool) == isinstance(given, bool)
