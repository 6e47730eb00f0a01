"""Statistics of all pairs, gathered in one pass."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cgpo_lightning.report.batches import IDS, lengths, present, values
from cgpo_lightning.report.kinds import KINDS, classify

QUANTILES = (0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.2)
CONFIDENCE_BINS = 50
POSITION_BINS = 20

# Positive floats sort as their bits do, so dropping the low bits gives levels that are 0.05% apart at any scale.
_DROPPED_BITS = 12
_LEVELS = int(np.float32(2).view(np.int32)) >> _DROPPED_BITS


@dataclass(frozen=True)
class StopPoint:
    quantile: float
    threshold: float
    tokens_per_pair: float
    is_own: bool


class PairStatistics:
    """Counts over every pair. Those that need confidences cover the `built` pairs, and lengths those `with_ids`."""

    def __init__(self) -> None:
        self.pairs = self.built = self.with_ids = self.tokens = self.tokens_under = self.branch_tokens = 0
        self.threshold, self.trees = 0.0, 0
        self.tree_problems: set[str | int] = set()
        self.whole_responses = False
        self.splits: Counter[str] = Counter()
        self.lengths: dict[str, Counter[int]] = {name.removesuffix("_ids"): Counter() for name in IDS}
        self.confidences = np.zeros(CONFIDENCE_BINS, np.int64)
        self.fork_positions = np.zeros(POSITION_BINS, np.int64)
        self.kinds = np.zeros(len(KINDS), np.int64)
        self.fork_kinds = np.zeros(len(KINDS), np.int64)
        self._levels = np.zeros(_LEVELS, np.int64)
        self._survival_levels = np.zeros(_LEVELS, np.int64)

    def add(self, batch: pa.RecordBatch) -> None:
        self.pairs += len(batch)
        trees = batch.filter(present(batch, ["branch_labels"]))
        self.trees += len(trees)
        self.tree_problems.update(
            row["problem_id"] or row["pair"] for row in trees.select(["problem_id", "pair"]).to_pylist()
        )
        self.splits.update(batch["split"].drop_null().to_pylist())
        has_ids = present(batch, IDS)
        self.with_ids += int(has_ids.sum())
        for part, counts in self.lengths.items():
            counts.update(lengths(batch[f"{part}_ids"])[has_ids].tolist())
        if pc.any(batch["built"]).as_py():
            built = batch.filter(batch["built"])
            self.built += len(built)
            self._add_responses(built)
            self._add_branches(built)

    def _add_responses(self, built: pa.RecordBatch) -> None:
        sizes, forks = lengths(built["confidences"]), built["fork"].to_numpy()
        confidences, thresholds = values(built["confidences"]), built["threshold"].to_numpy()
        self.threshold = max(self.threshold, float(thresholds.max()))
        self.tokens += len(confidences)
        self.tokens_under += int((confidences < thresholds.astype(np.float32).repeat(sizes)).sum())
        self._levels += _count_levels(confidences)
        bins = np.minimum((confidences.astype(np.float64) * CONFIDENCE_BINS).astype(np.int64), CONFIDENCE_BINS - 1)
        self.confidences += np.bincount(bins, minlength=CONFIDENCE_BINS)
        self.fork_positions += np.bincount(forks * POSITION_BINS // sizes, minlength=POSITION_BINS)
        starts = sizes.cumsum() - sizes
        kinds = classify(built["response_tokens"].flatten(), starts)
        self.kinds += np.bincount(kinds, minlength=len(KINDS))
        self.fork_kinds += np.bincount(kinds[starts + forks], minlength=len(KINDS))
        prefix_is_prompt = lengths(built["prefix_ids"]) == built["prompt_length"].to_numpy()
        self.whole_responses |= bool((prefix_is_prompt & (forks > 0)).any())

    def _add_branches(self, built: pa.RecordBatch) -> None:
        thresholds = built["threshold"].to_numpy().astype(np.float32)
        for name in ("chosen_confidences", "rejected_confidences"):
            sizes = lengths(built[name])
            survival = _survival(values(built[name]), sizes)
            self._survival_levels += _count_levels(survival)
            self.branch_tokens += int((survival >= thresholds.repeat(sizes)).sum())

    def mean_length(self, part: str) -> float:
        return sum(length * count for length, count in self.lengths[part].items()) / self.with_ids

    def stop_curve(self, own_quantile: float | None) -> list[StopPoint]:
        """Tokens in both branches, had they stopped at each quantile's τ (Figure 5).

        Branches that stopped at the run's τ say nothing about a lower one, so those quantiles are left out.
        """
        own = self.tokens_under / self.tokens if own_quantile is None else own_quantile
        points = [StopPoint(own, self.threshold, self.branch_tokens / self.built, is_own=True)]
        cumulative = self._levels.cumsum()
        for quantile in QUANTILES:
            level = int(np.searchsorted(cumulative, quantile * (self.tokens - 1), side="right"))
            threshold = float(np.int32(level << _DROPPED_BITS).view(np.float32))
            known = self.whole_responses or (quantile > own and threshold >= self.threshold)
            if known and abs(quantile - own) > 0.001:  # any closer, and it is the run's own point
                tokens = int(self._survival_levels[level:].sum())
                points.append(StopPoint(quantile, threshold, tokens / self.built, is_own=False))
        return sorted(points, key=lambda point: point.quantile)


def _count_levels(confidences: np.ndarray) -> np.ndarray:
    return np.bincount(np.abs(confidences).view(np.int32) >> _DROPPED_BITS, minlength=_LEVELS)  # abs: -0.0


def _survival(confidences: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The highest τ at which each token stays in its branch: the least confidence so far, the forced token's aside."""
    bits = confidences.view(np.int32).astype(np.int64)
    bits[sizes.cumsum() - sizes] = np.float32(1.5).view(np.int32)
    # Each branch is moved below all earlier ones, so one running minimum restarts at every branch.
    shift = np.arange(len(sizes)).repeat(sizes) << 32
    return (np.minimum.accumulate(bits - shift) + shift).astype(np.int32).view(np.float32)
