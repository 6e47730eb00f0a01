"""What a signal to stop does: SIGINT (Ctrl-C), SIGTERM, and SLURM's warning, SIGUSR1."""

import os
import signal
import subprocess
import threading
from dataclasses import dataclass
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Stopped(BaseException):
    """Raised at once by a signal that comes while there are no new weights to save."""


@dataclass
class _Signals:
    received: int = 0
    """It stays set until the job exits, since a user's code may swallow the exception."""
    deferred: bool = False
    """Whether there are weights to save first. Whoever sets this looks at `received`."""
    listening: bool = False

    def reset(self) -> None:
        self.received, self.deferred, self.listening = 0, False, False


signals = _Signals()


def listen() -> dict[int, Any]:
    """Take over the signals, and return the earlier handlers. Only the main thread can have any."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    signals.listening = True
    return {number: signal.signal(number, _receive) for number in SIGNALS}


def _receive(number: int, _: object) -> None:
    if number == signal.SIGINT == signals.received:
        raise KeyboardInterrupt
    signals.received = number
    stop_if_signalled()
    if number == signal.SIGINT:
        os.write(2, b"\nSaving first. Press Ctrl-C again to stop without saving.\n")


def stop_if_signalled() -> None:
    if signals.received and not signals.deferred:
        raise Stopped(signals.received)


def exit_for(number: int, *, first_rank: bool) -> SystemExit:
    """With the shell's usual code. After SLURM's warning, the job is put back in the queue."""
    if number == signal.SIGUSR1 and first_rank and "SLURM_JOB_ID" in os.environ:
        # For one element of an array, SLURM_JOB_ID names the whole array.
        element = [os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]
        job = "_".join(element) if all(element) else os.environ["SLURM_JOB_ID"]
        subprocess.run(["scontrol", "requeue", job], check=False)
    return SystemExit(128 + (signal.SIGINT if number == signal.SIGINT else signal.SIGTERM))
