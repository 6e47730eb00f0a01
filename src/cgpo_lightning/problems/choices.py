"""Multiple choice: a row's choices under the letters A, B, C, and which of them its answer means."""

import re
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_uppercase
from typing import Any

from cgpo_lightning.errors import require
from cgpo_lightning.storage.cache import digest
from cgpo_lightning.storage.tables import Row

_LISTS = ("choices", "options", "endings")
RIGHT_CHOICE = re.compile(r"correct[ _]answer")
_WRONG_CHOICE = re.compile(r"(?:incorrect[ _]answer|distractor)[ _]?\d")
_COLUMN_SETS = [(list("abcdefghij"), "abcdefghij")] + [
    ([f"{word}{gap}{label}" for label in labels], labels)
    for word in ("option", "choice", "op")
    for gap in ("_", "", " ")
    for labels in ("abcdefghij", "0123456789", "123456789")
]


@dataclass(frozen=True)
class Choices:
    texts: list[str]
    labels: list[str]
    """What the row itself calls them."""
    columns: list[str]

    def __str__(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, self.texts, strict=False))

    def stand_in(self, question: str) -> bool:
        """Whether the question lists them already."""
        return all(
            re.search(rf"\b{n}[).:]\s*{re.escape(text)}", question)
            for n, text in zip(ascii_uppercase, self.texts, strict=False)
        )

    def letter_of(self, row: Row, column: str) -> str:
        """The answer is a label, a choice's text, or its index from 0, or several letters that are all right.

        In a typed format, a number is the index.
        """
        answer = (row.text(column) or "").strip()
        label = re.sub(r"^\(?(\w)(?:[.)](?:\s.*)?)?$", r"\1", answer).upper()
        by_text = {n for n, text in enumerate(self.texts) if text.casefold() == answer.casefold()}
        if RIGHT_CHOICE.fullmatch(column) and column in self.columns:
            return ascii_uppercase[self.columns.index(column)]
        several = set(re.sub(r"[\s,;()]|\band\b", "", answer))
        if len(several) > 1 and several <= set(ascii_uppercase[: len(self.texts)]) and not by_text:
            return ", ".join(sorted(several))
        for labels in (self.labels, list(ascii_uppercase[: len(self.texts)])):
            if label in labels and not (by_text and len(answer) > 3):  # "E. coli" is a text
                return ascii_uppercase[labels.index(label)]
        by_index = {int(answer)} & set(range(len(self.texts))) if re.fullmatch(r"\d{1,2}", answer) else set()
        meant = by_index if by_index and not isinstance(row[column], str) else by_index | by_text
        require(
            len(meant) == 1,
            f"{row.where}: the answer {answer[:40]!r} {'could mean several' if meant else 'is none'} of the "
            f"{len(self.texts)} choices. Give its letter; a number counts from 0.",
        )
        return ascii_uppercase[meant.pop()]


def read_choices(row: Row) -> Choices | None:
    if column := next((name for name in _LISTS if row.get(name) not in (None, "", [])), None):
        labelled = _labelled(row.structured(column))
        require(
            2 <= len(labelled) <= len(ascii_uppercase),
            f"{row.where}: `{column}` must be a list of 2 to 26 choices, or text such as 'A) one B) two'.",
        )
        texts = [Row({column: text}, row.where).text(column) or "" for _, text in labelled]
        return Choices([text.strip() for text in texts], [str(label).upper() for label, _ in labelled], [column])
    for columns, labels in _COLUMN_SETS:
        if columns[0] not in row:
            continue
        present = list(takewhile(row.__contains__, columns))
        texts = [(row.text(name) or "").strip() for name in present]
        count = max((n + 1 for n, text in enumerate(texts) if text), default=0)
        # Two or three columns named a, b and c are more often a problem's numbers.
        if count >= (4 if columns[0] == "a" and row.get("answer") not in ("A", "B", "C") else 2):
            require(all(texts[:count]), f"{row.where}: a choice before the last one is empty. Fill it in.")
            return Choices(texts[:count], list(labels[:count].upper()), present)
    return None


def shuffled_choices(row: Row) -> Choices | None:
    """From columns of one right and several wrong answers, in an order that depends only on their texts."""
    right = [name for name in row if RIGHT_CHOICE.fullmatch(name)]
    wrong = [name for name in row if _WRONG_CHOICE.fullmatch(name) and row.text(name)]
    if not (right and wrong):
        return None
    texts = {name: (row.text(name) or "").strip() for name in (right[0], *wrong)}
    require(texts[right[0]], f"{row.where}: `{right[0]}` is empty. Fill it in, or delete the row.")
    seed = sorted(texts.values()), str(row.get("question")).split()
    columns = sorted(texts, key=lambda name: digest(texts[name], seed))
    return Choices([texts[name] for name in columns], [], columns)


def _labelled(cell: Any) -> list[tuple[Any, Any]]:
    if isinstance(cell, dict):
        pairs = zip(cell["label"], cell["text"], strict=False) if {"label", "text"} <= cell.keys() else cell.items()
        return [(label, text) for label, text in pairs if text is not None]
    if isinstance(cell, str):
        parts = re.split(r"(?:^|\s|, )\(?([A-Za-z]) ?[).:]\s*", cell.strip())
        in_order = not parts[0] and "".join(parts[1::2]).upper() == ascii_uppercase[: len(parts) // 2]
        return list(zip(parts[1::2], (text.rstrip(" ,") for text in parts[2::2]), strict=True)) if in_order else []
    if not isinstance(cell, list):
        return []
    if all(isinstance(item, dict) and {"label", "text"} <= item.keys() for item in cell):
        return [(item["label"], item["text"]) for item in cell]
    letters = [*ascii_uppercase, *[""] * len(cell)]
    own = [
        re.fullmatch(rf"(?s)\(?{letter}[).:]\s*(.*)", str(item)) for letter, item in zip(letters, cell, strict=False)
    ]
    return list(zip(letters, [found[1] for found in own if found] if all(own) else cell, strict=False))
