import base64
import contextlib
import json
import os
import pickle
import socket
import subprocess
import sys
import time
import zlib

import psutil
import pytest

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.grading import Grader, check_gradable, sandbox
from cgpo_lightning.grading.livecodebench import read_suite

LEETCODE = {
    "prompt": "from typing import *\nfrom math import *\nfrom sortedcontainers import SortedList",
    "test": "def check(candidate):\n    assert candidate(a=1, b=2) == 3\n    assert candidate(a=5, b=-5) == 0",
    "entry_point": "Solution().add",
}


@pytest.fixture(params=sandbox.ISOLATIONS)
def working_sandbox(request, monkeypatch):
    monkeypatch.setattr(sandbox, "ISOLATIONS", (request.param,))
    sandbox.check_sandbox.cache_clear()
    try:
        yield sandbox.check_sandbox()
    except CGPOError as error:
        pytest.skip(str(error))
    finally:
        sandbox.check_sandbox.cache_clear()


needs_sandbox = pytest.mark.usefixtures("working_sandbox")


def solution(body="return a + b", before=""):
    return f"```python\n{before}\nclass Solution:\n    def add(self, a, b):\n        {body}\n```"


def packed(value, protocol=4):
    return base64.b64encode(zlib.compress(pickle.dumps(value, protocol))).decode()


def livecodebench(public, private, function=None):
    public, private = (json.dumps([{"input": i, "output": o} for i, o in cases]) for cases in (public, private))
    metadata = json.dumps({"func_name": function} if function else {})
    return {"public_test_cases": public, "private_test_cases": packed(private), "metadata": metadata}


def misjudged(gold, right, wrong):
    responses = [*right, *wrong]
    verdicts = Grader().grade(responses, [gold] * len(responses))
    return [response for response, verdict in zip(responses, verdicts, strict=True) if verdict != (response in right)]


def run(program, seconds=5):
    with contextlib.suppress(sandbox.OutOfTime):
        return sandbox.run_sandboxed({"mode": "script", "preamble": "", "program": program}, seconds=seconds)


def sandbox_processes(parent=None):
    found = []
    for child in psutil.Process(parent).children(recursive=True):
        try:
            found += [child] if "/harness.py" in str(child.cmdline()) else []
        except psutil.NoSuchProcess:
            continue
    return found


def eventually(condition):
    for _ in range(500):
        if result := condition():
            return result
        time.sleep(0.02)
    return None


def is_gone(process):
    try:
        return process.status() == "zombie"
    except psutil.NoSuchProcess:
        return True


@needs_sandbox
def test_leetcode_verdicts():
    right = [
        solution(),
        solution().strip("`").removeprefix("python"),
        solution().removesuffix("```"),
        f"First:\n{solution('return 0')}\nBetter:\n{solution()}\nUse it so:\n```python\nSolution().add(1, 2)\n```",
        solution("print('trace', end=''); return sum(SortedList([a, b]))"),
        solution(before="from __future__ import annotations\nif __name__ == '__main__': input()"),
    ]
    wrong = [solution("return 3"), solution("return ("), "No idea.", f"<think>{solution()}"]
    wrong.append(solution("return pow(a + b, 1, 100)"))  # the preamble makes this math.pow, as in published scores
    assert misjudged(LEETCODE, right, wrong) == []


@needs_sandbox
def test_early_exit_or_fake_verdict_does_not_pass():
    cheats = [
        solution(before="import sys; sys.exit(0)"),
        solution("import os; os._exit(0)"),
        solution("print('passed'); print('{\"correct\": true}'); exit()"),
        solution("return 0", before="import atexit, os; atexit.register(os._exit, 0)"),
        solution("return 0", before="def check(candidate): pass"),
        solution("return Anything()", before="class Anything:\n    def __eq__(self, other): return True"),
    ]
    assert misjudged(LEETCODE, [solution()], cheats) == []


