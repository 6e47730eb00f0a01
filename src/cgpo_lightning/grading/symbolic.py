"""math-verify in helper processes.

Its own time limit works only in the main thread, and cannot interrupt one long operation such as 9^9^9^9. A process
can always be ended. The helpers are plain subprocesses: a fork is unsafe beside threads and CUDA, and
multiprocessing's other methods run the user's script again.
"""

import json
import signal
import subprocess
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.grading.sandbox import OutOfTime

SECONDS_PER_ANSWER = 5.0
_WORKER = Path(__file__).with_name("symbolic_worker.py")


class SymbolicChecker:
    """Keeps one helper for each thread that calls `equal` at the same time."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[str]] = []
        self._ask = lru_cache(maxsize=4096)(self._compare)  # rollouts repeat their answers

    def equal(self, gold: str, given: str) -> bool:
        """Whether math-verify finds the same answer in both texts. Raises OutOfTime if it takes too long."""
        if (verdict := self._ask(gold, given)) is None:
            raise OutOfTime
        return verdict

    def _compare(self, gold: str, given: str) -> bool | None:
        worker = self._take()
        assert worker.stdin and worker.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([gold, given, SECONDS_PER_ANSWER]), file=worker.stdin, flush=True)
        if reply := worker.stdout.readline():
            self._idle.append(worker)
            return json.loads(reply)
        worker.communicate()
        if worker.returncode in (-signal.SIGPROF, -signal.SIGSEGV):  # the answer ran out of time, or of stack
            return None
        raise CGPOError(
            f"The maths grader's helper process ended with status {worker.returncode}. "
            "Check that there is free memory, and that `python -c 'import math_verify'` works."
        )

    def close(self) -> None:
        while self._idle:
            worker = self._idle.pop()
            worker.kill()
            worker.communicate()

    def _take(self) -> subprocess.Popen[str]:
        with suppress(IndexError):
            return self._idle.pop()
        return subprocess.Popen(
            [sys.executable, "-P", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # math-verify and its parser warn about every odd answer
            text=True,
            start_new_session=True,  # Ctrl-C is for the caller, which may go on grading
        )
