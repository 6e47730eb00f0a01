"""One spelling for what people and models write in many ways."""

import re
import unicodedata
from typing import Any

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ", "0123456789+-n")
_SYMBOLS = str.maketrans("−–÷⁄", "--//") | str.maketrans(
    {"×": r"\times ", "·": r"\cdot ", "π": r"\pi ", "°": r"^\circ ", "∞": r"\infty ", "±": r"\pm "}
)
_SCALE_SIGNS = {"K": "thousand", "M": "million", "B": "billion", "万": r" \times 10^{4}", "亿": r" \times 10^{8}"}
_REWRITES: list[tuple[str, Any]] = [
    (r"√\s?(?:\(([^()]{1,99})\)|\{([^{}]{1,99})\}|(\d+(?:\.\d+)?|\w))", r"\\sqrt{\1\2\3}"),
    (r"\\(?:mathrm|text|mathit|operatorname)\{([ie])\}", r"\1"),  # constants, which must not pass for units
    (r"\\(?:left|right)\b\.?|\\displaystyle\b", ""),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3}(?!\d))", ","),
    (r"(?<!\\)\\(?:[ ,;:!]|q?quad\b)|~", " "),
    (r"(?<=\d) ?[x*] ?(?=10\^)", r" \\times "),
    (r"s(?<![\\a-z]s)(?:qrt\(([^()]{1,99})\)|quare root of (\d+(?:\.\d+)?))", r"\\sqrt{\1\2}"),
    (r"<<[^<>]{1,99}=[^<>]{1,40}>>", ""),  # GSM8K's calculator notes
    (r"(?<=[\da-z)])(?<![a-z]{2})(?:\*\*| \*\* )(-?\d+|[a-z]\b|\([^()]{1,99}\))", r"^{\1}"),
    (r"negative (?=\$?\d)", "-"),
    (r" and a half\b(?<=\d and a half)", " 1/2"),
    (r'"answer" ?: ?(?:"([^"\n]{1,999})"|([-\d.]+))', r"\nAnswer: \1\2\n"),
    (r"Thousand|Million|Billion|Trillion", lambda word: word[0].lower()),
    (r"(\$[\d.,]{1,30})([KMB])(?=\.?$|[.,]? [a-z]{2})", lambda price: f"{price[1]} {_SCALE_SIGNS[price[2]]}"),
    (r"(?<=\d)[万亿]", lambda sign: _SCALE_SIGNS[sign[0]]),
]
_PICTURE = re.compile(r"(?<=\S) [\u2600-\u27bf\U0001f300-\U0001faff]\ufe0f?")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|textit|mathrm|mathbf|mbox)\s?\{([^{}]*)\}")
_DELIMITED = re.compile(r"\$([^$]+)\$|\$\$([^$]+)\$\$|\\\(((?:(?!\\\)).)+)\\\)|\\\[(.+)\\\]", re.DOTALL)
_SEPARATOR = re.compile(r",? (?:and|or|then) |,(?!\d{3}\b)|[;\n]|[()\[\]{}]")
_UNIT = re.compile(
    r"(?<=[\d}])\s?\\(?:text|mathrm|mbox)\{\s?[a-zA-Z][a-zA-Z ./]*\}(?:\^\{?[23]\}?)?(?=\s?(?:,|$))|\^\{?\\circ\}?"
)


def normalised(text: str) -> str:
    """Unicode's signs become LaTeX's, and spacing commands become spaces."""
    if not text.isascii():
        text = _PICTURE.sub("", text)
        text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ]+", lambda raised: f"^{{{raised[0].translate(_SUPERSCRIPTS)}}}", text)
        text = unicodedata.normalize("NFKC", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)).translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


def trimmed(text: str) -> str:
    """Without emphasis, a full stop, or the delimiters of a formula."""
    text = text.strip("*` \t\n").removesuffix("。").removeprefix("\\approx").removeprefix("≈").lstrip()
    text = f"$-{text[2:]}" if text.startswith("-$") and text.count("$") == 1 else text
    text = text.removesuffix(".").strip("* ")
    delimited = _DELIMITED.fullmatch(text)
    return (next(filter(None, delimited.groups())) if delimited else text).strip()


def without_text_commands(text: str) -> str:
    return " ".join(_TEXT_COMMAND.sub(r" \1 ", text).split())


def without_text(text: str) -> str:
    return _TEXT_COMMAND.sub("", text)


def words(text: str) -> str:
    """For comparing labels: with no case, no marks around its words, and no leading article."""
    plain = re.sub(r"_|(?<=[^\W\d])-", " ", without_text_commands(text).casefold().replace("’", "'"))
    found = [word.strip("\"'“”‘’`.,;:!()*。") for word in plain.split()]
    return " ".join(filter(None, found[len(found) > 1 and found[0] in ("a", "an", "the") :]))


def compact(text: str) -> str:
    """For comparing spellings: with no spaces, and with one way to write a fraction, a product and an index."""
    text = re.sub(r"\\frac\{(\w+)\}\{(\w+)\}", r"\1/\2", without_text_commands(text))
    text = re.sub(r"\\times|\\cdot", "*", re.sub(r"(?<=[_^])\{(\w+)\}", r"\1", text))
    return re.sub(r"[$`]|(?<!\d) | (?!\d)", "", text)


def for_algebra(formula: str) -> str:
    """As math-verify reads it: in a box, with LaTeX's functions and no unit."""
    if re.fullmatch(r"[-\d.]+[eE][-+]?\d{1,3}", formula):
        formula = re.sub(r"[eE](.+)", r" \\times 10^{\1}", formula)
    formula = re.sub(
        r"(?<![\\a-z])(exp|sin|cos|tan|log|ln|pi)\b", r"\\\1", re.sub(r"\\text\{\s?(?:and|or)\s?\}", ",", formula)
    )
    return f"\\boxed{{{_UNIT.sub('', formula)}}}"


def list_items(text: str, *, enclosed: bool = False) -> list[str]:
    """Split outside brackets. A pair in brackets is an interval or a point, unless the list may be `enclosed`."""
    text = re.sub(r"\\text\{\s?(and|or)\s?\}", r" \1 ", text)
    inner = re.fullmatch(r"(?:\[|\(|\\?\{)([^()\[\]]+?)(?:\]|\)|\\?\})", text)
    if inner and (enclosed or (inner[1].count(",") > 1 and text[0] in "([")):
        text = inner[1]
    if re.fullmatch(r"-?[\d.]+(?:\s+-?[\d.]+)+", text) and not re.fullmatch(r"\d{1,3}(?: \d{3})*? 0\d\d", text):
        return text.split()
    items, start, depth = [], 0, 0
    for mark in _SEPARATOR.finditer(text):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if not depth and mark[0] not in ")]}":
            items.append(text[start : mark.start()])
            start = mark.end()
    return [trimmed(item) for item in (*items, text[start:]) if item.strip()]
