"""Keeping a user's text from becoming control tokens, where it happens to spell one."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

_MARK = "\ufdd0"  # a code point that Unicode reserves for a program's own use


class LiteralEncoder:
    """`protect` marks the user's text before it goes into a prompt, and `encode` then reads those marks."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def _special(self) -> re.Pattern[str]:
        tokens = {str(token) for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        longest_first = sorted(
            filter(str.strip, tokens | set(self.tokenizer.all_special_tokens)), key=len, reverse=True
        )
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def protect(self, text: str) -> str:
        return self._special.sub(lambda token: token[0][0] + _MARK + token[0][1:], text)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        rows = self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        return [self._encode_marked(text) if _MARK in text else ids for text, ids in zip(texts, rows, strict=True)]

    def _encode_marked(self, text: str) -> list[int]:
        ids: list[int] = []
        for n, piece in enumerate(self._special.split(text)):  # text and real control tokens in turn
            ids += self.tokenizer.encode(unmarked(piece), add_special_tokens=False, split_special_tokens=n % 2 == 0)
        return ids


def unmarked(text: str) -> str:
    return text.replace(_MARK, "")
