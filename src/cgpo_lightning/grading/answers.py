"""The second rule of grading: where a text states its final answer.

This runs in the caller's process with no time limit, so each search takes linear time or reads a bounded text.
"""

import re
from dataclasses import dataclass

from cgpo_lightning.grading.quantities import DECIMAL, SCALES, read_quantity
from cgpo_lightning.grading.spelling import normalised, trimmed, without_text

MAX_ANSWER_CHARACTERS = 1000

_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).){1,5000})</answer>", re.DOTALL | re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*+\{| ([^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]")
_BOX_JOINER = re.compile(r"(?:[\s$,;&]|\\[()\\]|\\text\{[\sa-z,]{0,9}\}|and|or|\\?[a-z]{1,6}(?:_\{?\d\}?)?\s?=)*+")
_MARKER = re.compile(
    # Four hashes are also a Markdown heading, which is no number and is not the last line.
    rf"(?<!#)####(?= ?\$?-?{DECIMAL}[ \t]*+\n|[^\n#]{{1,200}}\Z)"
    r"|\b(?:answers?|(?:correct|right|best) (?:option|choice))(?: (?:is|are|would be)\b\**+:?|\**+ ?:)"
    r"|\bfinal answer\**+(?= ?\n)"
    r"|答案(?:[是为]:?|:)",
    re.IGNORECASE,
)
_REMARK_BEFORE = re.compile(
    r"\b(?:this|that|whether|if|why|hope|(?:check|verify|confirm|ensure|sure)\w*(?: that)?)"
    r"(?: the| our| my)?(?: final)? \Z",
    re.I,
)
_REMARK = re.compile(
    r"(?:indeed |also |therefore )?"
    r"(?:not|(?:in)?correct|right|wrong|helpful|useful|clear|reasonable|consistent|valid|verified|confirmed"
    r"|found|obtained|calculated|derived|based)\b",
    re.I,
)
_SENTENCE_END = re.compile(
    r"(?<![ap]\.m)(?<!^[A-Z])(?<! [A-Z])(?<!\b(?:St|Dr|Mr|Mt))[.!]\s|(?<=[ap]\.m)\.\s(?=[A-Z])|[。\n]"
)
_DISPLAYED = re.compile(r"\$\$[^$]+\$\$|\\\[.+?\\\]", re.DOTALL)
_WITH_WORKING = re.compile(
    rf"(\$?-?{DECIMAL}) \(\$?[0-9.,]{{1,40}}(?: ?(?:[-+*/x=]|\\times) {{0,2}}\$?[0-9.,]{{1,40}}){{1,20}}\)"
)
_CLOSING_NUMBER = re.compile(rf"(?:= ?|: |[a-zA-Z]{{2}} (?<!not )(?<!than )(?<!of ))\$?(-?{DECIMAL})\.?\Z")
_PROSE = re.compile(
    r"(?<!\\)\$|[a-zA-Z]: |\\[(\[]|\*\*|"
    r"(?:^|\s)(?!(?:and|sin|cos|tan|log|mod)\b)(?:[a-zA-Z]{3,}|is|[sS]o|as)(?:[\s,:]|$)|[\u4e00-\u9fff]"
)

_GROUP = r"\{(?:[^{}]|\{[^{}]{0,99}\}){0,99}\}"
_ATOM = (
    rf"(?:(?:\\?\$)?{DECIMAL}(?:[eE][-+]?\d+)?|\\(?!text|times|cdot)[a-zA-Z]+(?:{_GROUP}){{0,2}}"
    rf"|(?<![a-z]{{2}})\^(?:{_GROUP}|\\circ|\w)|(?<![a-zA-Z'’])[a-z](?![a-zA-Z'’.]\w|[a-zA-Z]))"
)
_VALUE = re.compile(
    rf"""\$\$(?P<a>[^$]+)\$\$ | \\\[(?P<b>.+?)\\\] | \\\((?P<c>.+?)\\\) | (?<!\\)\$(?P<d>[^$\s](?:[^$]*[^$\s])?)\$(?!\d)
    | (?:(?<![\w)])-)?(?:\d+\ (?=\d+/\d))?{_ATOM}
      (?:(?:\ ?(?:[-+*/]|\\times|\\cdot)\ {{0,2}}|:(?=\d)|\ (?=\\pi|\\sqrt)|){_ATOM})*+
      (?:\ (?:{"|".join(SCALES)})\b)*(?:\ ?\\?%|\ ?[aApP]\.?[mM]\b\.?)?""",
    re.VERBOSE | re.DOTALL,
)
_CIRCUMSTANCE = re.compile(
    r"\b(?:after|in|over|within|during|per|across|among|from|for|out of|at|on)(?: the| all| each)? \**\Z", re.I
)
_REASON = re.compile(r"\b(?:because|since|which|as|given|when)\b|\(", re.IGNORECASE)
_AFTERTHOUGHT = re.compile(rf"{_REASON.pattern}|\b(?:so|with|if|where)\b", re.IGNORECASE)
_DENIED = re.compile(r"(?:\bnot|n't|instead of|rather than|(?:^|\bis )(?:less|more|greater) than) \**\Z")
_OF_OTHERS = re.compile(r"\b(?:wrong|incorrect|other) \Z", re.IGNORECASE)
_UNIT_AFTER = re.compile(r" (?!in\b)(?:square |cubic )?[a-zA-Z]+(?:\^\{?[23]\}?)?(?:(?:/| per )[a-z]+)?")


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    """What stands where the answer should be: a box's content, a marked sentence, or else the whole response."""
    marked: bool = False
    boxed: bool = False

    @property
    def is_prose(self) -> bool:
        return (
            not self.boxed
            and bool("\n" in self.text or _PROSE.search(without_text(self.text)))
            and not read_quantity(self.text)
        )

    def formula(self) -> str:
        """The number or formula that it states. In prose with no marker, that is the last one."""
        if worked := _WITH_WORKING.fullmatch(self.text):  # "18 (9 x 2)" is no product
            return worked[1]
        if not self.is_prose and len(self.text) <= MAX_ANSWER_CHARACTERS:
            return self.text
        if not self.marked and (closing := _CLOSING_NUMBER.search(self.text[-100:])):
            return closing[1]
        text = self.text[-MAX_ANSWER_CHARACTERS:]
        values = _values(text)
        if self.marked and len(values) > 1:
            values = _stated(text, values)
        return ", ".join(_content(value) for value in (values if self.marked else values[-1:]))


