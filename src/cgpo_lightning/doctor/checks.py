"""Each fast path against the plain one, on small random models. A check returns what it found, or raises."""

import csv
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM

from cgpo_lightning.cli import main as cgpo
from cgpo_lightning.doctor.workloads import make_pairs, save_random_model
from cgpo_lightning.models.attention import BLOCKED, FLASH_ATTN, TORCH_FLASH, usable_kernels
from cgpo_lightning.models.memory import release_memory
from cgpo_lightning.models.source import ModelSource, Placement
from cgpo_lightning.sampling.decode import DecodeLoop
from cgpo_lightning.sampling.interface import Decoding, Request
from cgpo_lightning.storage.tables import write_jsonl
from cgpo_lightning.training.model import TrainableModel
from cgpo_lightning.training.options import ModelOptions
from cgpo_lightning.training.ranks import Ranks

_WINDOWS = (None, 48)
_FIT = {"model.learning_rate": 2e-3, "model.schedule": "constant", "model.warmup_ratio": 0, "model.compile": "false"}
_FIT |= {"trainer.devices": 1, "trainer.precision": "bf16-mixed", "trainer.max_steps": 3}


class Skipped(Exception):
    pass


def need(condition: object, what: str) -> None:
    if not condition:
        raise Skipped(f"needs {what}")


def within(value: float, limit: float, what: str) -> str:
    if not value <= limit:
        raise AssertionError(f"{what} is {value:.3g}, over {limit}")
    return f"{what} {value:.2g}"


def relative_error(actual: Iterable[Any], expected: Iterable[Any]) -> float:
    ours, theirs = (torch.cat([tensor.float().flatten() for tensor in side]) for side in (actual, expected))
    return ((ours - theirs).norm() / theirs.norm()).item()


