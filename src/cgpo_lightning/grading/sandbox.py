"""Run one untrusted Python program under bubblewrap."""

import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import psutil
import sortedcontainers

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.grading.seccomp import MACHINES, syscall_filter

MEMORY_BYTES = 2 * 2**30
OUTPUT_BYTES = 32 * 2**20
MAX_THREADS = 64
MAX_OPEN_FILES = 64
# The limit is on CPU time, so that a busy machine fails no right program. The clock only stops one that sleeps.
WALL_SECONDS_PER_CPU_SECOND = 4

_POLL_SECONDS = 0.02
_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")


def check_sandbox() -> None:
    """Run a real program, since many containers have bubblewrap and forbid the namespaces that it needs."""
    job = {"mode": "script", "preamble": "import sortedcontainers", "program": "print(input())"}
    if run_sandboxed(job, stdin="ready", seconds=10) != "ready\n":
        raise _unusable("a trial program failed in it")


def run_sandboxed(job: Mapping[str, Any], *, stdin: str = "", seconds: int) -> str | None:
    """What a job of harness.py printed, or None if it crashed or broke a limit."""
    if not (bwrap := shutil.which("bwrap")):
        raise _unusable("bwrap is not on the PATH")
    if platform.machine() not in MACHINES:
        raise _unusable(f"it supports {' and '.join(MACHINES)}, and this machine is {platform.machine()}")
    limits = {
        "RLIMIT_CPU": seconds,
        "RLIMIT_AS": MEMORY_BYTES,
        "RLIMIT_FSIZE": OUTPUT_BYTES,
        "RLIMIT_NOFILE": MAX_OPEN_FILES,
        "RLIMIT_CORE": 0,
    }
    # Files, not pipes: the kernel caps their size, and neither side can block the other.
    with ExitStack() as stack:
        job_file, input_file, filter_file, output, errors = (stack.enter_context(TemporaryFile()) for _ in range(5))
        _fill(job_file, json.dumps({**job, "limits": limits}).encode())
        _fill(input_file, stdin.encode(errors="replace"))
        _fill(filter_file, syscall_filter(platform.machine()))
        files = ["--seccomp", str(filter_file.fileno()), "--file", str(input_file.fileno()), "/dev/stdin"]
        process = subprocess.Popen(
            [bwrap, *files, *_arguments()],
            stdin=job_file,
            stdout=output,
            stderr=errors,
            pass_fds=(filter_file.fileno(), input_file.fileno()),
            env={},
        )
        succeeded = _supervise(process, seconds * WALL_SECONDS_PER_CPU_SECOND)
        if os.fstat(job_file.fileno()).st_size:  # the harness never took the job, which is no fault of the program
            raise _unusable(_read(errors).strip().rpartition("\n")[2] or "it did not start")
        return _read(output) if succeeded else None


@cache
def _arguments() -> list[str]:
    """An empty, read-only world that holds Python, shared libraries and sortedcontainers."""
    # The interpreter behind a virtual environment, which itself may lie among the user's files.
    python = Path(sys._base_executable).resolve()  # type: ignore[attr-defined]
    standard_library = Path(sysconfig.get_path("stdlib")).resolve()
    arguments = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--chdir", "/"]
    # The folder above the standard library has libpython and, under conda, the C libraries.
    for path in map(str, (*_SYSTEM_LIBRARIES, standard_library.parent, python)):
        arguments += ["--ro-bind-try", path, path]
    if (installed := standard_library / "site-packages").is_dir() and not installed.is_symlink():
        arguments += ["--tmpfs", str(installed), "--remount-ro", str(installed)]
    arguments += ["--ro-bind", str(Path(sortedcontainers.__file__).parent), "/sandbox/sortedcontainers"]
    arguments += ["--ro-bind", str(Path(__file__).with_name("harness.py")), "/sandbox/harness.py"]
    for device in ("/dev/null", "/dev/urandom"):
        arguments += ["--dev-bind", device, device]
    environment = {
        "PYTHONHASHSEED": "0",  # the order of a set must not change a verdict between runs
        "PYTHONUTF8": "1",
        "LD_LIBRARY_PATH": str(standard_library.parent),  # $ORIGIN needs /proc, which is not mounted
        "MALLOC_ARENA_MAX": "1",  # or each thread reserves 64 MiB of the address space
    }
    for name, value in environment.items():
        arguments += ["--setenv", name, value]
    return [*arguments, "--remount-ro", "/", str(python), "-S", "-B", "/sandbox/harness.py"]


def _supervise(process: subprocess.Popen[bytes], wall_seconds: float) -> bool:
    """Wait for a clean exit, watching the two limits that the kernel does not keep for us: the clock and threads."""
    deadline = time.monotonic() + wall_seconds
    inside: list[psutil.Process] = []  # the sandbox's init process and the program
    try:
        while time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(_POLL_SECONDS) == 0
            with suppress(psutil.NoSuchProcess):
                if len(inside) < 2:
                    inside = psutil.Process(process.pid).children(recursive=True)
                if any(member.num_threads() > MAX_THREADS for member in inside):
                    break
        return False
    finally:
        if process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                # bubblewrap exits after the program does, so waiting for it means that nothing is left.
                (inside[-1] if inside else process).kill()
            process.wait()


def _fill(file: IO[bytes], content: bytes) -> None:
    file.write(content)
    file.flush()
    file.seek(0)


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(OUTPUT_BYTES).decode(errors="replace")


def _unusable(reason: str) -> CGPOError:
    return CGPOError(
        f"Code is graded only in a bubblewrap sandbox, and there is none here: {reason.rstrip('.')}. Install it "
        "(`apt install bubblewrap`) and, in a container, allow user namespaces; or run `evaluate` without grading, "
        "then `grade` its output on another Linux machine."
    )
