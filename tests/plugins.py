"""Rewards and callbacks that tests name by class_path, also from other processes."""

import os
import signal
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback

from cgpo_lightning.rewards import LogitsReward, Reward


class ByToken(Reward):
    """Scores that have ties, and that do not follow the probabilities."""

    def score(self, forks):
        return [[token % 3 for token in fork.candidate_ids] for fork in forks]


class Scripted(LogitsReward):
    """Logs each call to calls.txt. The environment, which is no part of the cache key, makes it slow or fatal."""

    def score(self, forks):
        with Path("calls.txt").open("a") as file:
            file.write(f"{os.getpid()} {forks[0].seed}\n")
        if len(Path("calls.txt").read_text().splitlines()) == int(os.environ.get("KILL_AT_CALL", -1)):
            os.kill(os.getpid(), signal.SIGKILL)
        if os.environ.get("FAIL_ON_RANK") == os.environ.get("LOCAL_RANK", "0"):
            raise RuntimeError("this reward broke")
        time.sleep(float(os.environ.get("SLEEP", 0)))
        return super().score(forks)


class Interrupt(Callback):
    """With INTERRUPT="SIGNAL step place rank", signals this process at the start of that step or while it is saved."""

    def on_train_batch_start(self, trainer, *_):
        name, step, place, rank = os.environ.get("INTERRUPT", "none -1 none 0").split()
        if (trainer.global_step + 1, trainer.global_rank) != (int(step), int(rank)):
            return

        def send(*_):
            os.kill(os.getpid(), getattr(signal, name))

        if place == "saving":
            save = torch.save
            torch.save = lambda value, path, **k: send() if str(path).endswith("meta.pt") else save(value, path, **k)
        else:
            send()
