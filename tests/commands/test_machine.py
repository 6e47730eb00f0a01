"""The traps in setting up a GPU machine, with its parts mocked."""

import os
import re
import shlex
import sys
import types
from pathlib import Path

import flash_stand_in
import lightning_utilities.core.rank_zero
import pytest
import tiny
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import rank_zero_only
from torch.distributed.run import parse_args

from cgpo_lightning import CGPODataModule, CGPOError, CGPOModule
from cgpo_lightning.callbacks import checks
from cgpo_lightning.cli import main
from cgpo_lightning.commands.training import Command
from cgpo_lightning.log import log
from cgpo_lightning.models import attention, backbone, devices
from cgpo_lightning.rewards import LogitsReward
from cgpo_lightning.training import scoring

CUDA = torch.device("cuda")
SCALING = (Path(__file__).parents[2] / "docs/scaling.md").read_text()


@pytest.fixture
def a_gpu_that_torch_cannot_use(tmp_path):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA H100, 535.104'\n")
    tool.chmod(0o755)
    os.environ["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    del os.environ["CUDA_VISIBLE_DEVICES"]


@pytest.mark.parametrize("verb", ["fit", "evaluate"])
@pytest.mark.parametrize(("build", "cause"), [("13.0", "driver .* is too old.* 580"), (None, "a build without CUDA")])
def test_a_gpu_that_torch_cannot_use_is_an_error(
    llama, a_gpu_that_torch_cannot_use, monkeypatch, capsys, verb, build, cause
):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")

    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "init", init)
    evaluate = [f"--model={llama}", "--benchmark=arithmetic:2", "--output=out.jsonl"]
    with pytest.raises(SystemExit):
        main([verb, *(evaluate if verb == "evaluate" else [f"--model.policy={llama}", "--data.problems=arithmetic:2"])])
    assert re.search(rf"NVIDIA H100, driver 535.104.*{cause}", capsys.readouterr().err)


def test_the_cpu_can_be_asked_for_and_the_first_line_says_where_it_runs(llama, a_gpu_that_torch_cannot_use, capsys):
    options = [f"--model.policy={llama}", f"--data.pairs={tiny.write_jsonl('pairs.jsonl', tiny.make_pairs(2))}"]
    main(["fit", *options, "--trainer.accelerator=cpu", "--trainer.precision=32-true", "--trainer.max_steps=1"])
    assert capsys.readouterr().out.startswith("Running on the CPU (threads: 1), in fp32, with plain matrix products")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert devices.default_device().type == "cpu"


