"""Time every stage against its peers, side by side, and print Markdown tables.

Each side runs in a process of its own, one after another. Run nothing else meanwhile.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from transformers import AutoConfig

from cgpo_lightning.doctor.workloads import make_pairs
from cgpo_lightning.evaluation.benchmarks import read_benchmark
from cgpo_lightning.storage.tables import write_jsonl

EPOCHS = 4  # a cached reference pass is spread over this many
TRAINING = {  # workload, pairs on a CPU and on a GPU, whether a problem's samples share a step, peers
    "maths": ("maths", 32, 128, False, ["plain", "trl"]),
    "code": ("code", 8, 128, False, ["plain"]),
    "code-grouped": ("code", 8, 128, True, ["plain"]),
    "reasoning": ("reasoning", 8, 16, False, ["plain"]),
}
PEER_SIZES = {  # the batch sizes to try, of which the best counts
    "cpu": {"plain": [1, 2], "trl": [1, 2], "generate": [32]},
    "cuda": {"plain": [2, 8], "trl": [4, 16], "generate": [64, 256]},
}
FAILURES = []
# A process's peak starts at its parent's size, so a small parent stands between this one and a command.
PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_side(name, *, needed=True, **options):
    """What a function of sides.py returns. If it is not `needed` and fails, for lack of memory say, then None."""
    command = [sys.executable, Path(__file__).with_name("sides.py"), name, json.dumps(options)]
    start, done = time.perf_counter(), subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode and needed:
        sys.exit(done.stderr)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2][:200] if done.returncode > 0 else "killed"
        FAILURES.append(f"{name}: {options.get('side', 'the peer')} failed in batches of {options['size']} ({reason}).")
        return None
    return json.loads(done.stdout.splitlines()[-1]) | {"wall": time.perf_counter() - start, "size": options.get("size")}


def run_verb(*arguments):
    """The seconds and the peak resident GiB of one of our commands."""
    command = [sys.executable, "-c", PRINT_PEAK, sys.executable, "-m", "cgpo_lightning", *arguments]
    start, done = time.perf_counter(), subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return {"wall": time.perf_counter() - start, "memory": int(done.stdout.split()[-1]) / 2**20}


class Bench:
    def __init__(self, options, scratch):
        self.options, self.scratch, self.device = options, Path(scratch), options.device
        self.sizes = PEER_SIZES[self.device] | json.loads(options.peer_sizes)
        self.model = options.model or "HuggingFaceTB/SmolLM2-135M-Instruct"
        if options.shape:  # in a process of its own, or this one would keep a part of the GPU
            self.model = self.side("random_model", folder=str(self.scratch / "model"), shape=options.shape)["folder"]
        self.config, self.limit, self.rates = AutoConfig.from_pretrained(self.model), self.side("matrix_rate"), {}
        print(f"Products: {self.limit['flops'] / 1e12:.2f} TFLOP/s. Memory: {self.limit['bytes'] / 1e9:.0f} GB/s.")

    def side(self, name, **options):
        with tempfile.TemporaryDirectory(dir=self.scratch) as scratch:
            return run_side(name, model=self.model, device=self.device, scratch=scratch, **options)

    def peer_runs(self, name, peer, seconds, sizes=None, **options):
        """At each batch size that works, the fastest first."""
        runs = [self.side(name, needed=False, size=size, **options) for size in sizes or self.sizes[peer]]
        return sorted(filter(None, runs), key=seconds)

    def verb(self, verb, *arguments, cache=None):
        with tempfile.TemporaryDirectory(dir=self.scratch) as fresh:
            option = "--cache_dir" if verb == "evaluate" else "--data.cache_dir"
            return run_verb(verb, *arguments, f"{option}={cache or fresh}")

    def matrix_work(self, tokens, pairs):
        """FLOPs of the linear layers in a training pass: the blocks on `tokens`, and the head on the branches."""
        c = self.config
        block = c.hidden_size * (
            2 * c.head_dim * (c.num_attention_heads + c.num_key_value_heads) + 3 * c.intermediate_size
        )
        scored = sum(len(pair["chosen_ids"] + pair["rejected_ids"]) for pair in pairs)
        return 6 * (tokens * block * c.num_hidden_layers + scored * c.hidden_size * c.vocab_size)

    def train(self):
        print("\n| workload | side | pairs/s | ours is faster by | its matrix work ÷ ours | peak GiB | notes |")
        print("|---|---|---|---|---|---|---|")
        for name in self.options.workloads:
            for cells in self.training_rows(name):
                print("|", " | ".join([name, *cells]), "|", flush=True)

    def training_rows(self, name):
        """Ours runs before the peers and again after them, so that a drift in the machine's speed favours neither."""
        workload, on_cpu, on_gpu, grouped, peers = TRAINING[name]
        count = self.options.pairs or (on_cpu if self.device == "cpu" else on_gpu)
        common = {"workload": workload, "pairs": count, "grouped": grouped}
        sizes = None if workload == "maths" else [1] if self.device == "cpu" else [1, 2]

        def seconds(run):
            return run["step"] + run["reference"] / EPOCHS

        def ours(**options):
            return self.side("train", side="ours", size=0, options=self.model_options() | options, **common)

        first, small = ours(), {"small": self.large}
        theirs = {
            peer: self.peer_runs("train", peer, seconds, sizes, side=peer, options=small, **common) for peer in peers
        }
        last = ours()
        mean = first | {key: (first[key] + last[key]) / 2 for key in ("step", "reference", "memory")}
        self.rates[name] = count / seconds(mean)
        variants = json.loads(self.options.variants) if name == "maths" else []
        pairs = list(make_pairs(workload, count, self.config.vocab_size, grouped))
        for side, run in {"ours": mean, **{f"ours, {json.dumps(o)}": ours(**o) for o in variants}}.items():
            share = self.matrix_work(run["tokens"], pairs) / run["step"] / self.limit["flops"]
            notes = f"{run['tokens'] / run['step']:,.0f} tree tokens/s, {share:.0%} of the matrix rate"
            notes += f", {run['compile']:.0f} s to compile" if "compile" in run else ""
            yield side, f"{count / seconds(run):.3g}", "", "", f"{run['memory']:.2f}", notes
        unshared = sum(2 * len(p["prefix_ids"]) + len(p["chosen_ids"] + p["rejected_ids"]) - 2 for p in pairs)
        work = self.matrix_work(unshared, pairs) / self.matrix_work(mean["tokens"], pairs)
        for peer, runs in theirs.items():
            for run in runs:
                ratios = f"{seconds(run) / seconds(mean):.2f}x", f"{work:.2f}x"
                yield (
                    peer,
                    f"{count / seconds(run):.3g}",
                    *ratios,
                    f"{run['memory']:.2f}",
                    f"{run['size']} a micro-batch",
                )

    @property
    def large(self):
        """Too large for fp32 AdamW on one 80 GB card, so that all sides train bf16 weights with 8-bit state."""
        return self.matrix_work(1, []) / 6 > 4e9

    def model_options(self):
        return {"optimizer": "adamw_8bit_stochastic"} if self.large else {}

    def fit(self):
        """Through the command line, with a warm cache."""
        write_jsonl(pairs := self.scratch / "pairs.jsonl", make_pairs("maths", 32, self.config.vocab_size))
        options = [f"--model.policy={self.model}", f"--data.pairs={pairs}", "--trainer.enable_checkpointing=false"]
        options += [f"--model.{name}={value}" for name, value in self.model_options().items()]
        options += [f"--trainer.default_root_dir={self.scratch / 'runs'}"]
        self.verb("fit", *options, "--trainer.max_steps=1", cache=self.scratch / "warm")
        began, _ = time.time(), self.verb("fit", *options, "--trainer.max_steps=3", cache=self.scratch / "warm")
        with (metrics := max(self.scratch.glob("runs/*/metrics.csv"))).open() as file:
            rates = [float(row["train/pairs_per_second"]) for row in csv.DictReader(file)]
        start = metrics.stat().st_mtime - sum(32 / rate for rate in rates) - began
        print(f"\n`cgpo fit`, warm cache: the first step starts after {start:.1f} s.", end=" ")
        print(f"Its steps run at {', '.join(f'{rate:.3g}' for rate in rates)} pairs/s.", flush=True)

    def problems(self, count):
        rows = islice(read_benchmark(self.options.problems), count)
        write_jsonl(
            path := self.scratch / f"{count}.jsonl", ({"question": p.question, "answer": p.answer} for p in rows)
        )
        return str(path)

    def build(self):
        count, length = self.options.build_problems, self.options.max_new_tokens
        problems = self.problems(count)
        options = [f"--model.policy={self.model}", f"--data.problems={problems}", f"--data.max_new_tokens={length}"]
        ours = self.verb("build", *options, "--data.reward=LogitsReward", f"--output={self.scratch / 'built.jsonl'}")
        peers = self.peer_runs("build", "generate", lambda run: run["wall"], problems=problems, max_new_tokens=length)
        versus(f"`cgpo build`, {count} problems, whole process", ours, peers, "wall")

    def evaluate(self):
        problems, length = self.problems(200), self.options.max_new_tokens
        options = [f"--model={self.model}", f"--benchmark={problems}", f"--max_new_tokens={length}"]
        ours = self.verb("evaluate", *options, f"--output={self.scratch / 'results.jsonl'}")
        peers = self.peer_runs(
            "evaluate", "generate", lambda run: run["wall"], problems=problems, max_new_tokens=length
        )
        versus("`cgpo evaluate`, 200 problems, whole process", ours, peers, "wall")

    def reward(self):
        count = 32 if self.device == "cpu" else 256
        ours, peer = (self.side("reward", side=side, count=count, size=8) for side in ("ours", "plain"))
        versus(f"Scoring 8 candidates at {count} forks", ours, [peer], "seconds")
        self.rates["reward"] = count / ours["seconds"]

    def decode(self):
        count = 128 if self.device == "cpu" else 1024
        ours = self.side("decode", side="ours", count=count, size=0)
        peers = self.peer_runs("decode", "generate", lambda run: run["seconds"], side="generate", count=count)
        versus(f"Decoding {ours['tokens']:,} tokens", ours, peers, "seconds")
        rows = 4 if self.device == "cpu" else 32
        share = self.side("decode_bandwidth", rows=rows)["bytes"] / self.limit["bytes"]
        print(f"Steady steps of {rows} sequences read memory at {share:.0%} of the measured rate.")
        self.rates["decode"] = ours["tokens"] / ours["seconds"]
        print(f"Ours decodes {self.rates['decode']:,.0f} tokens/s.")

    def long(self):
        run = self.side("decode", side="ours", count=160, size=0, length=8000)
        print(f"\nDecoding 160 responses of 8,000 tokens: {run['tokens'] / run['seconds']:,.0f} tokens/s.")

    def project(self):
        if {"maths", "reward", "decode"} <= self.rates.keys():  # a 180-token response and two 55-token branches
            seconds = 10_795 * (290 / self.rates["decode"] + 1 / self.rates["reward"] + EPOCHS / self.rates["maths"])
            print(f"\nThe paper's job with this model as policy and reward, projected: {seconds / 60:.0f} minutes.")


