"""Run one untrusted Python program: under bubblewrap, or with Landlock where namespaces are forbidden."""

import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any

import psutil

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.grading.seccomp import MACHINES, syscall_filter

MEMORY_BYTES = 2 * 2**30
OUTPUT_BYTES = 32 * 2**20
MAX_THREADS = 64
MAX_OPEN_FILES = 64
# The limit is on CPU time. Time asleep has its own, and time spent waiting for a busy processor counts for neither.
SLEEP_SECONDS_PER_CPU_SECOND = 4
ISOLATIONS = ("bubblewrap", "Landlock")
"""In order of preference. Landlock cannot hide whether a path exists."""

_POLL_SECONDS = 0.02
_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/dev/urandom")
_HARNESS = Path(__file__).with_name("harness.py")
# The interpreter behind a virtual environment, which itself may lie among the user's files.
_PYTHON = Path(sys._base_executable).resolve()  # type: ignore[attr-defined]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # the order of a set must not change a verdict between runs
    "PYTHONUTF8": "1",
    "LD_LIBRARY_PATH": str(_STANDARD_LIBRARY.parent),  # libpython and, under conda, the C libraries
    "MALLOC_ARENA_MAX": "1",  # or each thread reserves 64 MiB of the address space
    "OPENBLAS_NUM_THREADS": "1",
}


class OutOfTime(Exception):
    pass


@cache
def check_sandbox() -> str:
    """The first isolation in which a trial program runs. Many containers have bubblewrap and forbid what it needs."""
    job, reasons = {"mode": "script", "preamble": "import sortedcontainers, numpy", "program": "print(input())"}, []
    for isolation in ISOLATIONS:
        try:
            if _run(job, "ready", 10, isolation) == "ready\n":
                return isolation
            reasons.append(f"{isolation}: a trial program failed in it")
        except CGPOError as error:
            reasons.append(str(error))
    raise CGPOError(
        f"Code is graded only in a sandbox, and none works here ({'; '.join(reasons)}). Use Linux 5.13 or newer with "
        "Landlock, or `apt install bubblewrap` and allow user namespaces; or run `evaluate` without grading, then "
        "`grade` its output on another machine."
    )


def run_sandboxed(job: Mapping[str, Any], *, stdin: str = "", seconds: int) -> str | None:
    """What a job of harness.py printed, or None if it crashed or broke a limit. The time limit raises OutOfTime."""
    return _run(job, stdin, seconds, check_sandbox())


def _run(job: Mapping[str, Any], stdin: str, seconds: int, isolation: str) -> str | None:
    if platform.system() != "Linux" or platform.machine() not in MACHINES:
        raise CGPOError(f"{isolation}: it needs Linux on {' or '.join(MACHINES)}")
    limits = {"CPU": seconds, "AS": MEMORY_BYTES, "FSIZE": OUTPUT_BYTES, "NOFILE": MAX_OPEN_FILES, "CORE": 0}
    # Files, not pipes: the kernel caps their size, and neither side can block the other.
    with ExitStack() as stack:
        job_file, output, errors = (stack.enter_context(TemporaryFile()) for _ in range(3))
        folder = Path(stack.enter_context(TemporaryDirectory()))
        (folder / "stdin").write_bytes(stdin.encode(errors="replace"))
        command, places = _in_bubblewrap(folder) if isolation == "bubblewrap" else _under_landlock(folder)
        job = {**job, **places, "limits": {f"RLIMIT_{name}": limit for name, limit in limits.items()}}
        _fill(job_file, json.dumps(job | {"filter": syscall_filter(platform.machine()).hex()}).encode())
        streams: dict[str, Any] = {"stdin": job_file, "stdout": output, "stderr": errors}
        process = subprocess.Popen(command, **streams, env=_ENVIRONMENT, cwd="/", start_new_session=True)
        verdict = _supervise(process, seconds * SLEEP_SECONDS_PER_CPU_SECOND)
        if _read(job_file) != "locked":  # the harness never got as far as the program
            raise CGPOError(f"{isolation}: {_read(errors).strip().rpartition(chr(10))[2] or 'it did not start'}")
        if verdict == "out of time":
            raise OutOfTime
        return _read(output) if verdict == "succeeded" else None


