"""The problems that a run is measured on, and finding them again in its training data."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from cgpo_lightning.problems.problem import Problem

_BOUNDARY = re.compile(r"(?<=[.?!:])\s|\s(?=[A-Z])|[\n。？！\"]|\*\*\s|<\|[^<>]{1,40}\|>|</?[a-z_]{1,20}>|\[/?INST\]")
_PUNCTUATION = re.compile(r"[.,](?!\d)|[?:;…]|(?<!\d)!")
_LEAST_CHARACTERS = 10  # of a question that is looked for inside longer prompts
_TWIN_SHARE = 0.7
_COMMON = 10  # a phrase that more held-out problems than this have is boilerplate


def sentences(problem: Problem) -> tuple[str, ...]:
    """The conversation without its system message, letter case, spacing and punctuation."""
    turns = [message["content"] for message in problem.earlier_messages or () if message["role"] != "system"]
    parts = (part for text in (*turns, problem.question) for part in _BOUNDARY.split(text))
    return tuple(filter(None, (_squeezed(_PUNCTUATION.sub("", part)) for part in parts)))


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())


def _system(problem: Problem) -> str:
    return "".join(_squeezed(m["content"]) for m in problem.earlier_messages or () if m["role"] == "system")


def _values(problem: Problem) -> list[str]:
    return [_squeezed(value).rstrip(".?") for value in problem.fields.values()]


def _phrases(problem: Problem) -> set[tuple[str, ...]]:
    """Every three words in a row, with all numbers alike."""
    words = re.findall(r"\w+", re.sub(r"\d+(?:[.,]\d+)*", "0", " ".join([problem.question, *_values(problem)]).lower()))
    return set(zip(words, words[1:], words[2:], strict=False))


@dataclass(eq=False)
class HeldOut:
    validation: Sequence[Problem] = ()
    test: Sequence[Problem] = ()

    @cached_property
    def ids(self) -> set[str]:
        return {problem.id for problem in (*self.validation, *self.test)}

    @cached_property
    def _by_text(self) -> dict[str, list[Problem]]:
        copies = defaultdict(list)
        for problem in (*self.validation, *self.test):
            copies["".join(sentences(problem))].append(problem)
        return copies

    @cached_property
    def _by_rarest_sentence(self) -> dict[str, list[tuple[str, ...]]]:
        texts = [sentences(copies[0]) for text, copies in self._by_text.items() if len(text) >= _LEAST_CHARACTERS]
        counts, index = Counter(sentence for text in texts for sentence in text), defaultdict(list)
        for text in texts:
            index[min(text, key=counts.__getitem__)].append(text)
        return index

    def __contains__(self, problem: Problem) -> bool:
        """Whether it is a held-out problem, perhaps under another system message or inside a template."""
        if not self.ids or problem.id in self.ids:
            return bool(self.ids)
        whole = sentences(problem)
        if _is_one_of(problem, self._by_text.get("".join(whole), []), is_whole=True):
            return True
        for place, sentence in enumerate(whole):
            for text in self._by_rarest_sentence.get(sentence, ()):
                start = place - text.index(sentence)
                if whole[max(0, start) : start + len(text)] == text and _is_one_of(
                    problem, self._by_text["".join(text)]
                ):
                    return True
        return False


def _is_one_of(problem: Problem, copies: list[Problem], *, is_whole: bool = False) -> bool:
    """What else the prompts hold may be the problem itself. Different answers show that, or a question that repeats."""
    copies = [copy for copy in copies if not problem.fields or _values(copy) == _values(problem)]
    systems = set(map(_system, copies))
    agrees = any(_may_agree(problem.answer, copy.answer) for copy in copies)
    return (is_whole and _system(problem) in systems) or (agrees and len(systems) == 1)


def _may_agree(*answers: str | None) -> bool:
    """One may be missing, be spelled in another way, or come at the end of its working."""
    short, long = sorted((re.sub(r"\.0+\b|\W", "", (answer or "").casefold()) for answer in answers), key=len)
    return long.endswith(short)


def near_twins(held_out: Sequence[Problem], training: Iterable[Problem]) -> list[tuple[Problem, Problem]]:
    """Each held-out problem that has most of its wording in common with a training problem, and that problem."""
    holders = defaultdict(list)
    for index, problem in enumerate(held_out):
        for phrase in _phrases(problem):
            holders[phrase].append(index)
    telling = {phrase: indices for phrase, indices in holders.items() if len(indices) <= _COMMON}
    sizes = Counter(index for indices in telling.values() for index in indices)
    twins: dict[int, Problem] = {}
    for problem in training:
        for index, shared in Counter(i for phrase in _phrases(problem) for i in telling.get(phrase, ())).items():
            if shared >= max(4, _TWIN_SHARE * sizes[index]):
                twins.setdefault(index, problem)
    return [(held_out[index], twins[index]) for index in sorted(twins)]
