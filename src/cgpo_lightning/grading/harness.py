"""The script that runs inside the sandbox: it reads a job, sets the limits, and only then runs the program."""

import json
import os
import resource
import signal
import site
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

Job = dict[str, Any]


def take_job() -> Job:
    """Read the job and erase it. That hides it from the program, and tells the caller that the sandbox started."""
    with open(0, "rb", closefd=False) as file:
        job = json.load(file)
    for name, limit in job["limits"].items():
        _, inherited = resource.getrlimit(getattr(resource, name))
        limit = limit if inherited == resource.RLIM_INFINITY else min(limit, inherited)
        resource.setrlimit(getattr(resource, name), (limit, limit))
    os.ftruncate(0, 0)
    os.dup2(os.open("/dev/stdin", os.O_RDONLY), 0)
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
    exec(job["test"], names)
    names["check"](without_wildcards(eval(job["entry_point"], names)))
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


def main() -> None:
    job = take_job()
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python ignores it, and a flood of output could then carry on
    site.setquit()  # programs call exit(), which Python defines only along with site-packages
    sys.set_int_max_str_digits(0)
    {"script": run_script, "function": run_function, "check": run_check}[job["mode"]](job)


if __name__ == "__main__":
    main()
