"""Time the sampler on a CPU, beside that of another checkout, and beside llama.cpp's server.

Each case runs in a process of its own. Memory is how far the peak rises over the loaded model.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llama_server
import numpy as np
import psutil
import torch

from cgpo_lightning.models.backbone import LanguageModel
from cgpo_lightning.models.source import ModelSource, Placement, fastest_dtype
from cgpo_lightning.sampling.decode import DecodeLoop
from cgpo_lightning.sampling.interface import Decoding, Request

CASES = ("limit of 256", "limit of 32,768", "32 continuations of 2,000 tokens", "rollouts", "64 sequences")
LLAMA_SETTINGS = (["-fa", "on", "-no-kvu"],)


def workload(case, vocabulary):
    """The requests, and the ids that stop them."""
    from cgpo_lightning.doctor.workloads import make_pairs  # here, since the other checkout may not have it

    pairs = list(make_pairs("maths", 64, vocabulary, seed=7))
    prompts = [pair["prefix_ids"][: pair["prompt_length"]] for pair in pairs]
    if case.startswith("limit"):  # one token in 16 stops a response, so that responses are short
        limit = int(case.split()[-1].replace(",", ""))
        return [Request(ids[-30:], limit, n) for n, ids in enumerate(prompts * 4)], range(0, vocabulary, 16)
    rng = np.random.default_rng(7)
    if case == "rollouts":  # 8 candidates and 4 rollouts at each fork
        starts = [[*pair["prefix_ids"], 100 + token] for pair in pairs[:8] for token in range(8) for _ in range(4)]
        return [Request(ids, 1 + int(rng.gamma(4, 22)), n) for n, ids in enumerate(starts)], ()
    if case == "64 sequences":
        return [Request(ids, 64, n) for n, ids in enumerate(prompts)], ()
    prefix = rng.integers(10, vocabulary, 2000).tolist()
    return [Request([*prefix, 100 + n], 48, n) for n in range(32)], ()


def measure(model, requests, stops):
    source, placement = ModelSource(model), Placement(torch.device("cpu"), fastest_dtype(torch.device("cpu")))
    sampler = DecodeLoop(LanguageModel(source.load(placement), placement).requires_grad_(False).choose_path())
    requests = [Request(*request) for request in requests]
    decoding = Decoding(stop_ids=frozenset(stops), temperature=5)  # so hot that no response loops for ever
    sampler.sample([Request([5] * 16, 2, 0)], decoding)
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    tokens = sum(len(completion.ids) for completion in sampler.sample(requests, decoding))
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    result = {"seconds": seconds, "tokens": tokens, "gib": (peak - before) / 2**30}
    table = getattr(sampler, "table", None)
    held = table.touched * table.page_size if table else sum(len(r.prompt_ids) + r.max_new_tokens for r in requests)
    return result | {"cache": held}


def llama_cpp_seconds(options, settings):
    requests, _ = workload("64 sequences", ModelSource(options.model).vocabulary_size)
    sizes = ["-np", 64, "-c", 64 * 256, "-t", os.cpu_count(), "-cram", 0]
    with llama_server.running(options.llama_server, options.gguf, *sizes, *settings) as url:

        def ask(request):
            body = {"prompt": request.prompt_ids, "n_predict": request.max_new_tokens, "ignore_eos": True}
            return llama_server.ask(url, "completion", body | {"temperature": 0.7, "samplers": ["temperature"]})

        start = time.perf_counter()
        with ThreadPoolExecutor(64) as pool:
            assert all(reply["tokens_predicted"] == 64 for reply in pool.map(ask, requests))
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=CASES)
    parser.add_argument("--other", type=Path, help="another checkout of this project")
    parser.add_argument("--gguf", help="the same model for llama.cpp")
    parser.add_argument("--llama_server", default="llama-server")
    options = parser.parse_args()
    print("| case | side | seconds | tokens | GiB | tokens of cache |\n|---|---|---|---|---|---|")
    sides = {"ours": {}} | ({"other": {"PYTHONPATH": str(options.other / "src")}} if options.other else {})
    for case in options.cases:
        requests, stops = workload(case, ModelSource(options.model).vocabulary_size)
        job = json.dumps([options.model, [[r.prompt_ids, r.max_new_tokens, r.seed] for r in requests], list(stops)])
        for side, paths in sides.items():
            command = [sys.executable, __file__, "measure"]
            output = subprocess.run(
                command, input=job, env=os.environ | paths, stdout=subprocess.PIPE, text=True, check=True
            ).stdout
            row = "{seconds:.1f} | {tokens:,} | {gib:.2f} | {cache:,}".format(**json.loads(output.splitlines()[-1]))
            print(f"| {case} | {side} | {row} |", flush=True)
    for settings in LLAMA_SETTINGS if options.gguf else ():
        print(
            f"| 64 sequences | llama-server {' '.join(settings)} | {llama_cpp_seconds(options, settings):.1f} | | | |"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        import cgpo_lightning

        getattr(cgpo_lightning, "tune_process", bool)()  # earlier checkouts make these settings as they load a model
        print(json.dumps(measure(*json.load(sys.stdin))))
    else:
        main()
