"""How time and memory grow with the data, on a toy model so that the model itself costs next to nothing."""

import argparse
import random
import tempfile
from pathlib import Path

from benchmark import run_side, run_verb

from cgpo_lightning.doctor.workloads import make_pairs, save_random_model
from cgpo_lightning.storage.tables import write_jsonl


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    counts, rng = parser.parse_args().counts, random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        model = save_random_model(scratch / "model", "toy", num_hidden_layers=1, sliding_window=None)
        common = {"model": model, "device": "cpu", "scratch": folder}
        print(
            "| pairs | `build`, s | its peak GiB | loading, s | its peak GiB | packing a step, ms |\n"
            + "|---" * 6
            + "|"
        )
        for count in counts:
            problems = ({"question": " ".join(f"w{rng.randrange(10, 1000)}" for _ in range(20))} for _ in range(count))
            write_jsonl(scratch / "problems.jsonl", problems)
            data = {"problems": scratch / "problems.jsonl", "template": "w3 {question}", "reward": "LogitsReward"}
            data |= {"max_new_tokens": 12, "decode_slots": 1024, "cache_dir": scratch / "cache"}
            options = [f"--model.policy={model}", *(f"--data.{name}={value}" for name, value in data.items())]
            built = run_verb("build", *options, f"--output={scratch / 'built.parquet'}")
            write_jsonl(scratch / "pairs.jsonl", make_pairs("maths", count, 1000))
            loaded = run_side("load", pairs=str(scratch / "pairs.jsonl"), **common)
            cells = f"{built['wall']:.1f} | {built['memory']:.2f} | {loaded['seconds']:.1f} | {loaded['memory']:.2f}"
            print(f"| {count:,} | {cells} | {loaded['step'] * 1000:.0f} |", flush=True)

        wide = save_random_model(scratch / "wide", "toy", vocab_size=150_000, sliding_window=None)
        pair = {
            "prefix_ids": [rng.randrange(150_000) for _ in range(32_000)],
            "chosen_ids": [4] * 50,
            "rejected_ids": [5] * 50,
        }
        write_jsonl(scratch / "long.jsonl", [pair])
        options = [
            f"--model.policy={wide}",
            f"--data.pairs={scratch / 'long.jsonl'}",
            f"--data.cache_dir={scratch / 'cache'}",
        ]
        run = run_verb("fit", *options, "--trainer.max_steps=1", f"--trainer.default_root_dir={scratch / 'runs'}")
        print(f"\nA step on a 32,000-token prefix, with a vocabulary of 150,000: {run['memory']:.2f} GiB at the peak.")


if __name__ == "__main__":
    main()