def test_a_card_older_than_the_build_is_an_error(monkeypatch):
    card = {"is_available": True, "get_arch_list": ["sm_75", "sm_90a"], "get_device_capability": (7, 0)}
    for name, value in (card | {"get_device_name": "Tesla V100"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    with pytest.raises(CGPOError, match="no kernels for the Tesla V100"):
        devices.default_device()


def test_a_missing_compiler_is_found_before_anything_is_built(llama):
    os.environ |= {"CC": "no-such-cc", "CXX": "no-such-cxx"}
    options = CGPOModule(llama).options
    with pytest.raises(CGPOError, match=r"no-such-cc.*model\.compile=false"):
        checks._require_compiler(CUDA, options, "torch")
    checks._require_compiler(CUDA, CGPOModule(llama, compile=False).options, "torch")
    with pytest.raises(CGPOError, match="compiles its update, which needs a compiler"):
        tiny.fit(llama, tiny.make_pairs(2), {"optimizer": "adamw_8bit_stochastic"}, precision="bf16-mixed")
    assert not Path("runs").exists()


@pytest.mark.parametrize("source", ["", "raise ImportError('undefined symbol')", "raise OSError('libcudart.so.12')"])
def test_a_foreign_or_broken_flash_attn_leaves_pytorchs_kernel(monkeypatch, tmp_path, source):
    (tmp_path / "flash_attn.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "flash_attn", types.ModuleType("flash_attn"))
    del sys.modules["flash_attn"]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert attention.usable_kernels(CUDA, torch.bfloat16) == [attention.TORCH_FLASH, attention.BLOCKED]


def test_a_flash_attn_that_fails_when_it_is_called_leaves_pytorchs_kernel(llama, monkeypatch):
    flash_stand_in.install(monkeypatch, attention.FLASH_ATTN)
    monkeypatch.setattr(backbone, "usable_kernels", lambda *_: [attention.FLASH_ATTN, attention.TORCH_FLASH])
    sys.modules["flash_attn"].flash_attn_varlen_func = None
    assert tiny.fast_model(llama).kernel == attention.TORCH_FLASH


@pytest.mark.parametrize("slurm", [{}, {"NTASKS_PER_NODE": "1"}, {"NTASKS": "2", "NNODES": "2", "NODEID": "1"}])
def test_one_slurm_task_on_a_node_starts_a_process_for_each_device(llama, slurm, monkeypatch):
    for ranked in (rank_zero_only, lightning_utilities.core.rank_zero.rank_zero_only):
        monkeypatch.setattr(ranked, "rank", 0)  # a Trainer sets these for the whole process
    monkeypatch.setattr(log, "disabled", False)
    job = {"NTASKS": "1", "NNODES": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0", "JOB_ID": "7", "JOB_NAME": "fit"}
    os.environ |= {f"SLURM_{name}": value for name, value in (job | {"NODELIST": "node[3-4]"} | slurm).items()}
    nodes = os.environ["SLURM_NNODES"]
    trainer = Command("fit", [f"--model.policy={llama}", "--trainer.devices=4", f"--trainer.num_nodes={nodes}"]).trainer
    assert isinstance(cluster := trainer.strategy.cluster_environment, LightningEnvironment)
    assert (trainer.world_size, trainer.node_rank) == (4 * int(nodes), int(nodes) - 1)
    assert not cluster.creates_processes_externally and (nodes == "1" or cluster.main_address == "node3")
    with pytest.raises(CGPOError, match=f"Set trainer.num_nodes={nodes}"):
        Command("fit", [f"--model.policy={llama}", "--trainer.num_nodes=3"])
    if not slurm:
        with pytest.raises(CGPOError, match="SLURM started 1 tasks for 4 devices"):
            checks.check_trainer(tiny.make_trainer(devices=4))


def test_the_documented_commands_leave_time_to_save_and_install_flash_attn_without_isolation():
    [command] = re.findall(r"(?ms)^torchrun (.*?)\n```", SCALING)
    launcher = parse_args(shlex.split(command.replace("\\\n", " ")))
    assert "SIGUSR1" in launcher.signals_to_handle and launcher.training_script == "cgpo_lightning"
    assert "TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600" in SCALING and "--signal=SIGUSR1@600" in SCALING
    assert "pip install flash-attn --no-build-isolation" in SCALING


def test_running_out_of_memory_halves_the_budget_and_repeats_the_step(llama, monkeypatch):
    pairs, seen, branches, calls = tiny.make_pairs(40), tiny.Gradients(), scoring._branches, []

    def fail_in_the_second_micro_batch(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return branches(*arguments)

    monkeypatch.setattr(scoring, "_branches", fail_in_the_second_micro_batch)
    module = tiny.fit(llama, pairs, {"token_budget": 400}, max_steps=1, callbacks=[seen])
    assert module.trainer.datamodule.run.notes()["token_budget"] == 200
    assert tiny.relative_error(seen.steps[0], tiny.plain_dpo(llama, pairs, steps=1)[1][0]) < 1e-5


def test_fast_dev_run_builds_only_what_it_needs_and_a_later_fit_gets_everything(llama):
    data = CGPODataModule(
        llama, problems=tiny.make_problems(90), reward=LogitsReward(), max_new_tokens=3, pairs_per_step=20
    )
    tiny.make_trainer(fast_dev_run=2).fit(CGPOModule(llama), datamodule=data)
    assert data.store.summary.responses == 40
    tiny.make_trainer(max_steps=1).fit(CGPOModule(llama), datamodule=data)
    assert data.store.summary.responses == 90
