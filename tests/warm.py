"""Python processes that are forked from one that has made the imports, which take each new process five seconds."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = ["tiny", "cgpo_lightning.commands.training", "transformers.models.llama.modeling_llama"]


class Process:
    """As much of `subprocess.Popen` as the tests use. Both streams go to the output that `communicate` returns."""

    def __init__(self, arguments, env):
        _CONTEXT.set_forkserver_preload(_PRELOADED)
        self.output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = _CONTEXT.Process(target=_run, args=(arguments, env, self.output.name))
        self.process.start()
        self.pid, self.kill = self.process.pid, self.process.kill

    @property
    def returncode(self):
        return self.process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def communicate(self, timeout=None):
        self.process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("python", timeout)
        return Path(self.output.name).read_text(), None


def _run(arguments, env, output):
    gc.freeze()
    os.environ.clear()
    os.environ.update(env)
    multiprocessing.set_start_method(None, force=True)
    file = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    option, target, *rest = arguments
    sys.argv = [option, *rest]
    if option == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, {"__name__": "__main__"})
