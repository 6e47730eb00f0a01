"""The script that runs inside the sandbox: it reads a job, sets the limits, and only then runs the program."""

import ctypes
import json
import os
import resource
import signal
import site
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

Job = dict[str, Any]
_LIBC = ctypes.CDLL(None, use_errno=True)
_READ_FILE, _READ_FOLDER, _WRITE_FILE, _ALL_FILE_ACCESS = 4, 8, 2, 2**13 - 1  # Landlock's first version
_STACK_BYTES = 2**28
_PARENT_DEATH_SIGNAL, _SECCOMP, _NO_NEW_PRIVILEGES = 1, 22, 38


def call(function: Any, *arguments: int | bytes) -> int:
    result = function(*(ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def restrict_files(readable: list[str], listable: list[str]) -> None:
    """With Landlock, which needs neither namespaces nor privileges."""
    rules = call(_LIBC.syscall, 444, struct.pack("Q", _ALL_FILE_ACCESS), 8, 0)
    rights = dict.fromkeys(listable, _READ_FOLDER) | {"/dev/null": _READ_FILE | _WRITE_FILE}
    rights |= {path: _READ_FILE | _READ_FOLDER * os.path.isdir(path) for path in readable}
    for path in filter(os.path.exists, rights):
        call(_LIBC.syscall, 445, rules, 1, struct.pack("=Qi", rights[path], file := os.open(path, os.O_PATH)), 0)
        os.close(file)
    call(_LIBC.syscall, 446, rules, 0)
    os.close(rules)


def stat_by_opening(path: Any, **_: Any) -> os.stat_result:
    """The filter denies `stat`, which Landlock does not guard, and imports need it."""
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.fstat(file)
    finally:
        os.close(file)


def take_job() -> Job:
    """Read the job, lock this process down, and put "locked" in the job's place to tell the caller so."""
    with open(0, "rb", closefd=False) as file:
        job = json.load(file)
    sys.path.append(job["packages"])
    for name, limit in job["limits"].items():
        _, inherited = resource.getrlimit(getattr(resource, name))
        limit = limit if inherited == resource.RLIM_INFINITY else min(limit, inherited)
        resource.setrlimit(getattr(resource, name), (limit, limit))
    if "numpy" in job["program"] + job["preamble"] + job.get("test", ""):
        __import__("numpy")  # now, since the system's loader needs `stat` to find its libraries
    call(_LIBC.prctl, _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    if "readable" in job:
        restrict_files(job["readable"], job["listable"])
        call(_LIBC.capset, struct.pack("Ii", 0x20080522, 0), bytes(24))
        call(_LIBC.prctl, _PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
        assert os.getppid() == job["parent"]
    own, stdin = os.dup(0), os.open(job["stdin"], os.O_RDONLY)
    os.dup2(stdin, 0)
    os.stat = os.lstat = sys.modules["posix"].stat = stat_by_opening  # type: ignore[assignment, attr-defined]
    rules = ctypes.create_string_buffer(bytes.fromhex(job["filter"]))
    program = struct.pack("HP", len(rules) // 8, ctypes.addressof(rules))
    os.ftruncate(own, 0)
    os.lseek(own, 0, os.SEEK_SET)
    call(_LIBC.prctl, _SECCOMP, 2, program, 0, 0)
    os.write(own, b"locked")
    os.close(own)
    return job


def load(job: Job, module_name: str) -> dict[str, Any]:
    module = sys.modules[module_name] = ModuleType(module_name)
    exec(job["preamble"], vars(module))
    exec(job["program"], vars(module))
    return vars(module)


def finish(last_line: str) -> None:
    os.write(1, f"\n{last_line}".encode())
    os._exit(0)  # nothing that the program left in a buffer or a thread may print after this


def run_script(job: Job) -> None:
    with suppress(SystemExit):
        load(job, "__main__")


def run_function(job: Job) -> None:
    names = load(job, "solution")
    function = getattr(names["Solution"](), job["function"]) if "Solution" in names else names[job["function"]]
    result = function(*map(json.loads, job["arguments"]))
    result = list(result) if isinstance(result, tuple) else result
    if json.loads(text := json.dumps(result)) == result:  # JSON must not turn an inner tuple into the expected list
        finish(text)


def run_check(job: Job) -> None:
    receipt = job.pop("receipt")
    names = load(job, "solution")
    tests = {**names}  # apart from the program's names, since its own function may be called `check` too
    exec(job["test"], tests)
    tests["check"](without_wildcards(eval(job["entry_point"], names)))
    finish(receipt)


def without_wildcards(function: Callable[..., Any]) -> Callable[..., Any]:
    """An object that equals everything would satisfy every assert."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        pending, stranger = [result], object()
        while pending:
            value = pending.pop()
            assert not value == stranger  # noqa: SIM201 (the asserts use ==, so that is the method to probe)
            if isinstance(value, list | tuple):
                pending.extend(value)
        return result

    return checked


def run(job: Job) -> None:
    threading.stack_size(0)  # the program's own threads get the usual size
    try:
        {"script": run_script, "function": run_function, "check": run_check}[job["mode"]](job)
    except BaseException:  # a thread's exception would not reach the exit status
        os._exit(1)


def main() -> None:
    job = take_job()
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python ignores it, and a flood of output could then carry on
    site.setquit()  # programs call exit(), which Python defines only along with site-packages
    sys.set_int_max_str_digits(0)
    # Recursion through C, as under `lru_cache`, is bounded by the stack, and only a new thread can get a larger one.
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=run, args=[job])
    thread.start()
    thread.join()


if __name__ == "__main__":
    main()
