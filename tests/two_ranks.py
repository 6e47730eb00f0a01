"""Runs as each of two CPU ranks. Many fits share the one start, which is most of the cost."""

import gc
import os
import sys
from datetime import timedelta
from pathlib import Path

import tiny
import torch
from lightning.pytorch.strategies import DDPStrategy
from plugins import ByToken, Scripted, WithOwnParameter

from cgpo_lightning import CGPOError, CGPOStrategy, RunCheckpoint
from cgpo_lightning.training import sharding

llama, wide, hybrid, one_rank_checkpoint = sys.argv[1:]
results = {}
SAVED = {"callbacks": [RunCheckpoint(1, keep=9)], "enable_checkpointing": True}


def fit(name, strategy, folder, pairs, model=None, data=None, callbacks=(), **trainer):
    gc.freeze()  # or each freeing of a model would walk the libraries' objects
    seen, data = tiny.Gradients(), {"cache_dir": f"cache-{name}"} | (data or {})
    strategy = (CGPOStrategy if strategy == "fsdp" else DDPStrategy)(timeout=timedelta(seconds=5))
    trainer = {"max_steps": 3, "devices": 2, "strategy": strategy, "callbacks": [seen, *callbacks]} | trainer
    module = tiny.fit(folder, pairs, {"token_budget": 50} | (model or {}), data, **trainer)
    results[name] = {
        "gradients": seen.steps,
        "weights": tiny.weights(module),
        "run": module.trainer.datamodule.run.folder,
        "reference": module.trainer.datamodule.store.reference,
        "inv_freq": module.model.hf.model.rotary_emb.inv_freq,
    }
    return module


torch.distributed.init_process_group("gloo")
for strategy in ("fsdp", "ddp"):
    for count in (1, 3, 7):
        fit(f"{strategy}-{count}", strategy, llama, f"{count}.jsonl", gradient_clip_val=0.05, **SAVED)
    fit(f"{strategy}-from-one", strategy, llama, "7.jsonl", gradient_clip_val=0.05, ckpt_path=one_rank_checkpoint)
    module = fit(f"{strategy}-own", strategy, llama, "7.jsonl", kind=WithOwnParameter, gradient_clip_val=0.05, **SAVED)
    results[f"{strategy}-own"]["of each rank"] = module.model.ranks.gather(
        [module.scale.item(), *module.offset.tolist()]
    )
    fit(f"{strategy}-bf16", strategy, wide, "7.jsonl", precision="bf16-mixed").export(f"{strategy}-export")
fit(
    "resident",
    "fsdp",
    llama,
    "7.jsonl",
    {"reference": "resident", "activation_checkpointing": True},
    gradient_clip_val=0.05,
)
fit("hybrid", "fsdp", hybrid, "3.jsonl", data={"validation_problems": "arithmetic:1", "max_new_tokens": 5})

torch.compiler.set_stance("force_eager")  # torchao would compile its update for every shape
for optimizer in ("adamw_8bit", "adamw_8bit_stochastic"):
    options = {"model": {"optimizer": optimizer}, "precision": "bf16-mixed"}
    run = fit(optimizer, "fsdp", wide, "3.jsonl", **options, **SAVED).trainer.datamodule.run
    fit(f"{optimizer}-resumed", "fsdp", wide, "3.jsonl", **options, ckpt_path=run.checkpoints / "step-1.ckpt")

for name, problems, model in [
    ("copy", 5, {}),
    ("idle", 1, {}),
    ("lora", 5, {"lora_rank": 2}),
    ("lockstep", 5, {}),
    ("lockstep-idle", 1, {}),
]:
    if name == "lockstep":
        sharding.has_room_for = lambda _: False
    data = {"validation_problems": f"arithmetic:{problems}", "max_new_tokens": 40, "validation_fraction": 0.2}
    fit(f"accuracy-{name}", "fsdp", llama, "7.jsonl", model, data)

rounds = {"problems": "arithmetic:9", "reward": ByToken(), "max_new_tokens": 9, "rounds": 3}
fit("lockstep-rounds", "fsdp", llama, None, data=rounds, max_epochs=1)

for name, options in {
    "unshared": {"data": {"cache_dir": f"own-{os.environ['RANK']}"}},
    "qlora": {"model": {"lora_rank": 2, "quantization": "4bit"}},
}.items():
    try:
        fit(name, "fsdp", llama, "7.jsonl", **options)
    except CGPOError as error:
        results[name] = str(error)

# One shard, so one rank works for longer than the time-out while the other has nothing to do.
os.environ["SLEEP"] = "8"
torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=5))
fit(
    "slow-build",
    "fsdp",
    llama,
    None,
    data={"problems": "arithmetic:3", "reward": Scripted(), "max_new_tokens": 4},
    max_steps=1,
)

if os.environ["RANK"] == "0":
    torch.save(results, Path("results.pt"))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
