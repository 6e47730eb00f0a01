"""The first rule of grading: one spelling for what people and models write in many ways."""

import re
import unicodedata

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ", "0123456789+-n")
_SYMBOLS = str.maketrans(
    {
        "−": "-",
        "–": "-",
        "×": r"\times ",
        "·": r"\cdot ",
        "÷": "/",
        "⁄": "/",
        "π": r"\pi ",
        "°": r"^\circ ",
        "∞": r"\infty ",
    }
)
_REWRITES = [
    (r"√\s?(?:\(([^()]{1,99})\)|\{([^{}]{1,99})\}|(\d+(?:\.\d+)?|\w))", r"\\sqrt{\1\2\3}"),
    (r"\\(?:mathrm|text|mathit|operatorname)\{([ie])\}", r"\1"),  # constants, which must not pass for units
    (r"\\[dt]frac", r"\\frac"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3}(?!\d))", ","),
    (r"(?<!\\)\\(?:[ ,;:!]|q?quad\b)|~", " "),
    (r"(?<=\d) ?[x*] ?(?=10\^)", r" \\times "),
    (r"s(?<![\\a-z]s)(?:qrt\(([^()]{1,99})\)|quare root of (\d+(?:\.\d+)?))", r"\\sqrt{\1\2}"),
    (r"negative (?=\$?\d)", "-"),
    (r" and a half\b(?<=\d and a half)", " 1/2"),
    (r'"answer" ?: ?(?:"([^"\n]{1,999})"|([-\d.]+))', r"\nAnswer: \1\2\n"),
]
_SCALE_WORD = re.compile(
    r"Thousand|Million|Billion|Trillion|(\$[\d.,]{1,30})([KMB])(?=\.?$|[.,]? [a-z]{2})|(\d)([万亿])"
)
_SCALE_SIGNS = {"k": "thousand", "m": "million", "b": "billion", "万": r"\times 10^{4}", "亿": r"\times 10^{8}"}
_PICTURE = re.compile(r"(?<=\S) [\u2600-\u27bf\U0001f300-\U0001faff]\ufe0f?")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|textit|mathrm|mathbf|mbox)\s?\{([^{}]*)\}")
_DELIMITED = re.compile(r"\$([^$]+)\$|\$\$([^$]+)\$\$|\\\(((?:(?!\\\)).)+)\\\)|\\\[(.+)\\\]", re.DOTALL)
_PIECE = re.compile(r"(?<!\\)\$([^$]{1,200})\$(?=\s?(?:[,;]|and\b|or\b|$))")


def normalised(text: str) -> str:
    """Unicode's signs become LaTeX's, and spacing commands become spaces."""
    if not text.isascii():
        text = _PICTURE.sub("", text)
        text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ]+", lambda raised: f"^{{{raised[0].translate(_SUPERSCRIPTS)}}}", text)
        text = unicodedata.normalize("NFKC", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)).translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return _SCALE_WORD.sub(_scale, text)


def _scale(found: re.Match[str]) -> str:
    sign = found[2] or found[4]
    return f"{found[1] or found[3]} {_SCALE_SIGNS[sign.lower()]}" if sign else found[0].lower()


def trimmed(text: str) -> str:
    """Without emphasis, a full stop, or the delimiters of a formula or of each formula in a list."""
    text = text.strip("*` \t\n").removesuffix("。").removeprefix("\\approx").removeprefix("≈").lstrip()
    text = f"$-{text[2:]}" if text.startswith("-$") and text.count("$") == 1 else text
    text = (text if text.endswith("\\right.") else text.removesuffix(".")).strip("* ")
    delimited = _DELIMITED.fullmatch(text)
    return (next(filter(None, delimited.groups())) if delimited else _PIECE.sub(r"\1", text)).strip()


def without_text_commands(text: str) -> str:
    return " ".join(_TEXT_COMMAND.sub(r" \1 ", text).split())


def without_text(text: str) -> str:
    return _TEXT_COMMAND.sub("", text)


def words(text: str) -> str:
    """For comparing text: with no case, no marks around its words, and no leading article."""
    found = [
        word.strip("\"'“”‘’.,;:!?()*_。") for word in without_text_commands(text).casefold().replace("’", "'").split()
    ]
    return " ".join(filter(None, found[len(found) > 1 and found[0] in ("a", "an", "the") :]))
