"""The built-in problem set: seeded word problems of one or two steps, with answers."""

import random
import re
from collections.abc import Iterator

from cgpo_lightning.errors import require
from cgpo_lightning.storage.cache import derive_seed
from cgpo_lightning.storage.tables import Row

DEFAULT_COUNT = 1000
MAX_COUNT = 1_000_000
_WORKED = 48
_SOURCE = re.compile(r"arithmetic(?::(train|worked|validation|test))?(?::(\d+))?")
_SPLITS = ("train",) * 8 + ("validation", "test")
_NAMES = ("Ada", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gita", "Hugo", "Ivy", "Jun", "Kofi", "Lena", "Milo", "Nora")
_THINGS = ("apples", "books", "cards", "coins", "eggs", "marbles", "pencils", "shells", "stamps", "stickers")


def arithmetic_rows(source: str, default_split: str = "train") -> Iterator[Row] | None:
    """The rows of `arithmetic[:split][:count]`, or None if `source` names something else."""
    match = _SOURCE.fullmatch(source)
    if not match:
        return None
    count = int((match[2] or str(DEFAULT_COUNT))[:20])
    require(count <= MAX_COUNT, f"{source[:40]}: the built-in set gives at most {MAX_COUNT:,} problems; ask for fewer.")
    return _rows(match[1] or default_split, count, source)


def _rows(split: str, count: int, source: str) -> Iterator[Row]:
    """The split `worked` is `train`, with a solution in its first rows."""
    split, worked = ("train", _WORKED) if split == "worked" else (split, 0)
    rng, seen = random.Random(split), set[str]()
    while len(seen) < count:
        # Numbers grow once the small ones are used up. A question's hash decides its split, so splits never overlap.
        question, working = _draw(rng, largest=12 + len(seen) // 500)
        if question not in seen and _SPLITS[derive_seed(question) % len(_SPLITS)] == split:
            seen.add(question)
            answer = working.rpartition(" ")[2]
            solution = {"solution": f"{working}\nThe answer is {answer}."} if len(seen) <= worked else {}
            yield Row({"question": question, "answer": answer} | solution, f"{source}, row {len(seen)}")


def _draw(rng: random.Random, largest: int) -> tuple[str, str]:
    name, things = rng.choice(_NAMES), rng.choice(_THINGS)
    a, b, c = (rng.randint(2, largest) for _ in range(3))
    added = f"{a} + {b} = {a + b}"
    story, working = rng.choice(
        [
            (f"has {a} {things} and buys {b} more", added),
            (f"has {a + b} {things} and gives away {b}", f"{a + b} - {b} = {a}"),
            (f"has {a} boxes with {b} {things} in each box", f"{a} * {b} = {a * b}"),
            (f"has {a} {things}, buys {b} more and then finds {c} more", f"{added}\n{a + b} + {c} = {a + b + c}"),
            (f"has {a + c} {things}, gives away {c} and then buys {b} more", f"{a + c} - {c} = {a}\n{added}"),
        ]
    )
    return f"{name} {story}. How many {things} does {name} have now?", working