def versus(what, ours, peers, key):
    theirs = [f"{run[key]:.1f} s in batches of {run['size']} ({run[key] / ours[key]:.2f}x)" for run in peers]
    print(f"\n{what}: ours {ours[key]:.1f} s; the peer {', '.join(theirs) or 'failed'}.", flush=True)


def main():
    stages = ["train", "fit", "reward", "decode", "build", "evaluate"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=[*stages, "long"], default=stages)
    parser.add_argument("--workloads", nargs="+", choices=TRAINING, default=list(TRAINING))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16", help="of the train stage")
    parser.add_argument("--model", help="a hub id or folder; by default SmolLM2-135M-Instruct")
    parser.add_argument("--shape", choices=["7b", "r1-7b", "small", "toy"], help="random weights of this shape instead")
    parser.add_argument("--pairs", type=int, help="pairs in the timed step")
    parser.add_argument("--variants", default="[]", help='more rows of ours on maths, such as [{"compile": true}]')
    parser.add_argument("--problems", default="gsm8k", help="a benchmark or file, for build and evaluate")
    parser.add_argument("--build_problems", type=int, default=128)
    parser.add_argument("--max_new_tokens", type=int, default=256)
    parser.add_argument("--peer_sizes", default="{}", help='batch sizes to try, such as {"plain": [1, 2, 4]}')
    options = parser.parse_args()
    os.environ["CGPO_BENCH_PRECISION"] = options.precision
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, scratch)
        for stage in options.stages:
            if options.shape and stage in ("build", "evaluate"):
                print(f"\nSkipped {stage}: random weights never finish an answer. `decode` forces real lengths.")
            else:
                getattr(bench, stage)()
            while FAILURES:
                print(f"\n{FAILURES.pop(0)}", flush=True)
        bench.project()


if __name__ == "__main__":
    main()
