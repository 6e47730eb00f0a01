"""Time the report of a synthetic run: writing it, its size, and opening it in Chromium.

python tools/bench_report.py [--pairs 100000] [--response-tokens 250] [--jsonl] [--keep FOLDER]
"""

import argparse
import json
import multiprocessing
import re
import resource
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from playwright.sync_api import sync_playwright

from cgpo_lightning.report.page import report
from cgpo_lightning.storage.tables import read_rows, write_jsonl

PROMPT_TOKENS, BRANCH_TOKENS, CANDIDATES, VOCABULARY, ROW_GROUP = 100, 55, 8, 30_000, 1024
COMMON = "the = of . is to , 1 2 and 0 a we 3 5 + number 4 total * so has 6 - find Maria each 8 $ add not 7 / 9 then"


def vocabulary(random: np.random.Generator) -> pa.Array:
    letters = np.array(list("etaoinshrdlucmp"))
    rare = ["".join(random.choice(letters, random.integers(3, 8))) for _ in range(VOCABULARY)]
    return pa.array([re.sub(r"^(?![.,])", " ", word) for word in COMMON.split() + rare][:VOCABULARY])


def confidences(random: np.random.Generator, size: int) -> np.ndarray:
    return random.beta(1.1, 0.22, size).astype(np.float32)


def row_group(random: np.random.Generator, words: pa.Array, rows: int, response_tokens: int, tau: float) -> pa.Table:
    def lists(sizes: np.ndarray, items: np.ndarray | pa.Array) -> pa.Array:
        return pa.ListArray.from_arrays(np.r_[0, sizes.cumsum()].astype(np.int32), items)

    def draw(sizes: np.ndarray) -> tuple[pa.Array, pa.Array]:
        ids = (VOCABULARY ** random.random(sizes.sum())).astype(np.int32) - 1  # Zipf's law
        return lists(sizes, ids), lists(sizes, words.take(ids))

    sizes = random.gamma(6, response_tokens / 6, rows).astype(int) + 1
    sampled = confidences(random, sizes.sum())
    forks = np.array([part.argmin() for part in np.split(sampled, sizes.cumsum()[:-1])])
    eight = np.full(rows, CANDIDATES)
    rewards = random.random((rows, CANDIDATES))
    columns = {
        "problem_id": [random.bytes(8).hex() for _ in range(rows)],
        "question": pc.binary_join(draw(np.full(rows, 60))[1], ""),
        "sample": np.zeros(rows, int),
        "prompt_length": np.full(rows, PROMPT_TOKENS),
        "confidences": lists(sizes, sampled),
        "fork": forks,
        "candidate_probabilities": lists(eight, -np.sort(-random.dirichlet([0.7] * CANDIDATES, rows)).ravel()),
        "candidate_rewards": lists(eight, rewards.ravel()),
        "chosen_candidate": rewards.argmax(1),
        "rejected_candidate": rewards.argmin(1),
        "threshold": np.full(rows, tau),
    }
    columns["response_ids"], columns["response_tokens"] = draw(sizes)
    columns["candidate_ids"], columns["candidate_tokens"] = draw(eight)
    columns["prefix_ids"], prefix = draw(PROMPT_TOKENS + forks)
    columns["prompt"] = pc.binary_join(prefix, "")
    for side in ("chosen", "rejected"):
        branch = random.geometric(1 / BRANCH_TOKENS, rows)
        columns[f"{side}_ids"], tokens = draw(branch)
        columns[side] = pc.binary_join(tokens, "")
        above = confidences(random, 2 * branch.sum())
        columns[f"{side}_confidences"] = lists(branch, above[above >= tau][: branch.sum()])
    return pa.table(columns)


def write_run(folder: Path, pairs: int, response_tokens: int, jsonl: bool) -> None:
    random = np.random.default_rng(0)
    words, tau = vocabulary(random), float(np.quantile(confidences(random, 10**6), 0.02))
    summary = {"kept": pairs, "dropped": {}, "threshold": tau, "stop_quantile": 0.02}
    schema = row_group(random, words, 1, 1, tau).schema.with_metadata({"cgpo": json.dumps({"summary": summary})})
    folder.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(folder / "pairs.parquet", schema) as writer:
        for start in range(0, pairs, ROW_GROUP):
            writer.write_table(row_group(random, words, min(ROW_GROUP, pairs - start), response_tokens, tau))
    if jsonl:
        write_jsonl(folder / "pairs.jsonl", read_rows(folder / "pairs.parquet"))
    names = """loss chosen_reward rejected_reward chosen_logprob rejected_logprob margin preference_accuracy grad_norm
        learning_rate pairs_per_second tokens_per_second peak_memory_gib""".split()  # noqa: SIM905
    steps = np.arange(1, 4 * -(-pairs // 128) + 1)
    header = ",".join(["step", *(f"train/{name}" for name in names)])
    metrics = np.c_[steps, random.random((len(steps), len(names)))]
    np.savetxt(folder / "metrics.csv", metrics, fmt="%g", delimiter=",", header=header, comments="")


def seconds_to_open(path: Path) -> float:
    """From navigation to the frame after the first pair is drawn."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(path.resolve().as_uri())
        page.wait_for_selector(".token.fork")
        return page.evaluate("new Promise(done => requestAnimationFrame(() => done(performance.now())))") / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=100_000)
    parser.add_argument("--response-tokens", type=int, default=250, help="mean length of a response")
    parser.add_argument("--jsonl", action="store_true", help="report the same pairs from a JSONL file")
    parser.add_argument("--keep", type=Path, help="write the run to this folder, and leave it there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        # Another process makes the data, so that this one's peak memory is the report's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(write_run, folder, options.pairs, options.response_tokens, options.jsonl).result()
        page = folder / "report.html"
        start = time.perf_counter()
        report(str(folder / "pairs.jsonl" if options.jsonl else folder), str(page))
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        shown = page.read_text(encoding="utf-8").count('{"pair":')
        print(
            f"written in {seconds:.1f} s with {peak / 1e6:.0f} MB of memory; {page.stat().st_size / 1e6:.1f} MB; "
            f"{shown} pairs shown; "
            f"opens in {seconds_to_open(page):.2f} s"
        )


if __name__ == "__main__":
    main()
