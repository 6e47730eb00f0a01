"""Lexical kinds of token (the paper's Table 7). The paper names the kinds; the rules are this project's."""

import re
import unicodedata
from functools import lru_cache

import numpy as np
import pyarrow as pa

KINDS = ("Number", "Proper noun", "Symbol", "Conjunction", "Verb", "Particle", "Auxiliary verb", "Other")
NUMBER, PROPER_NOUN, SYMBOL, CONJUNCTION, VERB, PARTICLE, AUXILIARY, OTHER = range(len(KINDS))

_LISTS = {
    NUMBER: """zero one two three four five six seven eight nine ten eleven twelve twenty thirty forty fifty sixty
        seventy eighty ninety hundred thousand million billion half twice dozen""",
    CONJUNCTION: """and or but nor yet so because since if then therefore thus hence however although though while
        whereas unless until when whether also otherwise""",
    PARTICLE: "to not no up down out off away back",
    AUXILIARY: """am is are was were be been being has have had having do does did can could will would shall should
        may might must""",
    VERB: "found got gave given knew known let made took taken wrote written",
    OTHER: """a an the i we you he she it they this that these those there each every all his her its our their what
        which how in on at of for from with by as first next now finally step answer""",
}
_VERBS = """add apply assume calculate check combine compare compute consider convert count define determine divide
    equal evaluate expand factor find follow get give know let make multiply need obtain rearrange reduce return
    rewrite round show simplify solve start substitute subtract take use write"""


def _inflections(verb: str) -> list[str]:
    changed = re.sub("y$", "i", verb.removesuffix("e"))
    return [verb, f"{verb}s", f"{changed}es", f"{changed}ed", f"{verb.removesuffix('e')}ing"]


_WORDS = {form: VERB for verb in _VERBS.split() for form in _inflections(verb)}
_WORDS |= {word: kind for kind, words in _LISTS.items() for word in words.split()}


@lru_cache(maxsize=2**18)
def _traits(token: str) -> bytes:
    """Four bytes: the kind out of context; whether it starts with a letter, ends with one, and ends a sentence."""
    text = token.strip()
    if re.fullmatch(r"[.,]?\d[\d.,]*", text):
        kind = NUMBER
    elif text.lower() in _WORDS:
        kind = _WORDS[text.lower()]
    elif text.isalpha():
        kind = PROPER_NOUN if text.istitle() and len(text) > 1 else OTHER
    elif re.fullmatch(r"<\|.*\|>|</?\w+>", text):  # an end-of-sequence or other special token
        kind = OTHER
    else:
        is_symbol = any(char in "-*/\\%()[]{}_" or unicodedata.category(char)[0] == "S" for char in text)
        kind = SYMBOL if is_symbol else OTHER
    return bytes([kind, token[:1].isalpha(), token[-1:].isalpha(), "\n" in token or text.endswith(tuple(".?!:"))])


def classify(tokens: pa.Array, starts: np.ndarray) -> np.ndarray:
    """An index into KINDS for each token of responses that lie end to end and begin at `starts`."""
    encoded = tokens.dictionary_encode()
    traits = np.frombuffer(b"".join(map(_traits, encoded.dictionary.to_pylist())), np.int8).reshape(-1, 4)
    kinds, starts_word, ends_word, ends_sentence = traits.T[:, encoded.indices.to_numpy()]
    in_word, opens_sentence = np.roll(ends_word, 1), np.roll(ends_sentence, 1)
    in_word[starts], opens_sentence[starts] = False, True
    return np.where((in_word & starts_word) | (opens_sentence & (kinds == PROPER_NOUN)), OTHER, kinds)
