"""Where a text states its final answer. What is found here never depends on the gold.

This runs in the caller's process with no time limit, so each search takes linear time or reads a bounded text.
"""

import re
from dataclasses import dataclass, replace

from cgpo_lightning.grading.quantities import DECIMAL
from cgpo_lightning.grading.spelling import normalised, trimmed

MAX_ANSWER = 2000  # characters
SENTENCE_END = re.compile(
    r"(?<![ap]\.m)(?<!^[A-Z])(?<! [A-Z])(?<!\b(?:St|Dr|Mr|Mt))[.!]\s|(?<=[ap]\.m)\.\s(?=[A-Z])|(?<=\?)\s|[。।\n]"
)
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).){1,5000})</answer>", re.DOTALL | re.I)
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*+\{| ([^\s${}]+))")
_MARKER = re.compile(
    # Four hashes are also a Markdown heading, which is no number and is not the last line.
    rf"(?<!#)####(?= ?\$?-?{DECIMAL}[ \t]*+\n|[^\n#]{{1,200}}\Z)|(?<=\n)A:(?= [^\n]{{1,40}}\Z)|答案(?:[是为]:?|:)"
    r"|(?<!wrong )(?<!incorrect )(?<!other )\b(?:answers?|(?:correct|right|best) (?:option|choice))"
    r"(?: (?:is|are|would be)\b\**+:?|\**+ ?:)|\bfinal answer\**+(?= ?\n)",
    re.I,
)
_REMARK = re.compile(  # a sentence about the answer, which gives none
    r"(?:\b(?:this|that|whether|if|why|hope|(?:check|verify|confirm|ensure|sure)\w*)(?: the| our| my)?(?: final)? "
    r"answer is [a-z]{2}|(?:check|verify) \w+ answer:"
    r"|answer is (?:indeed |also )?(?:not|found|obtained|calculated|derived|based|verified)\b)",
    re.I,
)
_PRAISE = re.compile(r"(?:indeed )?(?:correct|right|helpful|clear|reasonable|consistent|valid|confirmed)\b")
_DISPLAYED = re.compile(r"\$\$[^$]+\$\$|\\\[.+?\\\]", re.DOTALL)
_MORE_OPTIONS = re.compile(rf"(?:\.?\n(?:[-*] )?(?:{DECIMAL}|\(?[A-J](?:[.)].{{0,40}})?)$)*", re.MULTILINE)
_CORRECTION = re.compile(r"(?:^|[.,!?…\n]|\bno|\bbut) ?(?:wait|actually|correction|I meant?|on second thought)\b", re.I)
_CONCLUSION = re.compile(r"\b(?:so|therefore|thus|hence|final(?:ly)?)\b|.{60}", re.I | re.DOTALL)
_TAKEN_BACK = re.compile(
    r"\b(?:(?:could|might|may|can) (?:also|(?:just as |equally )?well|equally) be|(?:but|though) it (?:could|might|may)"
    r"|or (?:maybe|perhaps|possibly|is it|it)|(?:that|this|which)(?: is|'s| was) (?:wrong|incorrect|not right)"
    r"|(?:do not|don't) know|(?:cannot|can't) (?:tell|decide|say))\b|(?:^|[.\n]) ?\W{0,3}or |\\boxed\{[^}]*\Z",
    re.I,
)


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    """What stands where the answer should be: a box's content, a marked sentence, or else the whole response."""
    marked: bool = False
    boxed: bool = False


_NONE = Answer("")
Mark = tuple[int, int, Answer]
"""An answer, with where it starts and ends."""


def find_answers(text: str) -> list[Answer]:
    """All that a text offers as final: in <answer> tags, or else in boxes, or else after `####` or "answer is"."""
    text = normalised(text).strip()
    marks = _tags(text) or _boxes(text) or _statements(text)
    if not marks:
        text = _CORRECTION.split(text)[-1].lstrip(",:! ")
        return [] if _TAKEN_BACK.search(SENTENCE_END.split(text[-MAX_ANSWER:])[-1]) else [Answer(trimmed(text))]
    start, end, last = marks.pop()
    rest, offered = text[end:][:MAX_ANSWER], [last]
    if _CORRECTION.search(rest):
        return find_answers(rest)
    if _TAKEN_BACK.search(rest):
        return []
    for earlier_start, earlier_end, earlier in reversed(marks):
        between = text[earlier_end:start]
        if not _TAKEN_BACK.search(between) and (_CORRECTION.search(between) or _CONCLUSION.search(between)):
            break
        offered.insert(0, earlier)
        start = earlier_start
    restated = [a for *_, a in _statements(rest) if re.search(r"\d|^\S+$", a.text) and not _PRAISE.match(a.text)]
    return list(dict.fromkeys(offered + restated))


def marks_an_answer(text: str) -> bool:
    """Whether the text boxes or announces its answer, and does not end inside it."""
    ended = any(end < len(text) for _, end, _ in _statements(text + " ")[-1:])
    return bool(_tags(text) or _boxes(text) or ended)


def _tags(text: str) -> list[Mark]:
    tags = list(_TAGGED.finditer(text))[-50:]
    return [(*tag.span(), replace(answer, marked=True)) for tag in tags for answer in find_answers(tag[1]) or [_NONE]]


def _boxes(text: str) -> list[Mark]:
    marks, end = list[Mark](), 0
    while box := _BOX.search(text, end):
        end, depth = box.end(), int(not box[1])
        while depth and (brace := re.compile(r"\\.|[{}]").search(text, end)):
            end, depth = brace.end(), depth + {"{": 1, "}": -1}.get(brace[0], 0)
        if depth:  # cut off inside a box, whose first digits are no answer
            return [(box.start(), len(text), _NONE)]
        if content := trimmed(box[1] or text[box.end() : end - 1]):  # models echo the empty box of the prompt
            marks.append((box.start(), end, Answer(content, True, True)))
    return marks


def _statements(text: str) -> list[Mark]:
    marks = list[Mark]()
    for marker in list(_MARKER.finditer(text))[-50:]:
        after = text[marker.end() :][:MAX_ANSWER]
        rest = after.lstrip("* \t\n")
        said = displayed[0] if (displayed := _DISPLAYED.match(rest)) else SENTENCE_END.split(rest, maxsplit=1)[0]
        said = rest if said.endswith(":") else said + "".join(_MORE_OPTIONS.findall(rest[len(said) :])[:1])
        around = text[: marker.start()][-30:].rpartition("\n")[2] + marker[0] + after[:20]
        if not _REMARK.search(around) and not (_PRAISE.match(said) and (marks or re.search(r"\d", said))):
            end = marker.end() + len(after) - len(rest) + len(said)
            marks.append((marker.start(), end, Answer(trimmed(said), True)))
    return marks
