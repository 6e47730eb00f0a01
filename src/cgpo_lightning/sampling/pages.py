"""The page table: which pages of the KV cache are in use, by how many sequences, and which tokens each one holds.

Pages form a tree, as their tokens do. A sequence holds a path from the root, and writes only to pages that are not
full, which are its own. A page that nobody holds can still be found by its tokens until it is taken for others.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cgpo_lightning.models.tree import Ids

SPARE = 0
"""The number of a page that no sequence holds. Rows that only pad a step write to it."""
_TOKEN_BYTES = 4


@dataclass(eq=False, slots=True)
class Page:
    number: int
    parent: Page | None = None
    tokens: bytes = b""
    """The tokens whose keys and values it is known to hold."""
    holders: int = 0
    children: dict[Page, None] = field(default_factory=dict)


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
            best, size = self.root, _TOKEN_BYTES  # of equals the oldest is taken, which is sure to have been filled
            for child in path[-1].children:
                if child.tokens.startswith(tokens):
                    best, size = child, len(tokens) + _TOKEN_BYTES
                    break
                while child.tokens.startswith(tokens[:size]):
                    best, size = child, size + _TOKEN_BYTES
            length += (count := size // _TOKEN_BYTES - 1)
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
                del old.parent.children[old]
                number = old.number
            parent = path[-1] if path else self.root
            path.append(Page(number, parent, holders=1))
            parent.children[path[-1]] = None

    def record(self, path: Sequence[Page], ids: Ids) -> None:
        """Say that `path` holds `ids`, so that other sequences can find them."""
        for page, tokens in zip(path, self._by_page(ids), strict=False):
            page.tokens = max(page.tokens, tokens, key=len)

    def _by_page(self, ids: Ids) -> list[bytes]:
        data, size = np.asarray(ids, dtype=np.int32).tobytes(), self.page_size * _TOKEN_BYTES
        return [data[start : start + size] for start in range(0, len(data), size)]