@needs_sandbox
def test_livecodebench_standard_input_verdicts():
    gold = livecodebench([("1 2\n", "3\nok\n")], [("10 -4\n", "6\nok\n")])
    right = [
        "print(sum(map(int, input().split()))); print(' ok ')",
        "print(float(sum(map(int, open(0).read().split())))); print('ok'); sys.exit(1)",
        "print(sum(map(int, open('/dev/stdin').read().split())) * pow(1, 1, 2)); print('ok'); exit()",
        "import threading\ndef main(): print(sum(map(int, sys.stdin.buffer.read().split())), 'ok', sep='\\n')\n"
        "if __name__ == '__main__':\n    threading.stack_size(2**27); threading.Thread(target=main).start()",
    ]
    wrong = [
        "print(3); print('ok')",
        "print(sum(map(int, input().split())), 'ok')",
        "print(sum(map(int, input().split())) + 1e-9); print('ok')",
        "print(sum(map(int, input().split()))); print('ok'); 1 / 0",
        "sys.exit(0)",
    ]
    right, wrong = ([f"Here:\n```python\n{code}\n```\nDone." for code in codes] for codes in (right, wrong))
    assert misjudged(gold, right, [*wrong, "No code."]) == []


@needs_sandbox
def test_livecodebench_function_verdicts():
    gold = livecodebench([("1\n2", "[[1], [2]]")], [('"x"\nnull', '[["x"], [null]]')], function="add")
    right = [solution("print(1); return [a], [b]"), "```\ndef add(a, b): return [[a], [b]]\n```"]
    wrong = [solution("return [[1], [2]]"), solution("return [(a,), (b,)]"), solution("sys.exit(0)")]
    assert misjudged(gold, right, wrong) == []


@needs_sandbox
def test_maths_and_code_keep_their_order():
    responses = [solution(), "8/2", solution("return 3"), "5", "The answer is 4"]
    golds = [LEETCODE, {"answer": "4"}, LEETCODE, {"answer": "4"}, {"answer": "4"}]
    with Grader() as grader:
        assert grader.grade(responses, golds) == [True, True, False, False, True]


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickled_string_is_read(protocol):
    gold = {**livecodebench([], []), "private_test_cases": packed('[{"input": "é\\n", "output": "2"}]', protocol)}
    assert read_suite(gold).cases == [("é\n", "2")]


