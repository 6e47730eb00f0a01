"""LiveCodeBench's tests and its rules for passing them."""

import base64
import json
import pickletools
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation

from cgpo_lightning.errors import CGPOError, first_line
from cgpo_lightning.grading.sandbox import run_sandboxed

SECONDS_PER_TEST = 6

_MODULES = (
    "string re datetime collections heapq bisect copy math random statistics itertools functools operator io sys json"
)
# The benchmark's order, which programs rely on: `pow` ends up as the builtin, and `datetime` as the module.
_PREAMBLE = "\n".join(
    [
        *(f"from {module} import *" for module in [*_MODULES.split(), "builtins", "typing"]),
        *(f"import {module}" for module in _MODULES.split()),
        "sys.setrecursionlimit(50000)",
    ]
)
_PICKLE_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}


@dataclass(frozen=True)
class Suite:
    cases: list[tuple[str, str]]
    """Each test's input and expected output."""
    function: str | None
    """The method to call, or None for a program that reads standard input."""


def read_suite(gold: Mapping[str, str]) -> Suite:
    try:
        tests = [*_read_tests(gold["public_test_cases"]), *_read_tests(gold["private_test_cases"])]
        cases = [(test["input"], test["output"]) for test in tests]
        function = (json.loads(gold["metadata"].strip() or "{}") or {}).get("func_name")
        if not cases or not all(isinstance(part, str) for case in cases for part in case):
            raise ValueError("there must be a test, and each needs an `input` and an `output` as text")
        for _, output in cases if function else ():
            json.loads(output)
    except (ValueError, KeyError, TypeError, AttributeError, zlib.error) as error:
        raise CGPOError(
            f"The LiveCodeBench tests cannot be read ({first_line(error)}). Copy `public_test_cases`, "
            "`private_test_cases` and `metadata` unchanged from the data set."
        ) from None
    return Suite(cases, function)


def passes(response: str, gold: Mapping[str, str]) -> bool:
    """Each test has a sandbox of its own, and the expected output never enters it."""
    blocks = re.split(r"(?m)^.*```.*$", response)
    if len(blocks) < 3:
        return False
    suite = read_suite(gold)
    job = {"preamble": _PREAMBLE, "program": blocks[-2], "function": suite.function}
    passes_case = _returns if suite.function else _prints
    return all(passes_case(job, given, expected) for given, expected in suite.cases)


def _returns(job: Mapping[str, object], given: str, expected: str) -> bool:
    arguments = given.strip().split("\n")
    output = run_sandboxed({**job, "mode": "function", "arguments": arguments}, seconds=SECONDS_PER_TEST)
    try:
        return output is not None and json.loads(output.rpartition("\n")[2]) == json.loads(expected)
    except ValueError, RecursionError:
        return False


def _prints(job: Mapping[str, object], given: str, expected: str) -> bool:
    output = run_sandboxed({**job, "mode": "script"}, stdin=given, seconds=SECONDS_PER_TEST)
    if output is None:
        return False
    lines, expected_lines = output.strip().split("\n"), expected.strip().split("\n")
    return len(lines) == len(expected_lines) and all(map(_same_line, lines, expected_lines, strict=True))


def _same_line(line: str, expected: str) -> bool:
    try:
        return line.strip() == expected.strip() or [*map(Decimal, line.split())] == [*map(Decimal, expected.split())]
    except InvalidOperation:
        return False


def _read_tests(cell: str) -> list[dict[str, str]]:
    """Plain JSON, or base64 of zlib of a pickle of a JSON string. The pickle is disassembled and never loaded."""
    cell = cell.strip()
    if cell in ("", "null"):
        return []
    if cell.startswith("["):
        return json.loads(cell)
    operations = pickletools.genops(zlib.decompress(base64.b64decode(cell)))
    content = [(operation.name, value) for operation, value, _ in operations if operation.name not in _PICKLE_FRAMING]
    if len(content) != 1 or "UNICODE" not in content[0][0]:
        raise ValueError("the pickle holds something other than one string")
    return json.loads(str(content[0][1]))
