"""A script that answers one comparison a line. It ends with its input, and so with the process that started it."""

import json
import resource
import signal
import sys
from functools import lru_cache, partial

MEMORY_BYTES = 4 * 2**30


def main() -> None:
    from math_verify import parse, verify

    replies, sys.stdout = sys.stdout, sys.stderr
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    read = lru_cache(maxsize=1024)(partial(parse, parsing_timeout=None))
    # The signal's default action ends the process wherever it is. It counts CPU time, so load changes no verdict.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin:
        gold, given, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        verdict = verify(read(gold), read(given), timeout_seconds=None)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    main()
