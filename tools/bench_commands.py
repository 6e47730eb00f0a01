"""Time each command at two sizes. A toy model costs next to nothing, so the handling of the data shows."""

import argparse
import random
import tempfile
from pathlib import Path

from benchmark import run_side, run_verb

from cgpo_lightning.doctor.workloads import SHAPES
from cgpo_lightning.storage.tables import write_jsonl


def commands(model, folder, count):
    """Each one's name and arguments. A tenth of the problems have a solution, and the search solves no other."""
    rng, problems, cache = random.Random(count), folder / "problems.jsonl", folder / "cache"

    def words(length):
        return " ".join(f"w{rng.randrange(10, 1000)}" for _ in range(length))

    rows = [{"question": words(20), "answer": str(rng.randrange(1000))} for _ in range(count)]
    write_jsonl(problems, rows)
    solved = ({"question": row["question"], "solution": words(8)} for row in rows[: count // 10])
    write_jsonl(training := folder / "training.jsonl", [*solved, *rows[count // 10 :]])
    data = {"problems": training, "template": "w3 {question}", "max_new_tokens": 12, "cache_dir": cache}
    job = [f"--model.policy={model}", *(f"--data.{name}={value}" for name, value in data.items())]
    default = [*job, f"--data.budget={20 * count}", f"--trainer.default_root_dir={folder / 'runs'}"]
    yield "plan", ["plan", *default]
    yield "build, the paper's method", ["build", *job, "--data.reward=LogitsReward", f"--output={folder / 'p.parquet'}"]
    yield "fit, the default recipe", ["fit", *default]
    [run] = (folder / "runs").iterdir()
    yield "report", ["report", str(run)]
    yield "export", ["export", f"--checkpoint={max((run / 'checkpoints').iterdir())}", f"--output={folder / 'export'}"]
    first, second = str(folder / "first.jsonl"), str(folder / "second.jsonl")
    asked = [f"--model={run / 'model'}", f"--benchmark={problems}", "--max_new_tokens=12", f"--cache_dir={cache}"]
    yield "evaluate", ["evaluate", *asked, f"--output={first}"]
    yield "grade", ["grade", f"--responses={first}", f"--output={second}"]
    yield "compare", ["compare", first, second]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 10_000], help="of problems")
    parser.add_argument("--shape", choices=SHAPES, default="toy", help="of the model, whose weights are random")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="on which the weights are drawn")
    options = parser.parse_args()
    print("| problems | command | seconds | peak resident GiB |\n" + "|---" * 4 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        model = f"{scratch}/model"
        run_side("random_model", folder=model, shape=options.shape, device=options.device)
        for count in options.counts:
            for name, arguments in commands(model, Path(scratch, str(count)), count):
                run = run_verb(*arguments)
                print(f"| {count:,} | {name} | {run['wall']:.1f} | {run['memory']:.2f} |", flush=True)


if __name__ == "__main__":
    main()
