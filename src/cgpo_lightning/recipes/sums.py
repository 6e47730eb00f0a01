"""The sums that a response writes out, such as `3 * (4 + 5) = 27`, and whether each is true.

Only a sum that can be read in one way counts. One with units or variables, or inside a longer formula, is passed over.
"""

import ast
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
_BEGUN_EARLIER = re.compile(
    r"""(?:\S\x20*[-*]|[-−](?!\x20)|[\d+/×÷·−^%√)}\]|!]
    |\b(?:x|of|by|times|cdot|div|plus|minus|twice|half|sqrt|log|ln|sin|cos|tan|mod))\x20*\Z""",
    re.VERBOSE | re.IGNORECASE,
)
_GOES_ON = re.compile(
    rf"""\w|[.,:]\d|\x20?(?:{_OPERATOR}\x20?[\d($\\]|[\d%^!√π]|\(\d|\\(?:%|frac|sqrt|pi|p?mod))
    |[\x20,(]{{1,2}}(?:with\x20)?(?:a\x20)?(?:r\d*|rem|remainder|mod|modulo|percent|cents|thousand|[mb]illion)\b""",
    re.VERBOSE | re.IGNORECASE,
)
_THOUSANDS_OR_DECIMALS = re.compile(r"(?<![\d.])[1-9]\d{0,2}\.\d{3}(?!\d)")  # 1.500 is either, by the language
_SPELLINGS = {r"\\?\$|[€£,]|(?<![\d.,])0+(?=\d)": "", r"[×·x]|\\times|\\cdot": "*", r"÷|\\div": "/", "−": "-"}
_OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


@dataclass(frozen=True)
class Sum:
    start: int
    end: int
    """The written result lies between these places in the text."""
    correction: str | None
    """The true result, or None if the written one is true."""


def written_sums(text: str) -> Iterator[Sum]:
    for found in _SUM.finditer(text):
        if _BEGUN_EARLIER.search(text, max(0, found.start() - 12), found.start()) or _GOES_ON.match(text, found.end()):
            continue
        if _THOUSANDS_OR_DECIMALS.search(found[0]):
            continue
        left, written = found["left"], found["result"].replace(",", "")
        for pattern, plain in _SPELLINGS.items():
            left = re.sub(pattern, plain, left)
        try:
            value = _value(ast.parse(left, mode="eval").body)
        except SyntaxError, ZeroDivisionError:
            continue
        decimals, error = len(written.partition(".")[2]), abs(value - Fraction(written))
        is_true = error < Fraction(1, 10**decimals) if decimals else not error  # the last decimal may be rounded
        yield Sum(*found.span("result"), None if is_true else _spelled(value))


def _value(node: Any) -> Fraction:
    if isinstance(node, ast.Constant):
        return Fraction(str(node.value))
    return _OPERATIONS[type(node.op)](_value(node.left), _value(node.right))


def _spelled(value: Fraction) -> str:
    """Exactly, if six decimals are enough, and else with two."""
    return f"{value:.6f}".rstrip("0").rstrip(".") if 10**6 % value.denominator == 0 else f"{value:.2f}"
