"""Wrote version-1.tar.xz. It runs only against commit 1ccfa69, with that commit's `tests` folder on PYTHONPATH."""

import contextlib
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import tiny

from cgpo_lightning import rewards
from cgpo_lightning.rewards.interface import _source

CONFIG = {
    "model": {"policy": "policy", "learning_rate": 1e-3},
    "data": {
        "problems": "arithmetic:12",
        "validation_problems": "arithmetic:validation:4",
        "reward": "LogitsReward",
        "max_new_tokens": 12,
        "pairs_per_step": 4,
        "validation_fraction": 0.25,
        "shard_size": 8,
        "cache_dir": "cache",
    },
    "trainer": {"max_steps": 4, "precision": "32-true"},
    "checkpoint": {"every_n_steps": 2},
}
BF16 = "--trainer.precision=bf16-mixed"
RUNS = {
    "fp32": [],
    "bf16": [BF16],
    "lora": ["--model.lora_rank=2"],
    "8bit": [BF16, "--model.optimizer=adamw_8bit"],
    "stochastic": [BF16, "--model.optimizer=adamw_8bit_stochastic"],
}


def cgpo(*arguments):
    subprocess.run([sys.executable, "-m", "cgpo_lightning", *arguments], check=True)


def anonymous(member):
    member.uname = member.gname = ""
    return None if member.name.endswith(".lock") else member


archive, folder = Path(__file__).with_name("version-1.tar.xz").absolute(), Path("/tmp/version-1")
folder.mkdir()
with contextlib.chdir(folder):
    tiny.save_model("policy", hidden_size=16, intermediate_size=32, num_hidden_layers=1, initializer_range=0.1)
    Path("config.yaml").write_text(json.dumps(CONFIG))
    for name, options in RUNS.items():
        cgpo("fit", "--config=config.yaml", f"--trainer.default_root_dir={name}", *options)
    for name in ("pairs.jsonl", "pairs.parquet"):
        cgpo("build", "--config=config.yaml", f"--output={name}")
    evaluation = ["--model=policy", "--benchmark=arithmetic:6", "--max_new_tokens=12", "--precision=fp32"]
    cgpo("evaluate", *evaluation, "--cache_dir=cache", "--output=results.jsonl")
    kinds = [getattr(rewards, name) for name in rewards.__all__ if name not in ("Fork", "Reward")]
    sources = {k.__name__: [_source(base) for base in k.__mro__ if base not in rewards.Reward.__mro__] for k in kinds}
    Path("reward_sources.json").write_text(json.dumps(sources))
    shutil.rmtree(next(Path("cache").glob("hashes-*")))  # these are named after this folder's paths and times
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(".", filter=anonymous)
