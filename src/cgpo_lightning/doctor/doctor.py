"""Running the checks, each in a process of its own, and the block to paste into a bug report."""

import multiprocessing
import os
import platform
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

lazy import psutil
lazy import torch

from cgpo_lightning.errors import CGPOError, first_line, require
from cgpo_lightning.storage.atomic import check_output, write_json
lazy from cgpo_lightning.doctor.checks import CHECKS, LARGE, Checks, Skipped
lazy from cgpo_lightning.models.devices import default_device, installed_gpus, missing_compiler

_PACKAGES = "cgpo-lightning torch transformers lightning triton flash-attn torchao bitsandbytes peft"


def doctor(
    device: Literal["cuda", "cpu"] | None = None,
    only: str = "",
    large: bool = False,
    seconds: float = 300,
    output: str | None = None,
) -> None:
    """Compare each fast path on this machine with the plain one, and print a block to paste into a bug report.

    Args:
        device: By default the GPU, if there is one. On the CPU, the checks that need a GPU are named as skipped.
        only: Run only the checks whose names hold this text.
        large: Also train a model of Mistral-7B's shape. It takes an 80 GB card and 45 GB of disk.
        seconds: The time limit of each check.
        output: A .json file for the results, which is written again after each check.
    """
    names = [name for name in CHECKS if only in name and (large or name != LARGE)]
    require(names, f"--only={only} matches none of these checks: {'; '.join(CHECKS)}. The last needs --large=true.")
    if output:
        check_output(Path(output).expanduser(), (), (".json",))
    facts, results = machine(), {}
    try:
        found = device if device == "cpu" else default_device().type
        require(device in (None, found), "No GPU is visible. `--device cpu` runs the checks at toy size.")
    except CGPOError as error:
        names, results = [], {"the device": {"verdict": "FAILED", "seconds": 0, "detail": str(error)}}
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            start = time.monotonic()
            verdict, detail = _in_own_process(name, found, Path(scratch), seconds)
            results[name] = {"verdict": verdict, "seconds": round(time.monotonic() - start), "detail": detail}
            print(f"{name}: {verdict}", flush=True)
            if output:
                write_json(Path(output).expanduser(), {"machine": facts, "checks": results})
    lines = [f"{name}: {value}" for name, value in facts.items()]
    lines += [f"{r['verdict']:<8}{name:<28}{r['seconds']:4} s  {r['detail']}" for name, r in results.items()]
    print("\nPaste this into a bug report:\n\n```\n" + "\n".join(lines) + "\n```")
    if any(result["verdict"] == "FAILED" for result in results.values()):
        sys.exit(1)


def machine() -> dict[str, str]:
    packages = []
    for name in _PACKAGES.split():
        with suppress(PackageNotFoundError):
            packages.append(f"{name} {version(name)}")
    return {
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "packages": ", ".join(packages),
        "GPUs": f"{'; '.join(installed_gpus()) or 'none'} (torch is built for CUDA {torch.version.cuda or 'none'})",
        "host": f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB",
        "missing for compiling": missing_compiler(torch.device("cuda" if torch.version.cuda else "cpu")) or "nothing",
    }


def _in_own_process(name: str, device: str, scratch: Path, seconds: float) -> list[str]:
    """A CUDA error spoils its whole process. Only without a GPU is it forked, since imports can start CUDA."""
    multiprocessing.set_forkserver_preload([__name__, "cgpo_lightning.commands.training"])
    context: Any = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    result = scratch / "result.txt"
    result.unlink(missing_ok=True)
    (process := context.Process(target=_check, args=(name, device, scratch, result))).start()
    try:
        process.join(seconds)
    finally:
        if overdue := process.is_alive():
            for member in (*psutil.Process(process.pid).children(recursive=True), process):
                member.kill()
        process.join()
    if result.exists():
        return result.read_text(encoding="utf-8").split(" ", 1)
    return ["FAILED", f"it took over {seconds:g} s" if overdue else f"its process ended with status {process.exitcode}"]


def _check(name: str, device: str, scratch: Path, result: Path) -> None:
    os.environ["XDG_CACHE_HOME"] = str(scratch)
    with (scratch / "log.txt").open("w+", encoding="utf-8") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        try:
            verdict = f"ok {CHECKS[name](Checks(device, scratch))}"
        except Skipped as reason:
            verdict = f"skipped {reason}"
        except SystemExit:  # a command has printed its error
            verdict = f"FAILED {(scratch / 'log.txt').read_text(errors='replace').strip().splitlines()[-1][:400]}"
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{Path(place.filename).name}, line {place.lineno}"
            verdict = f"FAILED {type(error).__name__} in {where}: {first_line(error)[:300]}"
    result.write_text(verdict, encoding="utf-8")
