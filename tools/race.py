"""The race: which way of training on problems with answers gives the most accuracy for its tokens and its time?

Every side gets the same problems, grader and budget of generated tokens. Each tries three rates, and the best on the
validation problems is run once on the test split. Each job is a process with one thread, and `--workers` run at a time.
Finished jobs are kept in `--results`, so the same command goes on where it stopped.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from race_report import plot, table
from svamp import write_splits

SMALL, MEDIUM = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
BUDGET, RESPONSE_TOKENS, SVAMP_TOKENS = 55_000, 96, 128
LIKELIHOOD_RATES, PREFERENCE_RATES = (1.25e-5, 2.5e-5, 5e-5), (3e-6, 1e-5, 3e-5)


@dataclass(frozen=True)
class Side:
    options: tuple[str, ...]
    """For `cgpo fit`, or the name of a function in race_peers.py."""
    tokens_a_problem: int
    """As measured at the standard budget. It sets how many problems a budget buys."""
    rates: tuple[float, ...] = LIKELIHOOD_RATES


OURS, RIVAL, RANDOM = "verified recipe", "rejection sampling, 8 rounds", "verified recipe, forks at random"
SIDES = {
    OURS: Side((), 90),
    RIVAL: Side(("--config=methods/rejection-sampling", "--data.rounds=8"), 54),
    "rejection sampling, 1 round": Side(("--config=methods/rejection-sampling",), 68),
    "DPO on whole responses": Side(("--config=methods/dpo-on-responses",), 285, PREFERENCE_RATES),
    "the paper's rule with rollouts": Side(("--config=methods/paper-rollouts",), 430, PREFERENCE_RATES),
    "TRL SFTTrainer": Side(("sft",), 68),
    "TRL GRPOTrainer": Side(("grpo",), 20, PREFERENCE_RATES),  # it stops by itself when the budget is spent
    RANDOM: Side(("--data.fork_rule=race_peers.random_token",), 90),
}


class Race:
    def __init__(self, options):
        self.options, self.folder, self.path = options, options.folder.absolute(), options.results
        self.folder.mkdir(parents=True, exist_ok=True)

    def results(self):
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def once(self, key, work):
        if key not in self.results():
            value = work()
            with FileLock(self.folder / "results.lock"):
                rows = sorted((self.results() | {key: value}).items())
                draft = self.folder / "results.json"
                draft.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in rows) + "\n}\n")
                draft.replace(self.path)
            print(key, {name: cell for name, cell in value.items() if name != "right"}, flush=True)
        return self.results()[key]

    def python(self, *arguments):
        """Return the job's processor seconds. With one thread, that is its wall time on a quiet machine."""
        tools = str(Path(__file__).absolute().parent)
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), tools]))
        with (self.folder / "log.txt").open("a") as log:
            environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": paths}
            job = subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, stdout=log, stderr=log)
        _, job.returncode, usage = os.wait4(job.pid, 0)
        if job.returncode:
            raise subprocess.CalledProcessError(job.returncode, job.args)
        return usage.ru_utime + usage.ru_stime

    def train(self, name, side, problems, model=SMALL, rate=None, seed=0, limit=RESPONSE_TOKENS, budget=BUDGET):
        """The trained model's folder, and what it cost. Only a side's first rate finds its samples uncached."""
        root, cache = (
            self.folder / "runs" / name.replace("/", "_"),
            self.folder / "cache" / f"{side} {seed} {problems}".replace("/", "_"),
        )
        cost, options = root / "cost.json", SIDES[side].options
        if not cost.exists():
            cold = not cache.exists()
            if side.startswith("TRL"):
                values = [model, problems, limit, rate, seed, budget, str(root), str(cache)]
                seconds = self.python("-m", "race_peers", *options, json.dumps(values))
                tokens = json.loads((root / "tokens.json").read_text())
            else:
                fit = [f"--model.policy={model}", f"--data.problems={problems}", f"--data.max_new_tokens={limit}"]
                fit += [f"--seed_everything={seed}", f"--data.cache_dir={cache}", f"--trainer.default_root_dir={root}"]
                fit += [f"--model.learning_rate={rate}"] * bool(rate) + ["--trainer.enable_checkpointing=false"]
                fit += ["--trainer.enable_progress_bar=false"]
                seconds = self.python("-m", "cgpo_lightning", "fit", *options, *fit)
                tokens = generated_tokens(max(root.glob("*/model")).parent)
            cost.write_text(json.dumps({"tokens": tokens, "seconds": round(seconds), "cold": cold}))
        return max(root.glob("*/model")), json.loads(cost.read_text())

    def score(self, model, benchmark, limit=RESPONSE_TOKENS):
        output = self.folder / "scores" / f"{time.time_ns()}.jsonl"
        options = [f"--model={model}", f"--benchmark={benchmark}", f"--max_new_tokens={limit}", f"--output={output}"]
        self.python("-m", "cgpo_lightning", "evaluate", *options, f"--cache_dir={self.folder / 'cache'}")
        rows = [json.loads(line) for line in output.read_text().splitlines()]
        right = "".join(str(int(row["correct"])) for row in rows)
        return {
            "accuracy": right.count("1") / len(right),
            "cut_off": sum(row["cut_off"] for row in rows),
            "right": right,
        }

    def arithmetic(self, split, side, rate, seed=0, budget=BUDGET):
        name, problems = f"{side}/{rate:g}/{seed}/{budget}", f"arithmetic:{budget // SIDES[side].tokens_a_problem}"

        def work():
            model, cost = self.train(name, side, problems, rate=rate, seed=seed, budget=budget)
            return cost | self.score(model, "arithmetic:test:1000" if split == "test" else "arithmetic:validation:300")

        return self.once(f"{split}/{name}", work)

    def best_rate(self, side):
        side = OURS if side == RANDOM else side
        return max(SIDES[side].rates, key=lambda rate: self.arithmetic("validation", side, rate)["accuracy"])

    def test(self, side, seed=0, budget=BUDGET):
        self.arithmetic("test", side, self.best_rate(side), seed, budget)

    def svamp(self, model):
        """With the default settings, at the training's length limit and at twice that."""
        train, test = write_splits(self.options.svamp, self.folder)
        for limit in (SVAMP_TOKENS, 2 * SVAMP_TOKENS):

            def trained(limit=limit):
                folder, cost = self.train(f"svamp/{model}", OURS, train, model, limit=SVAMP_TOKENS)
                return cost | self.score(folder, test, limit)

            self.once(f"svamp/{model}/{limit}/base", lambda limit=limit: self.score(model, test, limit))
            self.once(f"svamp/{model}/{limit}/trained", trained)

    def stages(self):
        """Each stage's jobs can run side by side."""
        others = [side for side in SIDES if side not in (OURS, RIVAL, RANDOM)]
        return {
            "leaders": [(self.test, OURS), (self.test, RIVAL)],
            "base": [(self.once, "test/base", lambda: self.score(SMALL, "arithmetic:test:1000"))],
            "seeds": [(self.test, side, seed) for seed in (1, 2) for side in (OURS, RIVAL)],
            "others": [(self.test, side) for side in others if not side.startswith("TRL")],
            "budgets": [(self.test, OURS, 0, budget) for budget in (4 * BUDGET, BUDGET // 2)],
            "random": [(self.test, RANDOM, seed) for seed in range(3)],
            "lower-rate": [(self.arithmetic, "validation", OURS, LIKELIHOOD_RATES[0] / 2)],
            "sft": [(self.test, "TRL SFTTrainer")],
            "grpo": [(self.test, "TRL GRPOTrainer")],
            "svamp-135m": [(self.svamp, SMALL)],
            "svamp-360m": [(self.svamp, MEDIUM)],
        }


def generated_tokens(folder):

    from cgpo_lightning.pairs.files import read_summary
    from cgpo_lightning.run import Run

    return sum(read_summary(path).generated_tokens for path in Run(folder).all_pairs())


def main():
    docs = Path(__file__).parents[1] / "docs"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/race"), help="for models, caches and the log")
    parser.add_argument(
        "--results", type=Path, default=docs / "race.json", help="name a new file to run everything again"
    )
    parser.add_argument("--svamp", type=Path, help="SVAMP.json, from github.com/arkilpatel/SVAMP")
    parser.add_argument("--stages", nargs="*", help="by default all; name none to only print the tables")
    parser.add_argument("--workers", type=int, default=2)
    race = Race(options := parser.parse_args())
    stages = race.stages()
    wanted = (
        [name for name in stages if options.svamp or "svamp" not in name] if options.stages is None else options.stages
    )
    for names in ([name for name in wanted if name == "leaders"], [name for name in wanted if name != "leaders"]):
        with ThreadPoolExecutor(options.workers) as pool:  # the leaders come first, since later stages take their rates
            for job in [pool.submit(*job) for name in names for job in stages[name]]:
                job.result()
    print(table(race.results()))
    plot(race.results(), race.path.with_suffix(".svg"))


if __name__ == "__main__":
    main()
