"""Rewards and callbacks that tests name by class_path, also from other processes."""

import os
import signal
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback

from cgpo_lightning import CGPODataModule, CGPOModule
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


class IPO(CGPOModule):
    def __init__(self, policy: str, target: float = 0.5, **options):
        super().__init__(policy, **options)

    def loss(self, branches):
        chosen, rejected = branches.pairs()
        margin = chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length
        return chosen.mean_by_prefix((margin - self.hparams.target) ** 2)


class WithOwnParameter(CGPOModule):
    """One parameter is used by the loss, and one by a term that is added to the step."""

    def __init__(self, policy: str, **options):
        super().__init__(policy, **options)
        self.scale, self.offset = torch.nn.Parameter(torch.ones(())), torch.nn.Parameter(torch.zeros(2))

    def loss(self, branches):
        return super().loss(branches) * self.scale

    def training_step(self, step, batch_idx):
        return super().training_step(step, batch_idx) + (self.offset - 1).square().sum()


class OwnData(CGPODataModule):
    pass


def first_and_last(confidences):
    return [0, len(confidences) - 1]


class Remote(LogitsReward):
    def __init__(self, api_key: str, url: str, pin: int):
        self.api_key, self.url, self.pin = api_key, url, pin
