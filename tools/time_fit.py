"""Run `cgpo` with these arguments, and print how its wall time divides into decoding, steps and all the rest."""

import json
import sys
import time
from collections import Counter
from functools import wraps

START, SECONDS = time.perf_counter(), Counter()


def timed(owner, name, part):
    function = getattr(owner, name)

    @wraps(function)
    def wrapper(*arguments, **keywords):
        start = time.perf_counter()
        try:
            return function(*arguments, **keywords)
        finally:
            SECONDS[part] += time.perf_counter() - start

    setattr(owner, name, wrapper)


def main():
    from cgpo_lightning.commands.process import import_for_good

    import_for_good("cgpo_lightning.pipeline")
    from lightning.pytorch.loops.optimization.automatic import _AutomaticOptimization

    from cgpo_lightning import cli
    from cgpo_lightning.sampling import decode, stepper

    for owner, name in ((decode, "fill"), (stepper.Stepper, "extend"), (stepper.Stepper, "run")):
        timed(owner, name, "decoding")
    timed(_AutomaticOptimization, "run", "steps")
    cli.main(sys.argv[1:])
    SECONDS["rest"] = time.perf_counter() - START - SECONDS.total()
    print(json.dumps({part: round(seconds, 1) for part, seconds in SECONDS.items()}))


if __name__ == "__main__":
    main()
