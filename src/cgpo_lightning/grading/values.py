"""Which numbers or formulas a sentence gives as its result. If it leaves several open, all of them count."""

import re

from cgpo_lightning.grading.answers import MAX_ANSWER, SENTENCE_END, Answer
from cgpo_lightning.grading.quantities import DECIMAL, SCALES, read_quantity
from cgpo_lightning.grading.spelling import without_text

REASON = re.compile(r"\b(?:because|since|as|given|when|if|while|whereas)\b", re.I)
_PROSE = re.compile(
    r"(?<!\\)\$|[a-zA-Z]: |\\[(\[]|\*\*|\n|[^\x00-\u036f]{2}|[\u4e00-\u9fff]|^[\d.,]+ \([\d$.,]+ ?[-+*/x\\].*\)$|"
    r"(?:^|\s)(?!(?:and|sin|cos|tan|log|mod)\b)(?:[a-zA-Z]{3,}|is|[sS]o|as|or)(?:[\s,:]|$)"
)
_GROUP = r"\{(?:[^{}]|\{[^{}]{0,99}\}){0,99}\}"
_ATOM = (
    rf"(?:(?:\\?\$)?{DECIMAL}(?:[eE][-+]?\d+)?|\\(?!text|times|cdot|approx)[a-zA-Z]+(?:{_GROUP}){{0,2}}"
    rf"|(?<![a-z]{{2}})\^(?:{_GROUP}|\\circ|\w)|(?<![a-zA-Z'’])[a-z](?![a-zA-Z'’.]\w|[a-zA-Z])"
    r"|\([-+*/^{}\d.a-z]{1,9}(?:\ ?[-+*/,]\ ?[-^{}\d.a-z]{1,9}){1,9}\)(?<![a-z]{2}\)))"
)
_VALUE = re.compile(
    rf"""\$\$(?P<a>[^$]+)\$\$ | \\\[(?P<b>.+?)\\\] | \\\((?P<c>.+?)\\\) | (?<!\\)\$(?P<d>[^$\s](?:[^$]*[^$\s])?)\$(?!\d)
    | (?:(?<![\w)])-)?(?:\d+\ (?=\d+/\d))?{_ATOM}
      (?:(?:\ ?(?:[-+*/]|\\times|\\cdot)\ {{0,2}}|:(?=\d)|(?<=\d),(?=\d)|\ (?=\\pi|\\sqrt)|\ x\ (?=\$?\d)|){_ATOM})*+
      (?:\ (?:{"|".join(SCALES)})\b)*(?:\ ?\\?%|\ ?[aApP]\.?[mM]\b\.?)?""",
    re.VERBOSE | re.DOTALL,
)
_UNIT_AFTER = re.compile(r" (?!in\b)(?:square |cubic )?[a-zA-Z]+(?:\^\{?[23]\}?)?(?:(?:/| per )[a-z]+)?")
_NOT_STATED = re.compile(
    r"(?:(?:not|n't|never)(?: be| equal(?: to)?)?|instead of|than|[<>≤≥≠]|is (?:over|under)) \**\Z"
)
_ASIDE = re.compile(rf"{REASON.pattern}(?:(?!, | so | then ).)*\Z", re.I)
_AFTERTHOUGHT = re.compile(rf"{REASON.pattern}|\b(?:so|with|where|which)\b", re.I)
_RESULT = re.compile(r"(?:[=≈:]|\b(?:is|are|was|be|gives?|equals?|get|total of|so|leaving))\D{0,14}\Z", re.I)
_CIRCUMSTANCE = re.compile(
    r"\b(?:after(?: \w+ing)?|in|over|within|during|per|across|among|from|for|(?<!total )of|at|on|all|the)"
    r"(?: the| each| his| her| their)? \**\Z",
    re.I,
)
_LISTED = re.compile(r"\W*(?:and|to|und|et)?\W*|.*\b(?:or|maybe|perhaps|possibly|oder|ou)\b.*", re.DOTALL)
_OPEN_END = re.compile(
    r"\?\W*$|\bor (?:more|less|fewer|so)\b|\d\W* is (?:not (?:the|it|right|correct)|wrong|incorrect)\b"
)


def is_prose(answer: Answer) -> bool:
    return not answer.boxed and bool(_PROSE.search(without_text(answer.text))) and not read_quantity(answer.text)


def stated_values(answer: Answer, question: str = "") -> list[str]:
    """In prose, those of the closing sentence. A remark with no value may follow it, but no question."""
    if not is_prose(answer):
        return [answer.text[:MAX_ANSWER]]
    sentences = [text.strip() for text in SENTENCE_END.split(answer.text[-MAX_ANSWER:]) if text.strip()]
    while sentences and not re.search(r"\d|\\[a-z]|\$.+\$", sentences[-1]):
        sentences.pop()
    if not sentences or _OPEN_END.search(last := sentences.pop()) or (len(last.split()) > 3 and last in question):
        return []
    guesses = r"[-* ]*[\d.]+|.*\b(?:could|might|maybe|perhaps)\b.*"
    if sentences and re.fullmatch(guesses, sentences[-1], re.I) and re.fullmatch(guesses, last, re.I):
        last = f"{sentences[-1]} or {last}"
    return [_content(value) for value in _results(last, _values(last), answer.marked, question)]


def _values(text: str) -> list[re.Match[str]]:
    """The numbers and formulas in prose. Dollar signs around words are prices, and a lone letter is a word."""
    found, start = list[re.Match[str]](), 0
    while value := _VALUE.search(text, start):
        if value["d"] and _PROSE.search(without_text(value["d"])):
            start = value.start() + 1
            continue
        before, start = text[: value.start()][-20:], value.end()
        is_unit = re.fullmatch(r"[a-z]\^\{?[23]\}?", value[0]) or before.endswith(("^", "^{"))
        is_value = value.lastgroup or (re.search(r"[\d\\]", value[0]) and not (is_unit and found))
        if is_value and not _NOT_STATED.search(before):
            found.append(value)
    return found


def _results(text: str, values: list[re.Match[str]], marked: bool, question: str) -> list[re.Match[str]]:
    """Set aside reasons, working, circumstances and numbers that lead up from the question."""
    if len(values) < 2 or re.search(r"\b(?:or|maybe|perhaps|possibly)\b", text[values[-2].end() : values[-1].start()]):
        return values
    leads = marked and not text[: values[0].start()].strip("*$ ")
    values = [v for v in values if not (_AFTERTHOUGHT if leads else _ASIDE).search(text, 0, v.start())] or values
    values = [v for v in values if not re.search(r"[\w%] \([^()]*\Z", text[: v.start() + 1])] or values
    values = [v for v in values if text.count("**", 0, v.start()) % 2] or values
    results = [n for n, v in enumerate(values) if _RESULT.search(text[: v.start()][-30:])]
    values = values[max(results, default=0) :]
    if len(values) > 1 and _LISTED.fullmatch(text, values[-2].end(), values[-1].start()):
        return values
    values = [v for v in values if not _CIRCUMSTANCE.search(text[: v.start()][-30:])] or values
    return [v for v in values if v is values[-1] or v[0].lstrip("$") not in re.findall(DECIMAL, question)]


def _content(value: re.Match[str]) -> str:
    """With the unit that follows it, if that is a known one."""
    text = (value[value.lastgroup] if value.lastgroup else value[0]).strip()
    unit = _UNIT_AFTER.match(value.string, value.end())
    measured = unit and read_quantity(text + unit[0])
    return text + unit[0] if unit and measured and measured.measures else text
