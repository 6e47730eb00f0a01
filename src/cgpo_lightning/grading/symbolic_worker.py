"""A script that answers one comparison a line. It ends with its input, and so with the process that started it."""

import json
import resource
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

lazy from math_verify import LatexExtractionConfig, parse, verify

MEMORY_BYTES = 4 * 2**30


def _tiny_and_unequal(gold: list[Any], given: list[Any]) -> bool:
    """math-verify rounds to six places, which makes all tiny numbers equal."""
    with suppress(TypeError, ValueError, AttributeError, IndexError):  # sets, equations and variables have no one value
        first, second = (abs(side[0].doit().evalf(30)) for side in (gold, given))
        return bool(max(first, second) < 1e-2 and abs(first - second) > 1e-4 * max(first, second))
    return False


def main() -> None:
    # It would drop a trailing variable, such as the c of 2a + 4c, as a unit. Real units are gone by now.
    latex = LatexExtractionConfig()
    latex = replace(latex, normalization_config=replace(latex.normalization_config, units=False))

    replies, sys.stdout = sys.stdout, sys.stderr
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    read = lru_cache(maxsize=1024)(partial(parse, extraction_config=[latex], parsing_timeout=None))
    # The signal's default action ends the process wherever it is. It counts CPU time, so load changes no verdict.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin:
        gold, given, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        verdict = verify(read(gold), read(given), timeout_seconds=None) and not _tiny_and_unequal(
            read(gold), read(given)
        )
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    main()
