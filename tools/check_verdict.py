"""How often simulated runs are called better: with no true gain, and with one that grows over the run."""

from pathlib import Path

import numpy as np

from cgpo_lightning.evaluation.results import Results
from cgpo_lightning.evaluation.verdict import judge

RUNS = 200
COLUMNS = {  # the validations, the final gain, and the share of problems whose verdict is a coin flip
    "no gain, best of 2": (2, 0, 1),
    "no gain, best of 8": (8, 0, 0.4),
    "no gain, best of 16": (16, 0, 1),
    "5 points, best of 8": (8, 0.05, 0.4),
    "5 points, tested": (1, 0.05, 0.4),
    "10 points, best of 8": (8, 0.1, 0.4),
    "10 points, tested": (1, 0.1, 0.4),
}


def is_called_better(rng, problems, validations, gain, open_share):
    settled, is_open = rng.random(problems) < 0.5, rng.random(problems) < open_share
    chances = 0.5 + np.linspace(0, gain / open_share, validations + 1)
    rows = (np.where(is_open, rng.random(problems) < chance, settled).tolist() for chance in chances)
    start, *steps = ({str(n): [right] for n, right in enumerate(row)} for row in rows)
    best = max(steps, key=lambda step: sum(right for [right] in step.values()))
    return judge(Results(Path(), start), Results(Path(), best), rivals=steps).beats_start


def main():
    rng = np.random.default_rng(0)
    print(f"| problems | {' | '.join(COLUMNS)} |\n" + "|---" * (len(COLUMNS) + 1) + "|")
    for problems in (20, 100, 1000):
        shares = (np.mean([is_called_better(rng, problems, *case) for _ in range(RUNS)]) for case in COLUMNS.values())
        print(f"| {problems:,} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
