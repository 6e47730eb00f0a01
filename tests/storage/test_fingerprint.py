import importlib
import sys
import threading
from pathlib import Path

import pytest

from cgpo_lightning import CGPODataModule
from cgpo_lightning.storage.fingerprint import fingerprint

TASK = """
import enum, functools, pathlib, re
from dataclasses import dataclass, field
from typing import NamedTuple

PATTERN, STOPS, WORDS = re.compile("a+"), list(range(1001)), set("abcdefgh")
WHERE = pathlib.Path("answers.txt")

def start():
    return [1]

@dataclass(frozen=True)
class Limits:
    most: int = 3
    seen: list[int] = field(default_factory=start)

class Span(NamedTuple):
    low: int
    high: int = 5

class Kind(enum.Enum):
    SHORT = 7

class Annotated:
    scale: float = 2.0

    def __call__(self, text: str) -> float:
        return self.scale * len(f"{text!r:>{self.scale:.0f}}")

@functools.cache
def even(n):
    return n % 2 == 0

def check(response, row):
    size = Annotated()(response) + Limits().most + Span(0).high + Kind.SHORT.value + len(STOPS) + len(WHERE.name)
    return even(int(size) // 2 + sum(c in WORDS for c in response)) or bool(PATTERN.match(response))
"""


@pytest.fixture
def load(monkeypatch):
    """Writes files, and imports `own` as a new process would."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(".")

    def load(own, **others):
        for name, text in {"own": own, **others}.items():
            (path := Path(name.replace("__", "/") + ".py")).parent.mkdir(exist_ok=True)
            path.write_text(text)
        for name in [name for name in sys.modules if name.startswith("own")]:
            del sys.modules[name]
        importlib.invalidate_caches()
        return importlib.import_module("own")

    return load


def test_a_checkers_identity_is_the_same_in_every_process_and_version_of_python(load):
    expected = "be07953c598e7f4ac2e7a6fa4ff1a8b4"  # as Python 3.12 and 3.15 both give it
    assert fingerprint(load(TASK).check) == expected
    assert fingerprint(load(f"# A comment.\n\n{TASK}".replace('"a+"', "'a+'")).check) == expected


@pytest.mark.parametrize(
    "change",
    [
        "= 3/= 4",
        "[1]/[2]",
        "= 5/= 6",
        "= 7/= 8",
        "= 2.0/= 3.0",
        "* len/+ len",
        "== 0/== 1",
        "a+/b+",
        "gh/g",
    ],
)
def test_every_edit_that_the_checker_reaches_changes_it(load, change):
    assert fingerprint(load(TASK.replace(*change.split("/"))).check) != fingerprint(load(TASK).check)


@pytest.mark.parametrize(
    ("imports", "value"),
    [
        ("lazy import own_tools.helper", "own_tools.helper.LIMIT"),
        ("lazy import own_tools.helper\nlazy import own_tools.other", "own_tools.helper.LIMIT"),
        ("lazy from own_tools.helper import LIMIT", "LIMIT"),
        ("lazy from own_tools import other", "other.LIMIT"),
    ],
)
def test_a_lazy_import_counts_as_a_plain_one_before_and_after_its_first_use(load, imports, value):
    own = f"{imports}\nlazy import not_installed\ndef check(): return {value} or not_installed"
    other = "lazy from own_tools.helper import LIMIT"
    found = []
    for limit in (1, 2):
        check = load(own, own_tools__helper=f"LIMIT = {limit}", own_tools__other=other).check
        found.append(fingerprint(check))
        assert check() == limit and fingerprint(check) == found[-1]
    assert found[0] != found[1]


def test_a_file_that_was_edited_after_its_import_does_not_lend_the_old_code_its_identity(load):
    old = load("def check(): return 11").check
    assert fingerprint(load("def check(): return 22").check) != fingerprint(old)


def test_lambdas_on_one_line_differ(load):
    first, second = load("both = lambda: 1, lambda: 2").both
    assert fingerprint(first) != fingerprint(second)


def test_verdicts_of_a_checker_with_annotated_classes_are_cached_and_else_the_log_says_why_not(load, llama, capsys):
    def graded(checker):
        data = CGPODataModule(llama, problems="arithmetic:16", checker=checker, candidates=0)
        return data.build("pairs.jsonl").computed["grades"]

    assert [graded(load(TASK).check), graded(load(TASK).check)] == [16, 0]
    lock = threading.Lock()
    assert [graded(lambda *_: not lock.locked()) for _ in range(2)] == [16, 16]
    assert "verdicts are not reused, since it holds a lock" in capsys.readouterr().out
