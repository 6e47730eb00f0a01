"""The race: which way of training gives the most accuracy for its tokens and its time?

Every side gets the same problems, solutions, grader and budget. A rival tries each of its settings on the validation
problems, and its best one stands for it. Our default is not tuned. Test problems are read only with `--test`. Each job
is a process with one thread, and finished jobs are kept in `--folder`, so the same command goes on where it stopped.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from cgpo_lightning.evaluation.results import read_outcomes
from cgpo_lightning.evaluation.statistics import accuracy
from cgpo_lightning.pairs.files import read_summary
from cgpo_lightning.problems.arithmetic import arithmetic_rows
from cgpo_lightning.run import Run
from cgpo_lightning.storage.tables import read_rows, without_columns, write_jsonl


@dataclass(frozen=True)
class Task:
    max_new_tokens: int
    budget: int | None = None
    """None where every problem has a solution, so that nothing is generated."""
    solutions: int | None = None
    """How many of the first training rows keep their solution."""

    @property
    def is_bare(self):
        """Then `cgpo fit` gets the training file and nothing else, and holds out its own validation problems."""
        return self.budget is None


TASKS = {
    "word-problems": Task(112, 110_000, solutions=100),
    "arithmetic": Task(96, 55_000),
    "intents": Task(16),
    "bookings": Task(64),
}
ARITHMETIC = {"train": "arithmetic:train:1000", "validation": "arithmetic:validation:200"}
SEARCH, NO_FORKS, NO_SUMS = "--data.recipe=Search", "--data.recipe.forks=false", "--data.recipe.checks_sums=false"
SIDES = {  # each one's options for `cgpo fit` or race_peers.py, and the values that it is tuned over
    "default": ([], {}),
    "large-budget": (["--data.budget=440000"], {}),  # four times that of the word problems
    "without-sums": ([SEARCH, NO_SUMS], {}),
    "sampling-with-sums": ([SEARCH, NO_FORKS], {}),
    "rejection-sampling": ([SEARCH, NO_FORKS, NO_SUMS], {"model.learning_rate": "rates"}),
    "trl-sft": ([], {"rate": "rates", "epochs": "epochs"}),
    "trl-sft-grpo": ([], {"grpo_rate": "grpo_rates"}),  # it goes on from the best model of trl-sft
    "trl-sft-grpo-short": (["--budget=40000"], {"grpo_rate": "grpo_rates"}),  # about the default's time
}


def python(log, *arguments):
    """Return the job's processor seconds. With one thread, that is its wall time on a quiet machine."""
    with log.open("a") as file:
        command = [sys.executable, *map(str, arguments)]
        job = subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=file, stderr=file)
    _, job.returncode, usage = os.wait4(job.pid, 0)
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, job.args)
    return usage.ru_utime + usage.ru_stime


def source(options, name, split):
    if name == "arithmetic" and split == "test":  # its first 500 problems were read before the defaults were final
        rows = [row.original for row in arithmetic_rows("arithmetic:test:1000")]
        write_jsonl(path := options.folder / "arithmetic-test.jsonl", rows[500:])
        return path
    if name == "arithmetic":
        return ARITHMETIC[split]
    path, kept = options.tasks_folder / name / f"{split}.jsonl", TASKS[name].solutions
    if split == "train" and kept is not None:
        rows = [row.original for row in read_rows(path)]
        path = options.folder / f"{name}.jsonl"
        write_jsonl(path, [*rows[:kept], *(without_columns(row, "solution") for row in rows[kept:])])
    return path


