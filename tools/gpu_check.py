"""Compare every CUDA path with the plain one, then time a 7B shape. Random weights; no network.

With `--device cpu` the same steps run at toy size, and those that need a GPU are named as skipped.
"""

import argparse
import csv
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import traceback
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from workloads import make_pairs, save_random_model

from cgpo_lightning.cli import main as cgpo
from cgpo_lightning.models.attention import BLOCKED, FLASH_ATTN, TORCH_FLASH
from cgpo_lightning.models.memory import release_memory
from cgpo_lightning.models.source import ModelSource, Placement
from cgpo_lightning.sampling.interface import Decoding, Request
from cgpo_lightning.sampling.responder import make_sampler
from cgpo_lightning.storage.tables import write_jsonl
from cgpo_lightning.training.model import TrainableModel
from cgpo_lightning.training.options import ModelOptions
from cgpo_lightning.training.ranks import Ranks


class Skipped(Exception):
    pass


def need(condition, what):
    if not condition:
        raise Skipped(f"needs {what}")


def within(value, limit, what):
    assert value <= limit, f"{what} is {value:.3g}, over {limit}"
    return f"{what} {value:.2g}"


def relative_error(actual, expected):
    actual, expected = (torch.cat([tensor.float().flatten() for tensor in side]) for side in (actual, expected))
    return ((actual - expected).norm() / expected.norm()).item()