class Checks:
    def __init__(self, device: str, scratch: Path) -> None:
        self.gpu, self.scratch = device == "cuda", scratch
        self.device = torch.device("cuda:0" if self.gpu else "cpu")
        # Large weights make attention sharp, so that a wrong mask shows.
        shape, spread = ("small", 0.06) if self.gpu else ("toy", 0.15)
        self.models = {
            window: save_random_model(scratch / f"w{window}", shape, sliding_window=window, initializer_range=spread)
            for window in _WINDOWS
        }
        self.pairs = list(make_pairs("maths", 12, 1000))

    def attention(self, kernel: str, dtype: torch.dtype = torch.bfloat16) -> str:
        need(self.gpu or kernel == BLOCKED, "a GPU")
        need(kernel in usable_kernels(self.device, dtype), f"{kernel} to be usable on this card")
        for window in _WINDOWS:
            model = self._load(window, dtype)
            model.kernel = kernel
            result = self._against_plain(model, window, self.pairs)
        return result

    def compiling(self) -> str:
        model = self._load(48, compile=True, activation_checkpointing=True)
        self._against_plain(model, 48, self.pairs[:5])
        within(not model.compiled, 0, "the number of failed compilations")
        with torch.compiler.set_stance("fail_on_recompile"):
            return self._against_plain(model, 48, self.pairs[5:]) + ", and no recompilation at a new length"

    @torch.no_grad()
    def decoding(self, *, graphs: bool = False) -> str:
        """With shared pages and pauses, and twice, so that graphs and pages are used again."""
        need(self.gpu or not graphs, "a GPU")
        requests = [Request(pair["prefix_ids"], 8 + 9 * n, seed=n) for n, pair in enumerate(self.pairs[:6] * 2)]
        for window in _WINDOWS:
            model, plain, errors = self._load(window), self._plain(window), []
            with model.compute_weights():
                sampler = DecodeLoop(model, 10, graphs=graphs, steps_per_check=4, page_size=32, pages=40)
                decoding = Decoding(stop_ids=frozenset(), temperature=1)
                completions = sampler.sample(requests, decoding) + sampler.sample(requests[:4], decoding)
            within(bool(sampler.stepper.graphs) != graphs, 0, "the number of failed captures")
            for request, done in zip(requests + requests[:4], completions, strict=True):
                within(abs(len(done.ids) - request.max_new_tokens), 0, "the error in a length")
                expected = self._plain_logprobs(plain, list(request.prompt_ids), done.ids).cpu()
                errors.append(expected - torch.tensor(done.confidences).log())
            result = within(torch.cat(errors).abs().mean().item(), 0.05, "log-confidence error")
        return result

    def training(self, *options: str, package: str | None = None) -> str:
        need(not package or find_spec(package), str(package))
        run, rows = self._fit(self.models[48], self.pairs, *options)
        first, last = rows[0]["train/loss"], rows[-1]["train/loss"]
        within(last - first, -0.01, "the change in the loss")
        baseline = self.scratch / "baseline.json"
        if not options:
            baseline.write_text(json.dumps(rows))
        elif baseline.exists() and "--model.lora_rank=8" not in options:
            plain = json.loads(baseline.read_text())
            within(abs(rows[0]["train/grad_norm"] / plain[0]["train/grad_norm"] - 1), 0.03, "gradient norm error")
            within(abs(rows[-1]["train/margin"] / plain[-1]["train/margin"] - 1), 0.15, "margin error")
        cgpo(["export", f"--checkpoint={run / 'checkpoints/step-3.ckpt'}", f"--output={run / 'again'}"])
        live, stored = (load_file(run / name / "model.safetensors") for name in ("model", "again"))
        within(relative_error(stored.values(), live.values()), 0, "the exports' difference")
        return f"loss {first:.4f} to {last:.4f}; the checkpoint exports the same weights"

    def sharding(self) -> str:
        ranks = min(2, torch.cuda.device_count()) if self.gpu else 2
        return self.training("--trainer.strategy=fsdp", f"--trainer.devices={ranks}")

    def large(self) -> str:
        need(find_spec("torchao"), "torchao")
        need(self.gpu and torch.cuda.mem_get_info()[1] > 70e9, "an 80 GB card")
        model = save_random_model(self.scratch / "large", "7b", "cuda")
        release_memory()
        options = ["--config=hardware/one-gpu", "--model.learning_rate=5e-7", "--trainer.enable_checkpointing=false"]
        run, rows = self._fit(model, make_pairs("maths", 128, 1000), *options, "--model.compile=true")
        return (
            f"{rows[-1]['train/tokens_per_second']:,.0f} tree tokens/s, {rows[-1]['train/peak_memory_gib']:.1f} GiB at "
            f"the peak, {json.loads((run / 'run.json').read_text())['token_budget']} tokens a micro-batch"
        )

    def _load(self, window: int | None, dtype: torch.dtype = torch.bfloat16, **options: Any) -> TrainableModel:
        source, placement = ModelSource(self.models[window]), Placement(self.device, dtype)
        model = TrainableModel(source, ModelOptions(**{"compile": False, **options}), placement, Ranks(self.device))
        if not model.on_tree:
            raise AssertionError("the probe refused the prefix tree")
        return model

    def _plain(self, window: int | None) -> Any:
        options = {"dtype": torch.float32, "attn_implementation": "eager", "use_kernels": False}
        return AutoModelForCausalLM.from_pretrained(self.models[window], **options).to(self.device)

    def _plain_logprobs(self, model: Any, prefix: list[int], branch: list[int]) -> Tensor:
        logits = model(torch.tensor([prefix + branch], device=self.device)).logits[0, len(prefix) - 1 : -1]
        return logits.log_softmax(-1)[range(len(branch)), branch]

    def _against_plain(self, model: TrainableModel, window: int | None, pairs: list[dict[str, Any]]) -> str:
        prefixes = [pair["prefix_ids"] for pair in pairs for _ in range(2)]
        branches = [pair[side] for pair in pairs for side in ("chosen_ids", "rejected_ids")]
        plain, exact = self._plain(window), model.placement.dtype == torch.float32
        expected = torch.cat([self._plain_logprobs(plain, *row) for row in zip(prefixes, branches, strict=True)])
        with model.compute_weights():
            actual = model(model.continuations(prefixes, branches))
        (actual.sum() + expected.sum()).backward()
        within((actual - expected).abs().mean().item(), 1e-3 if exact else 0.05, "log-probability error")
        error = relative_error(*([weight.grad for weight in side.parameters()] for side in (model, plain)))
        model.zero_grad()
        return within(error, 1e-3 if exact else 0.1, "gradient error")

    def _fit(self, model: str, pairs: Iterable[Any], *options: str) -> tuple[Path, list[dict[str, float]]]:
        write_jsonl(path := self.scratch / "pairs.jsonl", pairs)
        root = Path(tempfile.mkdtemp(dir=self.scratch))
        settings = _FIT | {"model.policy": model, "data.pairs": path, "trainer.default_root_dir": root}
        arguments = ["fit", f"--trainer.accelerator={self.device.type}", *(f"--{k}={v}" for k, v in settings.items())]
        if "--trainer.strategy=fsdp" not in options:
            cgpo([*arguments, *options])
        elif status := subprocess.call([sys.executable, "-m", "cgpo_lightning", *arguments, *options]):
            sys.exit(status)  # Lightning starts ranks by running the command again, so this needs one of its own
        [run] = root.iterdir()
        with (run / "metrics.csv").open() as file:
            rows = [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]
        within(abs(rows[0]["train/loss"] - math.log(2)), 0.01, "the first loss's distance from ln 2")
        return run, rows


LARGE = "full fine-tune at 7B"
CHECKS: dict[str, Callable[[Checks], str]] = {
    "attention: PyTorch flash": lambda c: c.attention(TORCH_FLASH),
    "decoding": Checks.decoding,
    "decoding: CUDA graphs": lambda c: c.decoding(graphs=True),
    "AdamW": Checks.training,
    "compiling": Checks.compiling,
    "stochastic rounding": lambda c: c.training("--model.optimizer=adamw_8bit_stochastic", package="torchao"),
    "FSDP": Checks.sharding,
    "LoRA": lambda c: c.training("--model.lora_rank=8", package="peft"),
    "attention: flash-attn": lambda c: c.attention(FLASH_ATTN),
    "attention: blocked, fp32": lambda c: c.attention(BLOCKED, torch.float32),
    "8-bit AdamW": lambda c: c.training("--model.optimizer=adamw_8bit", package="bitsandbytes"),
    "QLoRA": lambda c: c.training("--model.lora_rank=8", "--model.quantization=4bit", package="bitsandbytes"),
    LARGE: Checks.large,
}
"""The most important come first."""