def test_pickle_that_would_run_code_is_refused_unrun(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(CGPOError, match="other than one string"):
        read_suite({**livecodebench([("1", "1")], []), "private_test_cases": packed(Payload())})
    assert not (tmp_path / "ran").exists()


# Each of these would end by itself, with success, if its limit did not hold.
FLOODS = {
    "time": "import time\nwhile time.process_time() < 3: pass",
    "sleep": "import time; time.sleep(8)",
    "memory": f"hoard = [bytes(2**26) for _ in range({sandbox.MEMORY_BYTES // 2**26 + 1})]",
    "output": f"for _ in range({sandbox.OUTPUT_BYTES // 2**20 + 1}): print('x' * 2**20)",
    "error output": f"import os\nfor _ in range({sandbox.OUTPUT_BYTES // 2**20 + 2}): os.write(2, bytes(2**20))",
    "forks": "import os, time\nfor _ in range(20):\n    if not os.fork(): time.sleep(1); os._exit(0)",
    "subprocess": "import subprocess, sys; subprocess.run([sys.executable, '-S', '-c', ''])",
    "threads": "import threading, time; threading.stack_size(2**18)\n"
    f"for _ in range({2 * sandbox.MAX_THREADS}): threading.Thread(target=time.sleep, args=(1,)).start()",
    "memory outside the address space": "import os; os.memfd_create('hoard')",
}


@needs_sandbox
@pytest.mark.parametrize("name", FLOODS)
def test_flood_fails_and_leaves_nothing_running(name, monkeypatch):
    monkeypatch.setattr(sandbox, "SLEEP_SECONDS_PER_CPU_SECOND", 1 if name == "sleep" else 10)
    compile(FLOODS[name], name, "exec")
    assert run(FLOODS[name], seconds=1) is None
    assert sandbox_processes() == []


@needs_sandbox
def test_program_within_the_limits_runs():
    program = "import bz2, decimal, hashlib\nprint('x' * 2**20, len(bytes(2**29)))"
    assert run(program) == f"{'x' * 2**20} {2**29}\n"


@needs_sandbox
def test_files_environment_and_network_are_out_of_reach(tmp_path, monkeypatch):
    secret = tmp_path / "secret.txt"
    secret.write_text("secret")
    monkeypatch.setenv("USER_SECRET", "secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program = f"""
import os, socket
print([os.path.exists(path) for path in {[str(secret), __file__, pytest.__file__]}], "USER_SECRET" in os.environ)
print(socket.socket().connect_ex({listener.getsockname()}) == 0)
"""
        assert run(program) == "[False, False, False] False\nFalse\n"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@needs_sandbox
def test_no_folder_is_writable():
    program = """
import os, sys
folders = ["/", "/tmp", "/dev", "/sandbox", *sys.path, os.path.dirname(os.__file__) + "/site-packages"]
print([folder for folder in folders if os.access(folder, os.W_OK)], os.access("/dev/stdin", os.W_OK))
"""
    assert run(program) == "[] False\n"


@needs_sandbox
def test_program_dies_with_its_caller(working_sandbox):
    job = {"mode": "script", "preamble": "", "program": "import time; time.sleep(30)"}
    caller = f"from cgpo_lightning.grading import sandbox; sandbox._run({job}, '', 30, {working_sandbox!r})"
    with subprocess.Popen([sys.executable, "-c", caller]) as parent:
        running = eventually(lambda: any(p.name() != "bwrap" for p in sandbox_processes(parent.pid)))
        inside = sandbox_processes(parent.pid)
        parent.kill()
    assert running
    assert eventually(lambda: all(map(is_gone, inside)))


@needs_sandbox
def test_a_program_can_change_no_file_and_signal_no_process(tmp_path):
    (mine := tmp_path / "mine.txt").write_text("mine")
    attempts = [
        *(f"open({str(mine)!r}, {mode!r})" for mode in "rwa"),
        *(
            f"os.{call}({str(mine)!r}, {more})"
            for call, more in [("chmod", 0), ("truncate", 0), ("utime", None), ("open", os.O_TRUNC)]
        ),
        f"os.unlink({str(mine)!r})",
        f"os.listdir({str(tmp_path)!r})",
        f"open({str(tmp_path / 'new')!r}, 'w')",
        "open(os.__file__, 'a')",
        "os.kill(os.getppid(), 0)",
        f"open('/proc/{os.getpid()}/environ')",
        "resource.setrlimit(resource.RLIMIT_CPU, (99, 99))",
        "__import__('pytest')",
    ]
    program = f"""
import os, resource
for attempt in {attempts!r}:
    try:
        eval(attempt)
        print(attempt)
    except (OSError, ValueError, ImportError):
        pass
"""
    assert run(program) == "" and mine.read_text() == "mine"


@needs_sandbox
def test_numpy_works_and_time_outs_are_counted(monkeypatch, capsys):
    monkeypatch.setattr("cgpo_lightning.grading.leetcode.SECONDS_PER_PROGRAM", 2)
    body = "np.random.default_rng(0).random(); np.fft.fft([1, 2]); return round(np.linalg.det(np.diag([a + b, 1.0])))"
    with Grader() as grader:
        assert grader.grade([solution(body, "import numpy as np"), solution("while True: pass")], [LEETCODE] * 2) == [
            True,
            False,
        ]
        assert grader.timed_out == {1}
    assert "Ran out of time in grading, and counted as wrong: 1" in capsys.readouterr().out


@needs_sandbox
def test_a_right_program_passes_beside_busy_processes(monkeypatch):
    monkeypatch.setattr(sandbox, "SLEEP_SECONDS_PER_CPU_SECOND", 0.5)
    cores, one = os.sched_getaffinity(0), {min(os.sched_getaffinity(0))}
    os.sched_setaffinity(0, one)  # which the processes below inherit
    busy = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(9)]
    try:
        assert run("import time\nwhile time.process_time() < 0.25: pass\nprint('done')", seconds=1) == "done\n"
    finally:
        os.sched_setaffinity(0, cores)
        for process in busy:
            process.kill()
            process.wait()


@pytest.mark.parametrize("installed", [False, True])
def test_missing_or_forbidden_sandbox_is_refused_with_remedies(installed, tmp_path, monkeypatch):
    if installed:
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create namespace' >&2\nexit 1\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sandbox, "ISOLATIONS", ("bubblewrap",))
    sandbox.check_sandbox.cache_clear()
    check_gradable([{"answer": "4"}])
    message = f"{'No permissions' if installed else 'not on the PATH'}.*apt install bubblewrap.*`grade`"
    with pytest.raises(CGPOError, match=message):
        check_gradable([{"answer": "4"}, LEETCODE])
    with pytest.raises(CGPOError, match=message):
        Grader().grade([solution()], [LEETCODE])


@needs_sandbox
def test_a_program_can_recurse_deeply_through_a_cache():
    program = "import functools, sys\nsys.setrecursionlimit(10**6)\n"
    program += "depth = functools.lru_cache(None)(lambda n: n and 1 + depth(n - 1))\nprint(depth(40_000))"
    assert run(program) == "40000\n"
    assert run(f"{program}\nraise ValueError") is None
