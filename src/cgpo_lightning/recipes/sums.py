"""The sums that a response writes out, such as `3 * (4 + 5) = 27`, and whether each is true.

Only a sum that can be read in one way counts. One with units or variables, or inside a longer formula, is passed over.
"""

import ast
import math
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

_NUMBER = r"(?:[1-9]\d{0,2}(?:,\d{3}){1,5}|\d{1,18})(?:\.\d{1,9})?"
_DOLLAR = r"(?:\\?\$|[€£])?"
_OPERATOR = r"(?:[-+*/×÷·−]|\\(?:times|cdot|div)\b|(?<=\x20)x(?=\x20))"
_TERM = rf"\({{0,3}}{_DOLLAR}{_NUMBER}\){{0,3}}"
_SUM = re.compile(
    rf"""(?<![\w.,)}}\]^\\])(?P<left>{_TERM}(?:\x20?{_OPERATOR}\x20?{_TERM}){{1,12}})
    \x20?=\x20?{_DOLLAR}(?P<result>-?(?>{_NUMBER}))""",
    re.VERBOSE,
)
# A sum must have prose, or the edge of a line or of a formula, on both sides.
_BEFORE = re.compile(
    r"""(?:^\x20*(?:[-*•]\x20|\d+[.)]\x20)? | [:,.;]\x20 | =\x20? | (?<![\w\\])[^\W\d_]{2,}\x20 | << | \\[(\[]\x20?)
    (?:\*\*|\$\$?\x20?)?\Z""",
    re.VERBOSE,
)
_AFTER = re.compile(r"(?:\*\*|\x20?(?:\$\$?|\\[)\]]))?(?:\x20?\Z|[.,;)](?![\d\\])|>>|\x20?=|\x20[^\W\d_]{2})")
_WORD_BEFORE = re.compile(
    r"\b(?:of|by|times|plus|minus|twice|half|sqrt|log|ln|sin|cos|tan)\W*\Z|\b(?:base|binary|mod|modulo)\b", re.I
)
_WORD_AFTER = re.compile(
    r"\W*(?:percent|cents|dozen|hundred|thousand|[mb]illion|times|plus|minus|over|pi|[ap]m)\b|.*\b(?:base|mod|modulo)\b",
    re.I,
)
_AMBIGUOUS = re.compile(
    r"""(?<![\d.])[1-9]\d{0,2}\.\d{3}(?!\d)  # 1.500 has thousands or decimals, by the language
    | (?:[/÷]|\\div)\x20[\d.,]+/\d           # 3 ÷ 1/4 divides by a fraction
    | ^\d+-\d+\x20=                          # 1-5 = 50 is about a range""",
    re.VERBOSE,
)
_HAS_WORDS = re.compile(r"=.*(?:[^\W\d_]|[$€£]\d)")
"""They may say that a result is rounded, leaves a remainder, or is in a larger unit."""
_UNITS = (60, 100, 1000)
_CONTEXT = 80
_SPELLINGS = {r"\\?\$|[€£,]|(?<![\d.,])0+(?=\d)": "", r"[×·x]|\\times|\\cdot": "*", r"÷|\\div": "/", "−": "-"}
_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_Step = tuple[Fraction, str, Fraction, Fraction]
"""One operation: its two numbers, with its sign between them, and its result."""


@dataclass(frozen=True)
class Sum:
    start: int
    end: int
    """The written result lies between these places in the text."""
    correction: str | None
    """The true result, or None if the written one is true."""
    left_end: int = 0
    working: str = ""
    """For a false sum of several operations, what to put at `left_end` so that they are done one at a time."""


def written_sums(text: str) -> Iterator[Sum]:
    for found in _SUM.finditer(text):
        before = text[max(0, found.start() - _CONTEXT) : found.start()].rpartition("\n")[2]
        after = text[found.end() : found.end() + _CONTEXT].partition("\n")[0]
        is_alone = _BEFORE.search(before) and _AFTER.match(after)
        if not is_alone or _WORD_BEFORE.search(before) or _WORD_AFTER.match(after) or _AMBIGUOUS.search(found[0]):
            continue
        left, written = found["left"], found["result"].replace(",", "")
        for pattern, plain in _SPELLINGS.items():
            left = re.sub(pattern, plain, left)
        steps: list[_Step] = []
        try:
            value = _value(ast.parse(left, mode="eval").body, steps)
        except SyntaxError, ZeroDivisionError:
            continue
        decimals, result = len(written.partition(".")[2]), Fraction(written)
        is_near = abs(value - result) < Fraction(1, 10**decimals)
        if value == result or (decimals and is_near):  # the last decimal may be rounded
            yield Sum(*found.span("result"), None)
        elif not (_HAS_WORDS.search(found[0] + after) and (is_near or any(value == result * n for n in _UNITS))):
            yield Sum(*found.span("result"), _spelled(value), found.end("left"), _working(steps))


def _value(node: Any, steps: list[_Step]) -> Fraction:
    """The operations are added to `steps`, in the order in which they are done."""
    if isinstance(node, ast.Constant):
        return Fraction(str(node.value))
    first, sign, second = _value(node.left, steps), _SIGNS[type(node.op)], _value(node.right, steps)
    steps.append((first, sign, second, result := _OPERATIONS[sign](first, second)))
    return result


def _working(steps: list[_Step]) -> str:
    """For `2 + 3 + 4`, this is `: 2 + 3 = 5; 5 + 4`. It is empty if a number on the way is negative or inexact."""
    if len(steps) == 1 or not all(n >= 0 and 10**6 % n.denominator == 0 for a, _, b, _ in steps for n in (a, b)):
        return ""
    sums = "; ".join(f"{_spelled(a)} {sign} {_spelled(b)} = {_spelled(result)}" for a, sign, b, result in steps)
    return ": " + sums.rpartition(" = ")[0]


def _spelled(value: Fraction) -> str:
    """Exactly, if six decimals are enough, and else with two decimals or two significant digits."""
    if 10**6 % value.denominator == 0:
        return f"{value:.6f}".rstrip("0").rstrip(".")
    return f"{value:.{max(2, 1 - math.floor(math.log10(abs(value))))}f}"