def train(options, name, side, settings, seed):
    """The job's folder, which holds its model and its cost."""
    root, task = options.folder / name / "_".join([side, *settings, str(seed)]).replace("--", ""), TASKS[name]
    if (root / "cost.json").exists():
        return root
    root.mkdir(parents=True, exist_ok=True)
    data = {"problems": source(options, name, "train"), "max_new_tokens": task.max_new_tokens, "budget": task.budget}
    data = {key: value for key, value in data.items() if value}
    if side.startswith("trl"):
        model, seconds = options.model, 0
        if "grpo" in side and task.solutions:
            start = train(options, name, "trl-sft", best_settings(options, name, "trl-sft"), seed)
            model, seconds = model_in(start), cost_of(start)["seconds"]
        given = [f"--{key}={value}" for key, value in (data | {"model": model, "seed": seed}).items()]
        seconds += python(root / "log.txt", Path(__file__).with_name("race_peers.py"), root, *given, *settings)
        tokens = json.loads((root / "tokens.json").read_text())
    else:
        data["validation_problems"] = source(options, name, "validation")
        given = [*(f"--data.{key}={value}" for key, value in data.items()), "--trainer.check_val_every_n_epoch=2"]
        given = [*given[: 1 if task.is_bare else None], f"--data.cache_dir={root / 'cache'}"]
        given += [f"--model.policy={options.model}", f"--seed_everything={seed}", f"--trainer.default_root_dir={root}"]
        given += ["--trainer.enable_checkpointing=false"]
        seconds = python(root / "log.txt", Path(__file__).with_name("time_fit.py"), "fit", *given, *settings)
        tokens = sum(read_summary(path).generated_tokens or 0 for path in Run(model_in(root).parent).all_pairs())
    (root / "cost.json").write_text(json.dumps({"tokens": tokens, "seconds": round(seconds)}))
    return root


def model_in(root):
    return max(root.glob("*/model"))


def cost_of(root):
    return json.loads((root / "cost.json").read_text())


def score(options, name, root, split):
    if not (output := root / f"{split}.jsonl").exists():
        given = [f"--model={model_in(root)}", f"--benchmark={source(options, name, split)}", f"--output={output}"]
        given += [f"--max_new_tokens={TASKS[name].max_new_tokens}", f"--cache_dir={root / 'cache'}"]
        python(root / "log.txt", "-m", "cgpo_lightning", "evaluate", *given)
    return accuracy(read_outcomes(output)).value


def best_settings(options, name, side):
    fixed, tuned = SIDES[side]
    choices = ([f"--{key}={value}" for value in getattr(options, values)] for key, values in tuned.items())
    grid = [[*fixed, *choice] for choice in product(*choices)]

    def validated(settings):
        value = score(options, name, train(options, name, side, settings, options.seeds[0]), "validation")
        print(f"{name}, {side} {' '.join(settings)}: {value:.1%} on validation", file=sys.stderr)
        return value

    return max(grid, key=validated) if len(grid) > 1 else grid[0]


def race(options, name, side):
    best = best_settings(options, name, side)
    roots = [train(options, name, side, best, seed) for seed in options.seeds]
    scores = [f"{100 * score(options, name, root, 'test' if options.test else 'validation'):.1f}" for root in roots]
    cost = cost_of(roots[0])
    return f"| {name} | {side} | {' '.join(best)} | {cost['tokens']:,} | {cost['seconds']} | {', '.join(scores)} |"


def applies(task, side):
    """Supervised training needs solutions, and the sides that generate need problems that have none."""
    if side == "trl-sft":
        return task.is_bare or task.solutions
    return side == "default" or not task.is_bare


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks_folder", type=Path, help="holds TASK/train.jsonl, validation.jsonl and test.jsonl")
    parser.add_argument("--folder", type=Path, default=Path("runs/race"), help="for models, logs and results")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rates", nargs="+", type=float, default=[5e-5, 1e-4, 2e-4], help="that the rivals try")
    parser.add_argument("--epochs", nargs="+", type=int, default=[3, 8], help="that SFTTrainer tries")
    parser.add_argument("--grpo_rates", nargs="+", type=float, default=[3e-6, 1e-5, 3e-5])
    parser.add_argument("--test", action="store_true", help="report on the test problems, once the defaults are final")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    print("| task | side | best settings | tokens | seconds | accuracy of each seed, % |\n" + "|---" * 6 + "|")
    with ThreadPoolExecutor(options.workers) as pool:
        grpo = [side for side in options.sides if "grpo" in side]  # these start from the same models, so each waits
        for sides in ([side for side in options.sides if side not in grpo], *([side] for side in grpo)):
            entries = [(name, side) for name, side in product(options.tasks, sides) if applies(TASKS[name], side)]
            for row in pool.map(lambda entry: race(options, *entry), entries):
                print(row, flush=True)


if __name__ == "__main__":
    main()
