"""Wrote version-2.tar.xz, with Python 3.12, torch 2.11 and transformers 5.17.

It runs only against commit 94af44c, with that commit's `tests` folder on PYTHONPATH.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import tiny

TASK = '''\
import os
import signal

from lightning.pytorch import Callback

from cgpo_lightning.rewards import Reward


def check(response, row):
    return (len(response) + int(row["answer"])) % 3 > 0


class ByToken(Reward):
    def score(self, forks):
        return [[token % 3 for token in fork.candidate_ids] for fork in forks]


class Stop(Callback):
    """Signals the run during the second step of the epoch that STOP_IN names."""

    def on_train_batch_start(self, trainer, module, batch, index):
        if (str(trainer.current_epoch), index) == (os.environ.get("STOP_IN"), 1):
            os.kill(os.getpid(), signal.SIGTERM)
'''
CONFIG = {
    "model": {"policy": "policy", "learning_rate": 1e-3},
    "data": {
        "problems": "arithmetic:48",
        "validation_problems": "arithmetic:validation:6",
        "checker": "task.check",
        "max_new_tokens": 48,
        "pairs_per_step": 3,
        "shard_size": 16,
        "cache_dir": "cache",
    },
    "trainer": {"precision": "32-true", "callbacks": ["task.Stop"]},
    "checkpoint": {"keep": 1},
}
PAPER = ["--data.limit=12", "--trainer.max_epochs=2"]


def cgpo(*arguments, stop_in=""):
    done = subprocess.run([sys.executable, "-m", "cgpo_lightning", *arguments], env=os.environ | {"STOP_IN": stop_in})
    assert done.returncode == (143 if stop_in else 0)


def fit(name, *options, stop_in=""):
    cgpo("fit", "--config=config.yaml", f"--trainer.default_root_dir={name}", *options, stop_in=stop_in)


def anonymous(member):
    member.uname = member.gname = ""
    return None if member.name.endswith((".lock", "__pycache__")) else member


archive, folder = Path(__file__).with_name("version-2.tar.xz").absolute(), Path("/tmp/version-2")
folder.mkdir()
with contextlib.chdir(folder):
    tiny.save_model("policy", hidden_size=16, intermediate_size=32, num_hidden_layers=1, initializer_range=0.1)
    Path("config.yaml").write_text(json.dumps(CONFIG))
    Path("task.py").write_text(TASK)
    fit("finished", "--data.rounds=3", "--checkpoint.keep=2")
    fit("stopped", "--data.rounds=3", stop_in="1")
    fit("paper-finished", *PAPER, "--data.reward=task.ByToken")
    fit("paper-stopped", *PAPER, "--data.reward=task.ByToken", stop_in="0")
    for name in ("trees.jsonl", "trees.parquet"):
        cgpo("build", "--config=config.yaml", f"--output={name}")
    cgpo("build", "--config=config.yaml", "--data.reward=LogitsReward", "--output=pairs.jsonl")
    evaluation = ["--model=policy", "--benchmark=arithmetic:6", "--max_new_tokens=12", "--precision=fp32"]
    cgpo("evaluate", *evaluation, "--checker=task.check", "--cache_dir=cache", "--output=results.jsonl")
    shutil.rmtree(next(Path("cache").glob("hashes-*")))  # these are named after this folder's paths and times
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(".", filter=anonymous)