@cache
def _packages() -> list[Path]:
    """The folders of what a program may import besides the standard library."""
    found = [Path(str(spec.origin)).parent for name in ("sortedcontainers", "numpy") if (spec := find_spec(name))]
    return [folder for package in found for folder in (package, package.with_suffix(".libs")) if folder.is_dir()]


def _in_bubblewrap(folder: Path) -> tuple[list[str], dict[str, Any]]:
    """An empty, read-only world that holds Python, shared libraries and the packages."""
    if not (bwrap := shutil.which("bwrap")):
        raise CGPOError("bubblewrap: bwrap is not on the PATH")
    command = [bwrap, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--chdir", "/"]
    for path in map(str, (*_SYSTEM_LIBRARIES[:-1], _STANDARD_LIBRARY.parent, _PYTHON)):
        command += ["--ro-bind-try", path, path]
    if (installed := _STANDARD_LIBRARY / "site-packages").is_dir() and not installed.is_symlink():
        command += ["--tmpfs", str(installed), "--remount-ro", str(installed)]
    for source in (*_packages(), _HARNESS):
        command += ["--ro-bind", str(source), f"/sandbox/{source.name}"]
    for device in ("/dev/null", "/dev/urandom"):
        command += ["--dev-bind", device, device]
    command += ["--ro-bind", str(folder / "stdin"), "/dev/stdin", "--remount-ro", "/"]
    return [*command, str(_PYTHON), "-S", "-B", "-P", "/sandbox/harness.py"], {
        "packages": "/sandbox",
        "stdin": "/dev/stdin",
    }


def _under_landlock(folder: Path) -> tuple[list[str], dict[str, Any]]:
    """The same files, in the host's own tree. The harness takes away the right to open any other."""
    for package in _packages():
        (folder / package.name).symlink_to(package)
    places = {"packages": str(folder), "stdin": str(folder / "stdin"), "parent": os.getpid()}
    paths = {"readable": [*_libraries(), str(folder)], "listable": [str(_STANDARD_LIBRARY)]}
    return [str(_PYTHON), "-S", "-B", "-P", str(_HARNESS)], places | paths


@cache
def _libraries() -> list[str]:
    """Landlock can only grant, so `site-packages` is left out by granting each of its neighbours."""
    beside = [path for path in _STANDARD_LIBRARY.parent.iterdir() if ".so" in path.name]
    inside = [path for path in _STANDARD_LIBRARY.iterdir() if path.name != "site-packages"]
    return list(map(str, (*_SYSTEM_LIBRARIES, *beside, *inside, *_packages())))


def _supervise(process: subprocess.Popen[bytes], sleep_seconds: float) -> str:
    """Wait for the end, and watch the two limits that the kernel does not keep for us: sleep and threads."""
    members: list[psutil.Process] = []  # bubblewrap, its init process and the program; or the program alone
    try:
        while sleep_seconds > 0:
            with suppress(subprocess.TimeoutExpired):
                code = process.wait(_POLL_SECONDS)  # the kernel kills a program whose CPU time is up
                return {0: "succeeded", -signal.SIGKILL: "out of time", 128 + signal.SIGKILL: "out of time"}.get(
                    code, "failed"
                )
            with suppress(psutil.NoSuchProcess, OSError):
                if len(members) < (3 if Path(str(process.args[0])).name == "bwrap" else 1):  # type: ignore[index]
                    outer = psutil.Process(process.pid)
                    members = [outer, *outer.children(recursive=True)]
                threads = [file for member in members for file in Path(f"/proc/{member.pid}/task").glob("*/stat")]
                if len(threads) > MAX_THREADS + len(members) - 1:
                    return "failed"
                if all(file.read_text().rpartition(") ")[2][0] not in "RD" for file in threads):
                    sleep_seconds -= _POLL_SECONDS
        return "out of time"
    finally:
        if process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                # bubblewrap exits after the program does, so waiting for it means that nothing is left.
                (members[-1] if members else process).kill()
            process.wait()


def _fill(file: IO[bytes], content: bytes) -> None:
    file.write(content)
    file.flush()
    file.seek(0)


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(OUTPUT_BYTES).decode(errors="replace")
