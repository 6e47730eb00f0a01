"""Time every stage against its peers, side by side, and print Markdown tables.

Each side runs in a process of its own, one after another. Run nothing else meanwhile.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from transformers import AutoConfig
from workloads import make_pairs, save_random_model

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
    "cpu": {"plain": [1, 2], "trl": [1], "generate": [32]},
    "cuda": {"plain": [2, 8], "trl": [4, 16], "generate": [64, 256]},
}


def run_side(name, **options):
    """What a function of sides.py returns, or None if it runs out of memory."""
    command, start = (
        [sys.executable, Path(__file__).with_name("sides.py"), name, json.dumps(options)],
        time.perf_counter(),
    )
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if "out of memory" in done.stderr:
        return None
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1]) | {"wall": time.perf_counter() - start, "size": options.get("size")}


class Bench:
    def __init__(self, options, scratch):
        self.options, self.scratch, self.device = options, Path(scratch), options.device
        self.sizes = PEER_SIZES[self.device] | json.loads(options.peer_sizes)
        self.model = options.model or "HuggingFaceTB/SmolLM2-135M-Instruct"
        if options.shape:
            self.model = save_random_model(self.scratch / "model", options.shape, self.device)
        self.config, self.limit, self.rates = AutoConfig.from_pretrained(self.model), self.side("matrix_rate"), {}
        print(f"bf16 products: {self.limit['flops'] / 1e12:.2f} TFLOP/s. Memory: {self.limit['bytes'] / 1e9:.0f} GB/s.")

    def side(self, name, **options):
        with tempfile.TemporaryDirectory(dir=self.scratch) as scratch:
            return run_side(name, model=self.model, device=self.device, scratch=scratch, **options)

    def best(self, name, peer, seconds, sizes=None, **options):
        runs = [self.side(name, size=size, **options) for size in sizes or self.sizes[peer]]
        return min(filter(None, runs), key=seconds, default=None)

    def verb(self, verb, *arguments, cache=None):
        with tempfile.TemporaryDirectory(dir=self.scratch) as fresh:
            option = "--cache_dir" if verb == "evaluate" else "--data.cache_dir"
            return self.side("cli", arguments=[verb, *arguments, f"{option}={cache or fresh}"])

    def matrix_work(self, tokens, pairs):
        """FLOPs of the linear layers in a training pass: the blocks on `tokens`, and the head on the branches."""
        c = self.config
        block = c.hidden_size * (
            2 * c.head_dim * (c.num_attention_heads + c.num_key_value_heads) + 3 * c.intermediate_size
        )
        scored = sum(len(pair["chosen_ids"] + pair["rejected_ids"]) for pair in pairs)
        return 6 * (tokens * block * c.num_hidden_layers + scored * c.hidden_size * c.vocab_size)

    def train(self):
        def seconds(run):
            return run["step"] + run["reference"] / EPOCHS

        print("\n| workload | side | pairs/s | ours is faster by | its matrix work ÷ ours | peak GiB | notes |")
        print("|---|---|---|---|---|---|---|")
        for name in self.options.workloads:
            workload, on_cpu, on_gpu, grouped, peers = TRAINING[name]
            count = self.options.pairs or (on_cpu if self.device == "cpu" else on_gpu)
            common = {"workload": workload, "pairs": count, "grouped": grouped}
            pairs = list(make_pairs(workload, count, self.config.vocab_size, grouped))
            ours = {"ours": self.side("train", side="ours", size=0, options=self.model_options(), **common)}
            if self.options.compile and name == "maths":
                ours["ours, compiled"] = self.side("train", side="ours", size=0, options={"compile": True}, **common)
            work = self.matrix_work(ours["ours"]["tokens"], pairs)
            for side, run in ours.items():
                share = work / run["step"] / self.limit["flops"]
                notes = f"{run['tokens'] / run['step']:,.0f} tree tokens/s, {share:.0%} of the matrix rate"
                notes += f", {run['compile']:.0f} s to compile" if "compile" in run else ""
                print(
                    f"| {name} | {side} | {count / seconds(run):.3g} | | | {run['memory']:.1f} | {notes} |", flush=True
                )
            self.rates[name] = count / seconds(ours["ours"])
            unshared = sum(2 * len(p["prefix_ids"]) + len(p["chosen_ids"] + p["rejected_ids"]) - 2 for p in pairs)
            for peer in peers:
                sizes = None if workload == "maths" else [1] if self.device == "cpu" else [1, 2]
                if run := self.best("train", peer, seconds, sizes, side=peer, options=self.peer_options(), **common):
                    ratios = seconds(run) / seconds(ours["ours"]), self.matrix_work(unshared, pairs) / work
                    cells = f"{count / seconds(run):.3g} | {ratios[0]:.2f}x | {ratios[1]:.2f}x | {run['memory']:.1f}"
                    print(f"| {name} | {peer} | {cells} | {run['size']} a micro-batch |", flush=True)
                else:
                    print(f"| {name} | {peer} | out of memory | | | | |", flush=True)

    def model_options(self):
        return {"optimizer": "adamw_8bit_stochastic"} if self.options.shape == "7b" else {}

    def peer_options(self):
        return {"small": self.options.shape == "7b"}

    def fit(self):
        """Through the command line, with a warm cache."""
        write_jsonl(pairs := self.scratch / "pairs.jsonl", make_pairs("maths", 32, self.config.vocab_size))
        options = [f"--model.policy={self.model}", f"--data.pairs={pairs}", "--trainer.enable_checkpointing=false"]
        options += [f"--model.{name}={value}" for name, value in self.model_options().items()]
        options += ["--trainer.max_steps=1", f"--trainer.default_root_dir={self.scratch / 'runs'}"]
        for _ in ("cold", "warm"):
            began, run = time.time(), self.verb("fit", *options, cache=self.scratch / "warm")
        [rate] = run["pairs_per_second"]
        print(
            f"\n`cgpo fit`, warm cache: the first step starts after {run['last_step_at'] - 32 / rate - began:.1f} s, ",
            end="",
        )
        print(f"and runs at {rate:.3g} pairs/s.", flush=True)

    def problems(self, count):
        rows = islice(read_benchmark(self.options.problems), count)
        write_jsonl(
            path := self.scratch / f"{count}.jsonl", ({"question": p.question, "answer": p.answer} for _, p in rows)
        )
        return str(path)

    def build(self):
        count, length = self.options.build_problems, self.options.max_new_tokens
        problems = self.problems(count)
        options = [f"--model.policy={self.model}", f"--data.problems={problems}", f"--data.max_new_tokens={length}"]
        ours = self.verb("build", *options, "--data.reward=LogitsReward", f"--output={self.scratch / 'built.jsonl'}")
        peer = self.best("build", "generate", lambda run: run["wall"], problems=problems, max_new_tokens=length)
        versus(f"`cgpo build`, {count} problems, whole process", ours["wall"], peer["wall"], peer["size"])

    def evaluate(self):
        problems, length = self.problems(200), self.options.max_new_tokens
        options = [f"--model={self.model}", f"--benchmark={problems}", f"--max_new_tokens={length}"]
        ours = self.verb("evaluate", *options, f"--output={self.scratch / 'results.jsonl'}")
        peer = self.best("evaluate", "generate", lambda run: run["wall"], problems=problems, max_new_tokens=length)
        versus("`cgpo evaluate`, 200 problems, whole process", ours["wall"], peer["wall"], peer["size"])

    def reward(self):
        count = 32 if self.device == "cpu" else 256
        ours, peer = (self.side("reward", side=side, count=count)["seconds"] for side in ("ours", "plain"))
        versus(f"Scoring 8 candidates at {count} forks", ours, peer, 8)
        self.rates["reward"] = count / ours

    def decode(self):
        count = 128 if self.device == "cpu" else 1024
        ours = self.side("decode", side="ours", count=count, size=0)
        peer = self.best("decode", "generate", lambda run: run["seconds"], side="generate", count=count)
        versus(f"Decoding {ours['tokens']:,} tokens", ours["seconds"], peer["seconds"], peer["size"])
        print(f"Ours reads memory at {ours['bytes'] / ours['seconds'] / self.limit['bytes']:.0%} of the measured rate.")
        self.rates["decode"] = ours["tokens"] / ours["seconds"]

    def project(self):
        if {"maths", "reward", "decode"} <= self.rates.keys():  # a 180-token response and two 55-token branches
            seconds = 10_795 * (290 / self.rates["decode"] + 1 / self.rates["reward"] + EPOCHS / self.rates["maths"])
            print(f"\nThe paper's job with this model as policy and reward, projected: {seconds / 60:.0f} minutes.")


def versus(what, ours, peer, size):
    print(f"\n{what}: ours {ours:.1f} s, the peer {peer:.1f} s in batches of {size}, {peer / ours:.2f}x.", flush=True)


def main():
    stages = ["train", "fit", "reward", "decode", "build", "evaluate"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages)
    parser.add_argument("--workloads", nargs="+", choices=TRAINING, default=list(TRAINING))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", help="a hub id or folder; by default SmolLM2-135M-Instruct")
    parser.add_argument("--shape", choices=["7b", "small", "toy"], help="random weights of this shape instead")
    parser.add_argument("--pairs", type=int, help="pairs in the timed step")
    parser.add_argument("--compile", action="store_true", help="add a row with model.compile=true")
    parser.add_argument("--problems", default="gsm8k", help="a benchmark or file, for build and evaluate")
    parser.add_argument("--build_problems", type=int, default=128)
    parser.add_argument("--max_new_tokens", type=int, default=256)
    parser.add_argument("--peer_sizes", default="{}", help='batch sizes to try, such as {"plain": [1, 2, 4]}')
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, scratch)
        for stage in options.stages:
            if options.shape and stage in ("build", "evaluate"):
                print(f"\nSkipped {stage}: random weights never finish an answer. `decode` forces real lengths.")
            else:
                getattr(bench, stage)()
        bench.project()


if __name__ == "__main__":
    main()
