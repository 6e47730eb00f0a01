"""What a preference term adds: one round of the default recipe with it and without it, on the same finds."""

import argparse
import math
import tempfile
from dataclasses import dataclass
from unittest.mock import patch

from lightning.pytorch import Trainer, seed_everything
from race_search import after_solutions

import cgpo_lightning
from cgpo_lightning import CGPODataModule, CGPOModule
from cgpo_lightning.evaluation.results import read_outcomes
from cgpo_lightning.evaluation.statistics import accuracy, difference
from cgpo_lightning.models.tree import common_length
from cgpo_lightning.recipes import Search, search
from cgpo_lightning.recipes.branches import pair_text
from cgpo_lightning.recipes.verified import MOST_PAIR_TOKENS


@dataclass(frozen=True)
class WithPreference(Search):
    """Where a find leaves the wrong first try, a few tokens of each also make a pair, as they do in `Verified`."""

    compares = True

    def grow(self, tools):
        yield from super().grow(tools)
        for prompt, (first, *others) in self._search(tools, tools.prompts, {}, has_solutions=False):
            if not first.right and (find := next((one for one in others if one.right), None)):
                fork = common_length(find.ids, first.ids)
                if end := min(MOST_PAIR_TOKENS, len(find.ids) - fork, len(first.ids) - fork):
                    row = {"prefix_ids": prompt.ids.tolist() + find.ids[:fork], "prompt_length": len(prompt.ids)}
                    row |= {"chosen_ids": find.ids[fork:][:end], "rejected_ids": first.ids[fork:][:end]}
                    yield row | pair_text(row, tools.responder) | {"problem_id": prompt.problem.id}


def trained(model, data, steps, seed):
    """The verdicts on the validation problems. Both sides take about the same number of steps."""
    seed_everything(seed)
    rows = CGPODataModule(model, **data).build(f"{data['cache_dir']}/rows.parquet").kept
    datamodule = CGPODataModule(model, pairs_per_step=math.ceil(rows / steps), **data)
    trainer = Trainer(default_root_dir=data["cache_dir"], logger=False, enable_checkpointing=False, gradient_clip_val=1)
    return read_outcomes(cgpo_lightning.fit(CGPOModule(model), datamodule, trainer).run.results("after"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="one that has learned from solutions")
    parser.add_argument("problems", help="a file with answers and no solutions")
    parser.add_argument("validation_problems")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1], help="each gives another order of the rows")
    for name, default in (("limit", 300), ("budget", 30_000), ("max_new_tokens", 112), ("steps", 18)):
        parser.add_argument(f"--{name}", type=int, default=default)
    data = vars(parser.parse_args())
    model, seeds, steps = (data.pop(name) for name in ("model", "seeds", "steps"))
    cgpo_lightning.tune_process()
    with tempfile.TemporaryDirectory() as scratch, patch.object(search, "BestFirst", after_solutions(search.BestFirst)):
        data |= {"cache_dir": scratch, "rounds": 1, "seed": 0}
        for seed in seeds:
            sides = [trained(model, data | {"recipe": recipe}, steps, seed) for recipe in (Search(), WithPreference())]
            print(f"Seed {seed}, without the term and with it:", *map(accuracy, sides), difference(*sides), sep="\n  ")


if __name__ == "__main__":
    main()
