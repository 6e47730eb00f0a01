from collections import Counter
from itertools import takewhile

import numpy as np
import pyarrow as pa
import pytest

from cgpo_lightning.charts import MAX_POINTS, thin
from cgpo_lightning.report import batches as source
from cgpo_lightning.report.kinds import KINDS, classify
from cgpo_lightning.report.pair_statistics import CONFIDENCE_BINS, POSITION_BINS, QUANTILES, PairStatistics


def gather(path):
    stats = PairStatistics()
    for batch in source.read_batches(path):
        stats.add(batch)
    return stats


def kinds_of(tokens):
    return [KINDS[kind] for kind in classify(pa.array(tokens), np.array([0]))]


def counted(bins):
    return Counter(dict(enumerate(bins.tolist())))


def kept_tokens(confidences, threshold):
    return 1 + len(list(takewhile(lambda confidence: confidence >= threshold, confidences[1:])))


@pytest.mark.parametrize("name", ["pairs.parquet", "pairs.jsonl"])
def test_counts_equal_plain_loops(pair, save, name):
    rows = [pair(seed) for seed in range(300)]
    stats = gather(save(rows, name))
    confidences = [confidence for row in rows for confidence in row["confidences"]]
    assert (stats.pairs, stats.built, stats.tokens) == (300, 300, len(confidences))
    assert stats.tokens_under == sum(confidence < 0.1 for confidence in confidences)
    bins = Counter(min(int(confidence * CONFIDENCE_BINS), CONFIDENCE_BINS - 1) for confidence in confidences)
    assert counted(stats.confidences) == bins
    positions = Counter(row["fork"] * POSITION_BINS // len(row["confidences"]) for row in rows)
    assert counted(stats.fork_positions) == positions
    assert stats.lengths["rejected"] == Counter(len(row["rejected_ids"]) for row in rows)
    assert stats.mean_length("chosen") == pytest.approx(np.mean([len(row["chosen_ids"]) for row in rows]))
    kinds = [[KINDS.index(kind) for kind in kinds_of(row["response_tokens"])] for row in rows]
    assert counted(stats.kinds) == Counter(kind for response in kinds for kind in response)
    assert counted(stats.fork_kinds) == Counter(each[row["fork"]] for each, row in zip(kinds, rows, strict=True))


@pytest.mark.parametrize("whole", [False, True])
def test_stop_curve_equals_cutting_each_branch(pair, save, whole):
    rows = [pair(seed, threshold=0.125, whole=whole) for seed in range(300)]
    confidences = [confidence for row in rows for confidence in row["confidences"]]
    points = gather(save(rows)).stop_curve(None)
    (own,) = (point for point in points if point.is_own)
    assert (own.threshold, own.quantile) == (0.125, np.mean(np.array(confidences) < 0.125))
    others = [point for point in points if not point.is_own]
    assert [point.quantile for point in others] == [q for q in QUANTILES if whole or q > own.quantile]
    for point in others:
        assert point.threshold == pytest.approx(np.quantile(confidences, point.quantile, method="lower"), rel=5e-4)
    for point in points:
        branches = [row[f"{side}_confidences"] for row in rows for side in ("chosen", "rejected")]
        assert point.tokens_per_pair == sum(kept_tokens(branch, point.threshold) for branch in branches) / len(rows)


def test_ready_made_rows_count_only_where_they_can(pair, save):
    text_only = {"prompt": "p", "chosen": " ", "rejected": "r"}
    ids_only = {"prefix_ids": [1], "chosen_ids": [2], "rejected_ids": [3]}
    stats = gather(save([text_only, pair(tokens=["a", "b"]), ids_only], "pairs.jsonl"))
    assert (stats.pairs, stats.with_ids, stats.built, stats.tokens) == (3, 2, 1, 2)


def test_batches_shrink_as_responses_grow(pair, save, monkeypatch):
    monkeypatch.setattr(source, "BATCH_VALUES", 1000)
    path = save([pair(seed, tokens=["a"] * 500) for seed in range(6)])
    assert [batch["pair"].to_pylist() for batch in source.read_batches(path)] == [[1, 2], [3, 4], [5, 6]]


def test_kinds_follow_the_documented_rules():
    expected = [
        ("Bangkok", "Other"),  # any word has a capital at the start of a sentence
        (" is", "Auxiliary verb"),
        (" not", "Particle"),
        (" Honolulu", "Proper noun"),
        (",", "Other"),
        (" thous", "Other"),
        ("and", "Other"),  # the rest of a word
        (" and", "Conjunction"),
        (" simplifies", "Verb"),
        (" dividing", "Verb"),
        (" 3.5", "Number"),
        (" ×", "Symbol"),
        (" twelve", "Number"),
        (" \\(", "Symbol"),
        (".", "Other"),
        (" Maria", "Other"),
        ("", "Other"),
        ("<|im_end|>", "Other"),
    ]
    tokens = [token for token, _ in expected]
    assert list(zip(tokens, kinds_of(tokens), strict=True)) == expected


def test_a_long_curve_keeps_real_points_and_its_spikes_and_loses_what_is_not_finite():
    points = [(step, {4321: 9.0, 77: -5.0}.get(step, step % 3)) for step in range(9 * MAX_POINTS)]
    kept = thin([*points, (9000, float("nan"))])
    assert {(4321, 9.0), (77, -5.0), points[0], points[-1]} <= set(kept) <= set(points) and len(kept) <= MAX_POINTS
