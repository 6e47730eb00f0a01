"""What each part of the search adds: how many problems one fixed model solves with it, on one budget of tokens."""

import argparse
import random
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from cgpo_lightning import CGPODataModule, tune_process
from cgpo_lightning.recipes import Search, search
from cgpo_lightning.recipes.best_first import BestFirst
from cgpo_lightning.recipes.sums import written_sums
from cgpo_lightning.storage.tables import read_rows


class RandomForks(BestFirst):
    """It has the same tokens to choose from, at random costs."""

    def __call__(self, prompt):
        starts, rng, response = super().__call__(prompt), random.Random(prompt.problem.id), None
        while True:
            try:
                response = yield starts.send(response)
            except StopIteration:
                return
            response.alternatives = [{token: rng.random() for token in found} for found in response.alternatives]


def after_solutions(explorer):
    """The model has learned from solutions already, so it is searched as a run that has them would search it."""
    return lambda *arguments, adds_working: explorer(*arguments)


SIDES = {
    "the cheapest forks, with sums corrected": (Search(), BestFirst),
    "random forks, with sums corrected": (Search(), RandomForks),
    "sampling, with sums corrected": (Search(forks=False), BestFirst),
    "the cheapest forks": (Search(checks_sums=False), BestFirst),
    "sampling": (Search(forks=False, checks_sums=False), BestFirst),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("problems", help="a file with answers and no solutions")
    for name, default in (("limit", 120), ("budget", 12_000), ("max_new_tokens", 112)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options, rows = vars(parser.parse_args()), []
    model = options.pop("model")
    tune_process()
    for name, (recipe, explorer) in SIDES.items():
        with tempfile.TemporaryDirectory() as scratch, patch.object(search, "BestFirst", after_solutions(explorer)):
            start, output = time.process_time(), Path(scratch, "rows.jsonl")
            summary = CGPODataModule(model, recipe=recipe, cache_dir=scratch, **options).build(output)
            false = sum(any(found.correction for found in written_sums(row["chosen"])) for row in read_rows(output))
        rows.append(
            f"| {name} | {summary.generated_tokens:,} | {time.process_time() - start:.0f} | {summary.kept} | {false} |"
        )
    print("| side | tokens | seconds | solved | of those, with a false sum |", "|---" * 5 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
