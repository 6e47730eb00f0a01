"""Accuracy, and the difference of two accuracies, with intervals.

The problem is the unit, because samples of one problem are not independent. With one sample a problem these are exact
binomial methods. With several, the same formulas take effective counts, scaled by how much the problems' scores vary.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import betainc, betaincinv, ndtri

from cgpo_lightning.errors import require

Outcomes = Mapping[str, Sequence[bool]]
"""The verdicts on each problem's samples, by the problem's id."""

ALPHA = 0.05
# The spread is estimated as if this many more problems were all-or-nothing: a few problems can look alike by chance.
CAUTIOUS_PROBLEMS = 2
_GRID = (np.arange(500) + 0.5) / 500


@dataclass(frozen=True)
class Accuracy:
    """The mean over problems of the share of right samples (pass@1), and its 95% interval, as fractions."""

    value: float
    low: float
    high: float
    problems: int
    responses: int

    def __str__(self) -> str:
        return f"{self.value:.1%} (95% interval {100 * self.low:.1f} to {100 * self.high:.1f})"


@dataclass(frozen=True)
class Difference:
    """One accuracy minus the base's, as fractions. The 95% interval excludes 0 just when the p-value is under 0.05."""

    value: float
    low: float
    high: float
    p_value: float

    @property
    def significantly_worse(self) -> bool:
        return self.value < 0 and self.p_value < ALPHA

    @property
    def significantly_better(self) -> bool:
        return self.value > 0 and self.p_value < ALPHA

    def __str__(self) -> str:
        p_value = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
        return (
            f"{100 * self.value:+.1f} points (95% interval {100 * self.low:+.1f} to {100 * self.high:+.1f}, {p_value})"
        )


def accuracy(outcomes: Outcomes) -> Accuracy:
    """With the Clopper-Pearson interval."""
    scores = _scores(outcomes)
    problems, responses, value = len(scores), sum(map(len, outcomes.values())), float(scores.mean())
    spread = scores.var() / (value * (1 - value)) if 0 < value < 1 else 1.0  # 1 if each problem scores 0 or 1
    trials = min(responses, problems * (problems + CAUTIOUS_PROBLEMS) / (problems * spread + CAUTIOUS_PROBLEMS))
    right, wrong = value * trials, (1 - value) * trials
    low, high = _lower_share(right, wrong, ALPHA / 2), 1 - _lower_share(wrong, right, ALPHA / 2)
    return Accuracy(value, float(low), float(high), problems, responses)


def difference(base: Outcomes, other: Outcomes) -> Difference:
    """Paired by problem: the exact two-sided McNemar test, and the interval that agrees with it."""
    require(
        base.keys() == other.keys(),
        f"A paired comparison needs the same problems on both sides, and {len(base.keys() ^ other.keys()):,} are on "
        "one side only. Evaluate both models on the same benchmark.",
    )
    changes = _scores(other) - _scores(base)
    # The typical size of a change: 1 with one sample a problem. Counts in this unit have the variance of the changes.
    unit = (np.square(changes).sum() + CAUTIOUS_PROBLEMS) / (np.abs(changes).sum() + CAUTIOUS_PROBLEMS)
    gains, losses, ties = (
        float(part.sum() / unit) for part in (changes.clip(min=0), (-changes).clip(min=0), 1 - np.abs(changes))
    )
    tail = betainc(max(gains, losses), min(gains, losses) + 1, 0.5) if gains or losses else 1.0
    low, high = _lower_difference(gains, losses, ties), -_lower_difference(losses, gains, ties)
    return Difference(float(changes.mean()), low, high, min(1.0, 2 * float(tail)))


def problems_needed(base: Outcomes, other: Outcomes) -> int | None:
    """How many problems would show the gain that was seen, or else one of 5 points, four times in five.

    It is None where these problems were enough to show a gain of 5 points, and there is none.
    """
    changes = _scores(other) - _scores(base)
    gain = changes.mean() if changes.mean() > 0 else 0.05
    variance = max(np.square(changes).mean(), gain)
    needed = float(f"{(ndtri(1 - ALPHA / 2) + ndtri(0.8)) ** 2 * variance / gain**2:.2g}")
    return int(needed) if changes.mean() > 0 or needed > len(changes) else None


def best_by_cross_validation(candidates: Sequence[Outcomes], folds: int = 10) -> Outcomes:
    """Each problem's verdicts from the candidate that is best on the other folds, the last one on a tie.

    The best of several candidates scores too well on the problems that chose it. These verdicts do not.
    """
    scores, problems = np.array([_scores(candidate) for candidate in candidates[::-1]]), sorted(candidates[0])
    fold_of = np.arange(len(problems)) % folds
    best = [candidates[::-1][scores[:, fold_of != fold].sum(1).argmax()] for fold in range(folds)]
    return {problem: best[fold][problem] for problem, fold in zip(problems, fold_of, strict=True)}


def _scores(outcomes: Outcomes) -> np.ndarray:
    require(outcomes and all(map(len, outcomes.values())), "Accuracy needs a problem, and a response to each problem.")
    return np.array([sum(outcomes[problem]) / len(outcomes[problem]) for problem in sorted(outcomes)])


def _lower_share(hits: float, misses: float, level: float | np.ndarray) -> np.ndarray:
    """The exact lower confidence limit of a binomial share, at each level."""
    return betaincinv(hits, misses + 1, level) if hits else np.zeros_like(level)


def _lower_difference(gains: float, losses: float, ties: float) -> float:
    """The difference is c(2g - 1), where c is the share of problems that changed and g the share of those that gained.

    Each share has an exact confidence distribution, a beta. The limit is a quantile of their product ("melding"),
    with c taken from its upper distribution where the product is negative and from its lower one elsewhere.
    """
    if not gains:
        return float(_lower_share(ties, losses, ALPHA / 2)) - 1
    few_changed, many_changed = _lower_share(gains + losses, ties, _GRID), 1 - _lower_share(ties, gains + losses, _GRID)

    def excess_below(limit: float) -> float:
        changed = many_changed if limit < 0 else few_changed
        gained = (1 + limit / changed.clip(min=1e-300)) / 2
        return float(betainc(gains, losses + 1, gained.clip(0, 1)).mean()) - ALPHA / 2

    return float(brentq(excess_below, -1, 1))
