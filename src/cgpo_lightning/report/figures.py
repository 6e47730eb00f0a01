"""Which charts the page has, and what each says."""

import math
from dataclasses import dataclass, field

import numpy as np

from cgpo_lightning.charts import MAX_POINTS, Series, histogram, lines
from cgpo_lightning.report.contents import RunContents
from cgpo_lightning.report.pair_statistics import CONFIDENCE_BINS, POSITION_BINS, PairStatistics

LENGTH_BINS = 24

_SPLITS = {"train/{}": ("training", "main"), "val/{}": ("validation", "second validation")}
_SIDES = {
    "train/chosen_{}": ("chosen", "chosen"),
    "train/rejected_{}": ("rejected", "rejected"),
    "val/chosen_{}": ("chosen in validation", "chosen validation"),
    "val/rejected_{}": ("rejected in validation", "rejected validation"),
}
MAIN_CURVES = [
    ("Validation accuracy", "accuracy", _SPLITS),
    ("Loss", "loss", _SPLITS),
    ("Tokens in a validation response", "response_tokens", _SPLITS),
]
MORE_CURVES = [
    ("Pairs ranked correctly", "preference_accuracy", _SPLITS),
    ("Implicit reward", "reward", _SIDES),
    ("Reward margin", "margin", _SPLITS),
    ("Branch log-probability", "logprob", _SIDES),
    ("Gradient norm", "grad_norm", _SPLITS),
    ("Learning rate", "learning_rate", _SPLITS),
    ("Pairs a second", "pairs_per_second", _SPLITS),
    ("Tokens a second", "tokens_per_second", _SPLITS),
    ("Peak memory, GiB", "peak_memory_gib", _SPLITS),
]


@dataclass(frozen=True)
class Figure:
    title: str
    svg: str
    note: str = ""
    legend: list[tuple[str, str]] = field(default_factory=list)
    """(label, style) of each series."""


def curves(run: RunContents, wanted: list[tuple[str, str, dict[str, tuple[str, str]]]]) -> list[Figure]:
    figures = []
    for title, metric, patterns in wanted:
        series = [
            Series(label, style, run.metrics[pattern.format(metric)])
            for pattern, (label, style) in patterns.items()
            if pattern.format(metric) in run.metrics
        ]
        if series:
            broken = [step for line in series for step, value in line.points if not math.isfinite(value)]
            notes = [f"Not finite, and not drawn: {len(broken):,}, first at step {min(broken):,.0f}."] if broken else []
            if (most := max(len(line.points) for line in series)) > MAX_POINTS:
                notes.append(f"Of {most:,} steps, the lowest and the highest of each stretch are drawn.")
            svg = lines(series, "step", y_percent=metric.endswith("accuracy"), from_zero="_per_" in metric)
            legend = [(line.label, line.style) for line in series if " in " not in line.label]
            legend += [("validation", "muted validation")] * any(" in " in line.label for line in series)
            figures.append(Figure(title, svg, " ".join(notes), legend if len(series) > 1 else []))
    return figures


def confidence(stats: PairStatistics) -> Figure:
    edges = np.linspace(0, 1, CONFIDENCE_BINS + 1).tolist()
    rule = (min(stats.threshold, 1), f"τ = {stats.threshold:.3g}")
    return Figure(
        "Confidence of sampled tokens",
        histogram(edges, {"main": stats.confidences.tolist()}, "confidence", logarithmic=True, rule=rule),
        f"{stats.tokens_under / stats.tokens:.1%} of the {stats.tokens:,} tokens in these pairs’ responses "
        "are under the threshold τ, at which a branch ends. With several rounds, the line is at the highest τ. "
        "The scale is logarithmic.",
    )


def fork_positions(stats: PairStatistics) -> Figure:
    edges = np.linspace(0, 1, POSITION_BINS + 1).tolist()
    early = stats.fork_positions[: POSITION_BINS // 2].sum() / stats.built
    return Figure(
        "Where forks fall",
        histogram(edges, {"main": stats.fork_positions.tolist()}, "position in the response", x_percent=True),
        f"{early:.0%} of forks are in the first half of their response.",
    )


def branch_lengths(stats: PairStatistics) -> Figure:
    both = stats.lengths["chosen"] + stats.lengths["rejected"]
    sizes = sorted(both)
    # A few very long branches would squeeze all others into the first bar.
    usual = sizes[np.searchsorted(np.cumsum([both[size] for size in sizes]), 0.99 * both.total())]
    width = usual // LENGTH_BINS + 1
    last = usual // width
    counts = {side: [0] * (last + 1) for side in ("chosen", "rejected")}
    for side, bins in counts.items():
        for size, count in stats.lengths[side].items():
            bins[min(size // width, last)] += count
    note = f"Mean tokens: {stats.mean_length('chosen'):,.1f} chosen, {stats.mean_length('rejected'):,.1f} rejected."
    if sizes[-1] // width > last:
        note += f" The last bars include all longer ones, up to {sizes[-1]:,}."
    return Figure(
        "Response lengths" if stats.whole_responses else "Branch lengths",
        histogram(range(0, (last + 2) * width, width), dict(counts), "tokens"),
        note,
        [(side, side) for side in counts],
    )


def stop_curve(stats: PairStatistics, own_quantile: float | None) -> Figure:
    points = stats.stop_curve(own_quantile)
    own = next(point for point in points if point.is_own)
    series = Series("tokens", "main", [(point.quantile, point.tokens_per_pair) for point in points])
    rule = (own.quantile, f"at this τ: {own.tokens_per_pair:,.1f}")
    note = "Both branches, cut at each quantile’s τ (Figure 5 of the paper). " + (
        "These pairs hold whole responses, so no branch was stopped in training."
        if stats.whole_responses
        else "Lower quantiles need tokens that were never sampled, and are not drawn."
    )
    svg = lines([series], "stop quantile", x_percent=True, from_zero=True, rule=rule)
    return Figure("Tokens per pair", svg, note)


def pair_figures(stats: PairStatistics) -> list[Figure]:
    figures = [confidence(stats), fork_positions(stats)] if stats.built else []
    return [*figures, branch_lengths(stats)] if stats.with_ids else figures
