"""Tests as a function `check(candidate)`: those of LeetCodeDataset and HumanEval, and MBPP's asserts."""

import ast
import re
import secrets
import textwrap
import warnings
from collections.abc import Mapping

from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.grading.sandbox import run_sandboxed

SECONDS_PER_PROGRAM = 10


def validate(gold: Mapping[str, str]) -> None:
    """Broken tests would fail every program, and look like a bad model."""
    remedy = "Copy `prompt`, `test` and `entry_point` unchanged from the data set."
    for column, mode in (("prompt", "exec"), ("test", "exec"), ("entry_point", "eval")):
        try:
            with warnings.catch_warnings(action="ignore"):
                ast.parse(gold[column], mode=mode)
        except (SyntaxError, ValueError) as error:
            raise CGPOError(f"`{column}` is not valid Python ({first_line(error)}). {remedy}") from None
    require("def check(" in gold["test"], f"`test` does not define check(candidate). {remedy}")


def passes(response: str, gold: Mapping[str, str]) -> bool:
    # Printed only after the last assert, so that neither an early exit nor a printed verdict passes.
    receipt = secrets.token_hex(16)
    job = {
        "mode": "check",
        "preamble": gold["prompt"],
        "program": find_program(response, gold["entry_point"], gold["prompt"]),
        "test": gold["test"],
        "entry_point": gold["entry_point"],
        "receipt": receipt,
    }
    return (run_sandboxed(job, seconds=SECONDS_PER_PROGRAM) or "").endswith(receipt)


def find_program(response: str, entry_point: str, prompt: str) -> str:
    """The last fenced block that defines the entry point, since an example of its use often follows.

    Where only the prompt defines it, as in HumanEval, the response is the function's body.
    """
    definition = f"def {entry_point.rpartition('.')[2].strip()}("
    parts = re.split(r"(?m)^.*```.*$", response)
    # A prompt may have opened the fence, or there is none, so the text outside the fences is the second choice.
    candidates = [*parts[0::2], *parts[1::2]]
    if definition in prompt and not any(definition in part for part in candidates):
        body = (
            parts[0] if re.match(r"\n*[ \t]+\S", parts[0]) else textwrap.indent(textwrap.dedent(candidates[-1]), "    ")
        )
        return f"{prompt.rstrip()}\n{body}"
    return textwrap.dedent(next((part for part in reversed(candidates) if definition in part), candidates[-1]))
