"""Time the sampler on a CPU, beside llama.cpp and against the machine's rate for matrix products.

The sides take turns, and each figure is the median of the repeats. Run nothing else meanwhile.
"""

import argparse
import json
import subprocess
import time
from statistics import median

import numpy as np
import torch
from sides import make_responder, matrix_rate

from cgpo_lightning import tune_process
from cgpo_lightning.doctor.workloads import make_pairs
from cgpo_lightning.models.footprint import WeightCounts
from cgpo_lightning.sampling.decode import DecodeLoop
from cgpo_lightning.sampling.interface import Decoding, Request

PROMPT, NEW = 100, 64
GREEDY = Decoding(stop_ids=frozenset(), temperature=0, confidences=False)


def ours(responder, requests, decoding=GREEDY):
    """The seconds of decode steps, and of everything else, which is almost all prefilling."""
    sampler, steps = DecodeLoop(responder.model), []
    advance = sampler._advance

    def timed(*arguments):
        start, finished = time.perf_counter(), advance(*arguments)
        steps.append(time.perf_counter() - start)
        return finished

    sampler._advance, start = timed, time.perf_counter()
    sampler.sample(requests, decoding)
    return sum(steps), time.perf_counter() - start - sum(steps)


def llama_cpp(program, gguf, count):
    sizes = ["-npp", PROMPT, "-ntg", NEW, "-npl", count, "-c", 256 * count, "-t", torch.get_num_threads()]
    command = [program, "-m", gguf, "-fa", "on", "--output-format", "jsonl", *sizes]
    output = subprocess.run(map(str, command), capture_output=True, text=True, check=True).stdout
    [result] = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return result["t_tg"], result["t_pp"]


def random_requests(responder, count):
    rng = np.random.default_rng(count)
    return [Request(rng.integers(10, responder.source.vocabulary_size, PROMPT), NEW, 0) for _ in range(count)]


def race(responder, options):
    print("| sequences | side | decoded tokens/s | ours ÷ this | prefilled tokens/s | ours ÷ this |")
    print("|---" * 6 + "|")
    for count in options.sequences:
        runs = {side: [] for side in ("ours", *options.llama_cpp)}
        for _ in range(options.repeats):
            for side, seconds in runs.items():
                own = side == "ours"
                seconds.append(
                    ours(responder, random_requests(responder, count)) if own else llama_cpp(side, options.gguf, count)
                )
        rates = {side: count * np.array([NEW, PROMPT]) / np.median(seconds, 0) for side, seconds in runs.items()}
        for side, rate in rates.items():
            cells = (f"{rate[n]:,.0f} | {rates['ours'][n] / rate[n]:.2f}" for n in range(2))
            print(f"| {count} | {side} | {' | '.join(cells)} |", flush=True)


def full_batches(responder):
    """A prompt's tokens but the last pass through the blocks alone, and a new one through the head too."""
    config, rates = responder.source.config, [matrix_rate("cpu")["flops"]]
    seconds = ours(responder, random_requests(responder, 512))
    rate, blocks = median([*rates, matrix_rate("cpu")["flops"]]), WeightCounts.of(responder.source).in_linears
    work = 2 * 512 * np.array([NEW * (blocks + config.hidden_size * config.vocab_size), (PROMPT - 1) * blocks])
    steps, prefill = work / seconds / rate
    print(f"\n512 prompts take {sum(seconds):.1f} s, at {work.sum() / sum(seconds) / rate:.0%} of the matrix rate of")
    print(f"{rate / 1e9:.0f} GFLOP/s: {prefill:.0%} in prefilling, and {steps:.0%} in decode steps.")


def sharing(responder):
    vocabulary, rng = responder.source.vocabulary_size, np.random.default_rng(7)
    forks = [pair["prefix_ids"] for pair in make_pairs("maths", 8, vocabulary, seed=7)]
    starts = [[*prefix, 100 + token] for prefix in forks for token in range(8) for _ in range(4)]
    prefix = rng.integers(10, vocabulary, 2000).tolist()
    cases = {
        "8 × 4 rollouts at each of 8 maths forks": [(ids, 1 + int(rng.gamma(4, 22))) for ids in starts],
        "32 continuations of a 2,000-token prefix": [([*prefix, 100 + n], 48) for n in range(32)],
    }
    for name, case in cases.items():
        requests = [Request(ids, limit, seed) for seed, (ids, limit) in enumerate(case)]
        seconds = sum(ours(responder, requests, Decoding(stop_ids=frozenset(), temperature=5)))
        print(f"\n{name}: {sum(limit for _, limit in case):,} tokens in {seconds:.1f} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama_cpp", nargs="*", default=[], help="each build of llama-batched-bench to race")
    parser.add_argument("--gguf", help="the same model for llama.cpp, in bf16")
    parser.add_argument("--sequences", nargs="*", type=int, default=[8, 64])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--race_only", action="store_true")
    options = parser.parse_args()
    if bool(options.llama_cpp) != bool(options.gguf):
        parser.error("--llama_cpp and --gguf go together.")
    tune_process()
    responder = make_responder(options.model, "cpu")
    ours(responder, random_requests(responder, 2))
    race(responder, options)
    if not options.race_only:
        full_batches(responder)
        sharing(responder)


if __name__ == "__main__":
    main()
