"""The page table: which pages of the KV cache are in use, by how many sequences, and which tokens each one holds.

Pages form a tree, as their tokens do. A sequence holds a path from the root, and writes only to pages that are not
full, which are its own. A page that nobody holds can still be found by its tokens until it is taken for others.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter

import numpy as np

from cgpo_lightning.models.tree import Ids, common_length

SPARE = 0
"""The number of a page that no sequence holds. Rows that only pad a step write to it."""
_TOKEN_BYTES = 4
_ORDER = attrgetter("tokens", "number")


@dataclass(eq=False, slots=True)
class Page:
    number: int
    parent: Page | None = None
    tokens: bytes = b""
    """The tokens whose keys and values it is known to hold."""
    holders: int = 0
    children: list[Page] = field(default_factory=list)
    """In the order of their tokens, so that the best match for any tokens lies next to their place."""

    def add(self, child: Page) -> None:
        insort(self.children, child, key=_ORDER)

    def remove(self, child: Page) -> None:
        del self.children[bisect_left(self.children, _ORDER(child), key=_ORDER)]

    def nearest(self, tokens: bytes) -> tuple[Page, int]:
        """The child that begins with the most of these tokens, and their number."""
        place = bisect_left(self.children, (tokens, 0), key=_ORDER)
        near = reversed(self.children[max(0, place - 1) : place + 1])
        found = [
            (child, common_length(*(np.frombuffer(x, np.int32) for x in (child.tokens, tokens)))) for child in near
        ]
        return max(found, key=itemgetter(1), default=(self, 0))


class PageTable:
    def __init__(self, page_size: int, capacity: int) -> None:
        self.page_size, self.capacity = page_size, capacity
        self.root = Page(SPARE)
        self.touched = 0
        """Pages 1 to this have been used, so only they take memory."""
        self.free = OrderedDict[Page, None]()
        """Released pages, the earliest first. A page always stands before its parent."""
        self.keep = 0
        """Fresh memory is used until this many released pages wait to be found again."""

    @property
    def available(self) -> int:
        return self.capacity - self.touched + len(self.free)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def find(self, ids: Ids) -> tuple[list[Page], list[Page], int]:
        """The longest start of `ids` that is held: its full pages, any page that holds its end, and its length."""
        path, length = [self.root], 0
        for tokens in self._by_page(ids):
            best, count = path[-1].nearest(tokens)
            length += count
            if count < self.page_size:
                return path[1:], [best] * bool(count), length
            path.append(best)
        return path[1:], [], length

    def hold(self, path: Sequence[Page]) -> None:
        for page in path:
            page.holders += 1
            self.free.pop(page, None)

    def release(self, path: Sequence[Page]) -> None:
        for page in reversed(path):
            page.holders -= 1
            if not page.holders:
                self.free[page] = None

    def extend(self, path: list[Page], count: int) -> None:
        """Add empty pages to `path` until it has `count`. They must be available."""
        while len(path) < count:
            if self.touched < self.capacity and len(self.free) <= self.keep:
                self.touched = number = self.touched + 1
            else:
                old, _ = self.free.popitem(last=False)
                assert old.parent and not old.children
                old.parent.remove(old)
                number = old.number
            parent = path[-1] if path else self.root
            path.append(Page(number, parent, holders=1))
            parent.add(path[-1])

    def record(self, path: Sequence[Page], ids: Ids) -> None:
        """Say that `path` holds `ids`, so that other sequences can find them."""
        for page, tokens in zip(path, self._by_page(ids), strict=False):
            if page.parent and len(tokens) > len(page.tokens):
                page.parent.remove(page)
                page.tokens = tokens
                page.parent.add(page)

    def _by_page(self, ids: Ids) -> list[bytes]:
        data, size = np.asarray(ids, dtype=np.int32).tobytes(), self.page_size * _TOKEN_BYTES
        return [data[start : start + size] for start in range(0, len(data), size)]
