"""Find the final answer in a text, and settle the comparisons that need no algebra.

This runs in the caller's process with no time limit, so every search here takes linear time.
"""

import re
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache

ROUNDING_MARGIN = Decimal("1e-5")  # math-verify rounds to 6 places, so it decides between closer numbers
MAX_ANSWER_CHARACTERS = 1000

_NUMBER = r"-?(?:[1-9][0-9]{0,2}(?:,[0-9]{3}){1,9}|[0-9]{1,30})(?:\.[0-9]{1,30})?"
_PLAIN_NUMBER = re.compile(rf"(?:\\?\$|[€£¥])?({_NUMBER})")
_SPACED_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}(?:\s[0-9]{3})+(?:\.[0-9]+)?")
_WITH_WORKING = re.compile(rf"(\$?{_NUMBER}) \(\$?[0-9.,]{{1,40}}(?: ?[-+*/x×÷=] ?\$?[0-9.,]{{1,40}}){{1,20}}\)")
_CLOSING_NUMBER = re.compile(rf"(?:= ?|[:a-zA-Z] )\$?({_NUMBER})\.?\Z")
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*+\{| ([^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]")
_BOX_JOINER = re.compile(r"(?:[\s$,]|\\[()]|and|or)*+")
_MARKER = re.compile(
    # Four hashes are also a Markdown heading, which is no number and is not the last line.
    rf"(?<!#)####(?= ?\$?{_NUMBER}[ \t]*+\n|[^\n#]{{1,200}}\Z)"
    r"|\banswer(?: is\b\**+:?|\**+:)|答案(?:[是为][:：]?|[:：])",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"\.\s|[。\n]")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mbox)\{([^{}]*)\}")
_DELIMITED = re.compile(r"\$([^$]+)\$|\$\$([^$]+)\$\$|\\\(((?:(?!\\\)).)+)\\\)|\\\[(.+)\\\]")
_PROSE = re.compile(r"(?<!\\)\$|\\[(\[]|(?:^|\s)(?!and\s)(?:[a-zA-Z]{3,}|is|so)(?:[\s,]|$)|[\u4e00-\u9fff]")
_LIST_WORD = re.compile(r",? (?:and|or) (?![^{}]{0,50}\})")  # outside braces, where math-verify would read letters
_WORDS = re.compile(r"[^\W\d_]{3,}(?:[ '-][^\W\d_]+)*|[\u4e00-\u9fff]+|no", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    """The answer without its decoration."""
    source: str
    """What math-verify reads: a box, or prose in which it finds the answer itself."""
    number: Decimal | None = None


def find_answer(text: str) -> Answer:
    """The last box; else what follows the last `####` or "answer is"; else the last number or formula."""
    if (boxed := _last_box(text)) is not None:
        return _formula(_trim(boxed))
    if markers := list(_MARKER.finditer(text)):
        rest = text[markers[-1].end() :].lstrip("* \t\n")
        return _stated(_SENTENCE_END.split(rest, maxsplit=1)[0], prose=f"The answer is {rest}")
    if closing := _CLOSING_NUMBER.search(text[-100:]):
        return _formula(closing[1])
    return _stated(text, prose=text)


def marks_an_answer(text: str) -> bool:
    """Whether the text boxes or announces its answer, and does not end inside it."""
    markers = list(_MARKER.finditer(text))
    return bool(_last_box(text) or (markers and _SENTENCE_END.search(text[markers[-1].end() :].lstrip("* \t\n") + " ")))


@lru_cache(maxsize=4096)
def read_gold_answer(text: str) -> Answer:
    """A gold answer is a worked solution that marks its answer, or else the answer and nothing more."""
    text = text.strip()
    return find_answer(text) if _BOX.search(text) or _MARKER.search(text) else _stated(text, prose=text)


def quick_verdict(gold: Answer, given: Answer) -> bool | None:
    """Whether the answers are equal, or None if it takes math-verify to tell."""
    if gold.number is not None and given.number is not None:
        gap = abs(gold.number - given.number)
        return None if 0 < gap < ROUNDING_MARGIN else gap == 0
    if _WORDS.fullmatch(words := _words(gold.text)):
        return words == _words(given.text)  # as algebra, a word would equal all its anagrams
    return True if gold.text and gold.text == given.text else None


def _stated(statement: str, *, prose: str) -> Answer:
    text = _trim(statement)
    if worked := _WITH_WORKING.fullmatch(text):  # "18 (9 x 2)" is no product
        return _formula(worked[1])
    is_formula = 0 < len(text) <= MAX_ANSWER_CHARACTERS and "\n" not in text and not _is_prose(text)
    return _formula(text) if is_formula or _PLAIN_NUMBER.fullmatch(text) else Answer(text, prose)


def _formula(text: str) -> Answer:
    if _SPACED_THOUSANDS.fullmatch(text):
        text = "".join(text.split())
    if plain := _PLAIN_NUMBER.fullmatch(text):
        number = Decimal(plain[1].replace(",", ""))
        return Answer(text, f"\\boxed{{{number:f}}}", number)
    return Answer(text, f"\\boxed{{{_LIST_WORD.sub(', ', text)}}}")


def _trim(text: str) -> str:
    text = text.strip("* \t\n").removesuffix("。").replace("\u2212", "-")
    text = f"$-{text[2:]}" if text.startswith("-$") else text
    text = (text if text.endswith("\\right.") else text.removesuffix(".")).strip("* ")
    delimited = _DELIMITED.fullmatch(text)
    return next(filter(None, delimited.groups())).strip() if delimited else text


def _is_prose(text: str) -> bool:
    return bool(_PROSE.search(_TEXT_COMMAND.sub("", text)))


def _words(text: str) -> str:
    return " ".join(_TEXT_COMMAND.sub(r"\1", text).strip("\"'“” ").casefold().split())


def _last_box(text: str) -> str | None:
    """The last box's content. Boxes joined only by a comma, "and" or "or" are one answer: a list."""
    contents: list[str] = []
    end = 0
    while box := _BOX.search(text, end):
        joined = _BOX_JOINER.fullmatch(text, end, box.start())
        if box[1]:
            content, end = box[1], box.end()
        elif (closing := _closing_brace(text, box.end())) is not None:
            content, end = text[box.end() : closing].strip(), closing + 1
        else:  # cut off inside a box, whose first digits are no answer
            return ", ".join(dict.fromkeys(contents))
        if content:  # models echo the empty box of the prompt
            contents = contents if joined else []
            contents.append(content)
    return ", ".join(dict.fromkeys(contents)) or None


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None