def find_answer(text: str) -> Answer:
    """Within any <answer> tags: the last box, or else what follows the last `####` or "answer is"."""
    text = normalised(text)
    if tagged := _TAGGED.findall(text):
        inside = find_answer(tagged[-1].strip())
        return Answer(inside.text, True, inside.boxed)
    if (boxed := last_box(text)) is not None:
        return Answer(trimmed(boxed), True, True)
    for marker in reversed(list(_MARKER.finditer(text))[-50:]):
        rest = text[marker.end() :][: 2 * MAX_ANSWER_CHARACTERS].lstrip("* \t\n")
        statement = displayed[0] if (displayed := _DISPLAYED.match(rest)) else _SENTENCE_END.split(rest, maxsplit=1)[0]
        is_remark = marker[0].rstrip("*")[-1] not in ":#" and (
            _REMARK.match(statement)
            or (_REMARK_BEFORE.search(text[: marker.start()][-40:]) and statement[:2].isalpha())
        )
        if not is_remark and not _OF_OTHERS.search(text[: marker.start()][-12:]):
            return Answer(trimmed(rest if statement.endswith(":") else statement), True)
    return Answer(trimmed(text))


def marks_an_answer(text: str) -> bool:
    """Whether the text boxes or announces its answer, and does not end inside it."""
    markers = list(_MARKER.finditer(text))
    ended = markers and re.search(r"[.。]\s|[。\n]", text[markers[-1].end() :].lstrip("* \t\n") + " ")
    return bool(last_box(text) or _TAGGED.search(text) or ended)


def _values(text: str) -> list[re.Match[str]]:
    """The numbers and formulas in prose. Dollar signs around words are prices, and a lone letter is a word."""
    found: list[re.Match[str]] = []
    start = 0
    while value := _VALUE.search(text, start):
        if value["d"] and _PROSE.search(without_text(value["d"])):
            start = value.start() + 1
            continue
        is_unit = re.fullmatch(r"[a-z]\^\{?[23]\}?", value[0]) or text[: value.start()][-2:].endswith(("^", "^{"))
        is_value = value.lastgroup or (re.search(r"[\d\\]", value[0]) and not (is_unit and found))
        if is_value and not _DENIED.search(text[: value.start()][-20:]):
            found.append(value)
        start = value.end()
    return found


def _stated(text: str, values: list[re.Match[str]]) -> list[re.Match[str]]:
    """Which of a marked sentence's values is its answer: the bold one, or else the last that is no circumstance."""
    leads = not text[: values[0].start()].strip("*$ ")
    reason = (_AFTERTHOUGHT if leads else _REASON).search(text, values[0].end())
    bold = [v for v in values if text.count("**", 0, v.start()) % 2]
    values = bold or [value for value in values if not reason or value.start() < reason.start()]
    values = [value for value in values if not _CIRCUMSTANCE.search(text[: value.start()])] or values
    if len(values) > 1 and re.search(r"\bor\b|^\W*and\b", text[values[-2].end() : values[-1].start()]):
        return values  # several answers, of which one alone is not the answer
    return values[-1:]


def _content(value: re.Match[str]) -> str:
    """With the unit that follows it, if that is a known one."""
    text = (value[value.lastgroup] if value.lastgroup else value[0]).strip()
    unit = _UNIT_AFTER.match(value.string, value.end())
    measured = unit and read_quantity(text + unit[0])
    return text + unit[0] if unit and measured and measured.measures else text


def last_box(text: str) -> str | None:
    """The last box's content. Boxes with only punctuation, "and", "or" or "x =" between them are one list."""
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
