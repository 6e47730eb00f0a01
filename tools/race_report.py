"""The race's results, as Markdown tables and a plot."""

from collections import defaultdict

import numpy as np

from cgpo_lightning.evaluation.statistics import accuracy, difference

OURS, BUDGET = "verified recipe", 55_000


def outcomes(runs):
    """Several seeds are pooled by problem."""
    return {f"{n:04}": [run["right"][n] == "1" for run in runs] for n in range(len(runs[0]["right"]))}


def entries(results):
    """For each side and budget on the test split: its rate, its runs, and its mean tokens and seconds."""
    found, cold = defaultdict(list), defaultdict(dict)
    for key, run in results.items():
        split, side, *rest = key.split("/")
        if split in ("validation", "test") and rest:
            rate, seed, budget = rest
            if run["cold"]:
                cold[side, int(budget)][seed] = run["seconds"]
            if split == "test":
                found[side, int(budget), rate].append(run)
    return {
        (side, budget): (rate, runs, np.mean([run["tokens"] for run in runs]), np.mean([*cold[side, budget].values()]))
        for (side, budget, rate), runs in sorted(found.items(), key=lambda item: -accuracy(outcomes(item[1])).value)
    }


def points(change):
    return f"{100 * change.value:+.1f} ({100 * change.low:+.1f} to {100 * change.high:+.1f})"


def markdown(*rows):
    header, *rest = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *rest]) + "\n"


def table(results):
    found, tuning, svamp = entries(results), defaultdict(list), []
    if "test/base" not in results or (OURS, BUDGET) not in found:
        return "The stages `base` and `leaders` have not run yet."
    base, ours = outcomes([results["test/base"]]), outcomes(found[OURS, BUDGET][1])
    rows = [["starting model", "", 0, 0, f"{100 * accuracy(base).value:.1f}", "", ""]]
    for (side, budget), (rate, runs, tokens, seconds) in found.items():
        scores, own = ", ".join(f"{100 * run['accuracy']:.1f}" for run in runs), outcomes(runs)
        against = "" if (side, budget) == (OURS, BUDGET) else points(difference(ours, own))
        rows.append([side, rate, f"{tokens:,.0f}", f"{seconds:,.0f}", scores, points(difference(base, own)), against])
    for key, run in results.items():
        split, *rest = key.split("/")
        if split == "validation":
            tuning[rest[0]].append((float(rest[1]), run["accuracy"]))
        elif split == "svamp" and rest[-1] == "trained":
            sides = results[key.replace("trained", "base")], run
            scores = [f"{100 * side['accuracy']:.1f} ({side['cut_off']} cut off)" for side in sides]
            svamp.append([*rest[1:3], *scores, points(difference(*(outcomes([side]) for side in sides)))])
    header = ["side", "rate", "generated tokens", "seconds", "test accuracy of each seed, %", "gain", "against ours"]
    tried = [
        [side, ", ".join(f"{rate:g}: {100 * value:.1f}" for rate, value in sorted(runs))]
        for side, runs in tuning.items()
    ]
    tables = [markdown(header, *rows), markdown(["side", "validation accuracy at each rate, %"], *tried)]
    return "\n".join(
        tables + [markdown(["model", "length limit", "before, %", "after, %", "gain"], *svamp)] * bool(svamp)
    )


def plot(results, path):
    import matplotlib.pyplot as plt

    if "test/base" not in results:
        return
    plt.rcParams |= {
        "svg.fonttype": "none",
        "svg.hashsalt": "race",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    figure, axes = plt.subplots(1, 2, figsize=(10, 4.4), sharey=True, layout="constrained")
    lines = defaultdict(list)
    for (side, _), (_, runs, tokens, seconds) in entries(results).items():
        lines[side].append((tokens, seconds, accuracy(outcomes(runs))))
    for column, (axis, label) in enumerate(zip(axes, ("generated tokens", "seconds on one core"), strict=True)):
        for marker, (side, line) in zip("osD^vP*X", lines.items(), strict=False):
            xs, scores = zip(
                *sorted(((point[column], point[2]) for point in line), key=lambda pair: pair[0]), strict=True
            )
            errors = 100 * np.array([(score.value - score.low, score.high - score.value) for score in scores]).T
            axis.errorbar(
                xs, [100 * score.value for score in scores], errors, marker=marker, label=None if column else side
            )
        axis.axhline(
            100 * results["test/base"]["accuracy"], color="grey", ls="--", label=None if column else "starting model"
        )
        axis.set(xlabel=label, xlim=(0, None), ylabel=None if column else "test accuracy, % (95% intervals)")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})