class Check:
    def __init__(self, device, scratch):
        self.gpu, self.scratch = device == "cuda", Path(scratch)
        self.device, self.shape = torch.device("cuda:0" if self.gpu else "cpu"), "small" if self.gpu else "toy"
        # Large weights make attention sharp, so that a wrong mask shows.
        spread = {"initializer_range": 0.06 if self.gpu else 0.15}
        self.models = {
            w: save_random_model(self.scratch / f"w{w}", self.shape, sliding_window=w, **spread) for w in (None, 48)
        }
        self.pairs = list(make_pairs("maths", 12, 1000))
        write_jsonl(self.scratch / "pairs.jsonl", self.pairs)
        self.baseline = None

    def load(self, window, dtype=torch.bfloat16, **options):
        source, options = ModelSource(self.models[window]), ModelOptions(**{"compile": False} | options)
        model = TrainableModel(source, options, Placement(self.device, dtype), Ranks(self.device))
        assert model.on_tree, "the probe refused the tree"
        return model

    def plain(self, window):
        return AutoModelForCausalLM.from_pretrained(
            self.models[window], dtype=torch.float32, attn_implementation="eager"
        ).to(self.device)

    def plain_logprobs(self, model, prefix, branch):
        logits = model(torch.tensor([prefix + branch], device=self.device)).logits[0, len(prefix) - 1 : -1]
        return logits.log_softmax(-1)[range(len(branch)), branch]

    def against_plain(self, model, window, pairs):
        prefixes = [pair["prefix_ids"] for pair in pairs for _ in range(2)]
        branches = [pair[side] for pair in pairs for side in ("chosen_ids", "rejected_ids")]
        plain, exact = self.plain(window), model.placement.dtype == torch.float32
        expected = torch.cat([self.plain_logprobs(plain, *row) for row in zip(prefixes, branches, strict=True)])
        with model.compute_weights():
            actual = model(model.continuations(prefixes, branches))
        (actual.sum() + expected.sum()).backward()
        within((actual - expected).abs().mean().item(), 1e-3 if exact else 0.05, "log-probability error")
        error = relative_error(*([weight.grad for weight in side.parameters()] for side in (model, plain)))
        model.zero_grad()
        return within(error, 1e-3 if exact else 0.1, "gradient error")

    def attention(self, kernel, dtype):
        need(self.gpu or kernel == BLOCKED, "a GPU")
        need(kernel != FLASH_ATTN or find_spec("flash_attn"), "flash-attn")
        for window in self.models:
            model = self.load(window, dtype)
            model.kernel = kernel
            result = self.against_plain(model, window, self.pairs)
        return result

    def compile(self):
        model = self.load(48, compile=True, activation_checkpointing=True)
        self.against_plain(model, 48, self.pairs[:5])
        with torch.compiler.set_stance("fail_on_recompile"):
            return self.against_plain(model, 48, self.pairs[5:]) + ", and no recompilation at a new length"

    @torch.no_grad()
    def decoding(self, graphs):
        need(self.gpu or not graphs, "a GPU")
        requests = [Request(pair["prefix_ids"], 8 + 9 * n, seed=n) for n, pair in enumerate(self.pairs)]
        for window in self.models:
            model, plain, errors = self.load(window), self.plain(window), []
            with model.compute_weights():
                decoding = Decoding(stop_ids=frozenset(), temperature=1)
                completions = make_sampler(model, 10, graphs=graphs).sample(requests, decoding)
            for request, done in zip(requests, completions, strict=True):
                assert len(done.ids) == request.max_new_tokens
                errors.append(
                    self.plain_logprobs(plain, request.prompt_ids, done.ids).cpu()
                    - torch.tensor(done.confidences).log()
                )
            result = within(torch.cat(errors).abs().mean().item(), 0.05, "log-confidence error")
        return result

    def fit(self, *options, model=None, pairs="pairs.jsonl", own_process=False):
        root = Path(tempfile.mkdtemp(dir=self.scratch))
        arguments = [
            *("fit", f"--model.policy={model or self.models[48]}", f"--data.pairs={self.scratch / pairs}"),
            *(
                "--model.learning_rate=2e-3",
                "--model.schedule=constant",
                "--model.warmup_ratio=0",
                "--model.compile=false",
            ),
            *(f"--trainer.accelerator={self.device.type}", "--trainer.devices=1", "--trainer.precision=bf16-mixed"),
            *("--trainer.max_steps=3", "--trainer.enable_progress_bar=false", f"--trainer.default_root_dir={root}"),
            *(f"--data.cache_dir={self.scratch / 'cache'}", *options),
        ]
        if own_process:
            subprocess.run([sys.executable, "-m", "cgpo_lightning", *arguments], check=True)
        else:
            cgpo(arguments)
        [run] = root.iterdir()
        with (run / "metrics.csv").open() as file:
            return run, [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]

    def training(self, *options, package=None, like_baseline=True):
        need(not package or find_spec(package), package)
        sharded = "--trainer.strategy=fsdp" in options
        run, rows = self.fit(*options, own_process=sharded)
        self.baseline = self.baseline or rows
        within(abs(rows[0]["train/loss"] - math.log(2)), 0.01, "the first loss's distance from ln 2")
        assert rows[-1]["train/loss"] < rows[0]["train/loss"] - 0.01, "the loss does not fall"
        if like_baseline:
            within(
                abs(rows[0]["train/grad_norm"] / self.baseline[0]["train/grad_norm"] - 1), 0.03, "gradient norm error"
            )
            within(abs(rows[-1]["train/margin"] / self.baseline[-1]["train/margin"] - 1), 0.15, "margin error")
        cgpo(["export", f"--checkpoint={run / 'checkpoints/step-3.ckpt'}", f"--output={run / 'again'}"])
        live, stored = (load_file(run / name / "model.safetensors") for name in ("model", "again"))
        within(relative_error(stored.values(), live.values()), 0, "the exports' difference")
        return (
            f"loss {rows[0]['train/loss']:.4f} to {rows[-1]['train/loss']:.4f}; the checkpoint exports the same weights"
        )

    def speed(self):
        need(find_spec("torchao"), "torchao")
        need(not self.gpu or torch.cuda.mem_get_info()[1] > 70e9, "an 80 GB card")
        model = save_random_model(self.scratch / "large", "7b", "cuda") if self.gpu else self.models[None]
        release_memory()
        write_jsonl(self.scratch / "many.jsonl", make_pairs("maths", 128, 1000))
        options = ["--config=hardware/one-gpu", "--model.learning_rate=5e-7", "--trainer.enable_checkpointing=false"]
        run, rows = self.fit(*options, f"--model.compile={json.dumps(self.gpu)}", model=model, pairs="many.jsonl")
        within(abs(rows[0]["train/loss"] - math.log(2)), 0.01, "the first loss's distance from ln 2")
        return (
            f"{rows[-1]['train/tokens_per_second']:,.0f} tree tokens/s, {rows[-1]['train/peak_memory_gib']:.1f} GiB at "
            f"the peak, {json.loads((run / 'run.json').read_text())['token_budget']} tokens a micro-batch"
        )

    def steps(self):
        ranks = f"--trainer.devices={min(2, torch.cuda.device_count()) if self.gpu else 2}"
        lora = ("--model.lora_rank=8",)
        return {
            "attention: blocked, fp32": lambda: self.attention(BLOCKED, torch.float32),
            "attention: PyTorch flash": lambda: self.attention(TORCH_FLASH, torch.bfloat16),
            "attention: flash-attn": lambda: self.attention(FLASH_ATTN, torch.bfloat16),
            "decoding": lambda: self.decoding(graphs=False),
            "decoding: CUDA graphs": lambda: self.decoding(graphs=True),
            "compile": self.compile,
            "AdamW": self.training,
            "FSDP": lambda: self.training("--trainer.strategy=fsdp", ranks),
            "8-bit AdamW": lambda: self.training("--model.optimizer=adamw_8bit", package="bitsandbytes"),
            "stochastic rounding": lambda: self.training("--model.optimizer=adamw_8bit_stochastic", package="torchao"),
            "LoRA": lambda: self.training(*lora, package="peft", like_baseline=False),
            "QLoRA": lambda: self.training(
                *lora, "--model.quantization=4bit", package="bitsandbytes", like_baseline=False
            ),
            "full fine-tune, 7B shape" if self.gpu else "full fine-tune, toy shape": self.speed,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("No GPU is visible. `--device cpu` runs the same steps at toy size.")
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for name, step in Check(device, scratch).steps().items():
            start = time.monotonic()
            try:
                verdict, detail = "ok", step()
            except Skipped as reason:
                verdict, detail = "skipped", reason
            except (Exception, SystemExit) as error:  # the other steps still tell something
                traceback.print_exc()
                verdict, detail = "FAILED", repr(error)[:200]
            lines.append(f"{verdict:<8}{name:<28}{time.monotonic() - start:4.0f} s  {detail}")
            print(lines[-1], flush=True)
            release_memory()
    print("\n" + "\n".join(lines))
    sys.exit(any(line.startswith("FAILED") for line in lines))


if __name__ == "__main__":
    main()
