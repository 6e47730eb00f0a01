"""Build with rollouts and evaluate on a real llama.cpp server, which is killed and restarted during each command."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import llama_server


def through_an_outage(options, folder, stage, *arguments):
    """Run a command, and kill the server once `stage` has its first shard. Returns what the command printed."""
    port, settings = llama_server.free_port(), ("-np", 8, "-c", 4096, "-t", 1)
    words = [str(word).replace("URL", f"http://127.0.0.1:{port}") for word in arguments]
    with llama_server.running(options.llama_server, options.gguf, *settings, port=port):
        job = subprocess.Popen([sys.executable, "-m", "cgpo_lightning", *words], stdout=subprocess.PIPE, text=True)
        while job.poll() is None and not list(folder.glob(f"{stage}-*/*.parquet")):
            time.sleep(0.05)
    assert job.poll() is None, "the command ended before the server was killed"
    time.sleep(3)
    with llama_server.running(options.llama_server, options.gguf, *settings, port=port):
        output = job.communicate()[0]
    assert job.returncode == 0, output
    return output


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gguf", required=True, help="the same model, unquantized")
    parser.add_argument("--llama_server", default="llama-server")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        data = {"problems": "arithmetic:8", "max_new_tokens": 96, "candidates": 2, "shard_size": 2, "server": "URL"}
        data |= {"cache_dir": folder, "decode_slots": 8, "reward": "RolloutReward", "reward.rollouts": 2}
        build = ["build", f"--model.policy={options.model}", f"--output={folder / 'pairs.jsonl'}"]
        print(through_an_outage(options, folder, "forks", *build, *(f"--data.{k}={v}" for k, v in data.items())))

        evaluate = ["evaluate", f"--model={options.model}", "--benchmark=arithmetic:24", "--max_new_tokens=96"]
        evaluate += [f"--cache_dir={folder}", "--shard_size=4"]
        served = ["--server=URL", f"--server_model={Path(options.gguf).name}", "--decode_slots=8"]
        print(through_an_outage(options, folder, "responses", *evaluate, *served, f"--output={folder / 'there.jsonl'}"))
        subprocess.run(
            [sys.executable, "-m", "cgpo_lightning", *evaluate, "--precision=fp32", f"--output={folder}/here.jsonl"],
            check=True,
        )
        rows = [map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines()) for name in ("there", "here")]
        same = [there["response"] == here["response"] for there, here in zip(*rows, strict=True)]
        print(f"{sum(same)} of {len(same)} greedy responses equal those of the built-in sampler.")


if __name__ == "__main__":
    main()
