"""Make the most of a short time on a GPU: the checks first, and then the benchmarks. It needs no network.

Each step is a process of its own, so one failure hides no other. A call ends within `--minutes`, and the next call
goes on with the steps that `--results` does not hold yet.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from cgpo_lightning.storage.atomic import write_json

ROOT = Path(__file__).parents[1]
DOCTOR, BENCHMARK = ["-m", "cgpo_lightning", "doctor"], ["tools/benchmark.py", "--device=cuda", "--shape=7b"]
TESTS = ["-m", "pytest", "-q", "-m", "gpu", "-n", "8"]  # most of their time goes to compiling
STEPS = {  # each with its limit in seconds
    "doctor": (540, DOCTOR),
    "parity and sampler tests": (300, [*TESTS, "-k", "not test_architectures"]),
    "twelve architectures": (540, [*TESTS, "tests/training/test_architectures.py"]),
    "full fine-tune at 7B": (300, [*DOCTOR, "--large=true", "--only=7B"]),
    "sampling at Mistral-7B's shape": (
        360,
        [*BENCHMARK, "--stages", "decode", "reward", '--peer_sizes={"generate":[256]}'],
    ),
    "training against TRL": (
        560,
        [*BENCHMARK, "--stages=train", "--workloads=maths", '--peer_sizes={"plain":[],"trl":[16]}'],
    ),
    "8,000-token responses at R1-7B's shape": (420, [*BENCHMARK, "--shape=r1-7b", "--stages=long"]),
}


def run(arguments, seconds):
    command, options = [sys.executable, *arguments], {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, text=True, start_new_session=True, **options) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(process.pid, signal.SIGKILL)
            if isinstance(stop, KeyboardInterrupt):
                raise
            output = f"{process.communicate()[0]}\nIt ran out of time."
    return {"passed": process.returncode == 0, "output": output[-6000:]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("runs/gpu-check.json"))
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--again", action="store_true", help="repeat the steps that failed")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="on a CPU, only `cgpo doctor` runs")
    options = parser.parse_args()
    steps = STEPS if options.device == "cuda" else {"doctor, on the CPU": (560, [*DOCTOR, "--device=cpu"])}
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    todo = [name for name in steps if name not in results or (options.again and not results[name]["passed"])]
    end = time.monotonic() + 60 * options.minutes
    for name in list(todo):
        (limit, arguments), start = steps[name], time.monotonic()
        if min(limit, 60 * options.minutes - 1) <= end - start:
            results[name] = run(arguments, min(limit, end - start)) | {"seconds": round(time.monotonic() - start)}
            write_json(options.results, results)
            todo.remove(name)
            print(f"== {name}: {'ok' if results[name]['passed'] else 'FAILED'}\n{results[name]['output']}", flush=True)
    print(f"The results are in {options.results}." + f" Run this again for: {'; '.join(todo)}." * bool(todo))
    sys.exit(not all(result["passed"] for result in results.values()))


if __name__ == "__main__":
    main()
