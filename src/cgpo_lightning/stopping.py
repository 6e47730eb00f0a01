"""What a signal to stop does: SIGINT (Ctrl-C), SIGTERM, and SLURM's warning, SIGUSR1."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Stopped(BaseException):
    """Raised at once by a signal that comes while there are no new weights to save."""


def handle_signals(handler: Callable[[int], object]) -> dict[int, Any]:
    """Returns the earlier handlers. Only the main thread can have any."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, lambda received, _: handler(received)) for number in SIGNALS}


def stop_now(number: int) -> None:
    raise Stopped(number)


def exit_for(number: int, *, first_rank: bool) -> SystemExit:
    """With the shell's usual code. After SLURM's warning, the job is put back in the queue."""
    if number == signal.SIGUSR1 and first_rank and "SLURM_JOB_ID" in os.environ:
        subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=False)
    return SystemExit(128 + (signal.SIGINT if number == signal.SIGINT else signal.SIGTERM))
