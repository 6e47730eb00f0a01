"""A prefix with any number of labelled branches."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch.nn.functional as F

from cgpo_lightning import CGPODataModule, CGPOError
from cgpo_lightning.pairs.store import PairStore
from cgpo_lightning.report.page import report


def make_trees(seed):
    rng, rows = np.random.default_rng(seed), tiny.make_pairs(8, seed)
    for n, count in enumerate([1, 1, 3, 4, 5, 2]):
        branches = [[3 + b, *rng.integers(3, tiny.VOCABULARY, rng.integers(6)).tolist()] for b in range(count)]
        labels = [n == 0] if count == 1 else (rng.random(count) < 0.5).tolist()
        rows[n] = {"prefix_ids": rows[n]["prefix_ids"], "branch_ids": branches, "branch_labels": labels}
    return [rows[n] for n in rng.permutation(8)]


def plain_loss(model, row):
    branches = row.get("branch_ids") or [row["chosen_ids"], row["rejected_ids"]]
    scores = [tiny.plain_logprob(model, row["prefix_ids"], ids) for ids in branches]
    labels = row.get("branch_labels", [True, False])
    good, bad = ([n for n, label in enumerate(labels) if label == wanted] for wanted in (True, False))
    margins = [scores[g] - scores[b] for g in good for b in bad]
    terms = (
        [-F.logsigmoid(0.1 * (m - m.detach())) for m in margins],
        [-0.5 * scores[g] / len(branches[g]) for g in good],
    )
    return sum(sum(values) / len(values) for values in terms if values)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("budget", [1, 4096])
def test_trees_train_as_a_plain_loop_over_their_branches(llama, seed, budget):
    rows, seen, plain = make_trees(seed), tiny.Gradients(), tiny.plain_model(llama)
    module = tiny.fit(llama, rows, {"nll_weight": 0.5, "token_budget": budget}, max_steps=1, callbacks=[seen])
    loss = sum(plain_loss(plain, row) for row in rows) / len(rows)
    loss.backward()
    assert tiny.metric(module, "train/loss") == pytest.approx([loss.item()], abs=1e-4)
    assert tiny.relative_error(seen.steps[0], {name: weight.grad for name, weight in plain.named_parameters()}) < 1e-4


def test_a_file_of_trees_keeps_the_pair_columns_and_is_read_back_whole(llama):
    rows = make_trees(0)
    data = tiny.fit(llama, rows, {"nll_weight": 1}, max_steps=1).trainer.datamodule
    for given, stored in zip(rows, pq.read_table(data.run.pairs).to_pylist(), strict=True):
        assert given.items() <= stored.items()
        labelled = list(zip(given.get("branch_ids", ()), given.get("branch_labels", ()), strict=True))
        assert stored["chosen_ids"] == next((ids for ids, label in labelled if label), given.get("chosen_ids"))
        assert (stored["rejected"] is None) == (stored["rejected_ids"] is None)
    stored = PairStore(data.run.pairs, 0, 0)
    for index in range(len(rows)):
        np.testing.assert_array_equal(stored[index].reference, data.store[index].reference)
    CGPODataModule(llama, pairs=data.run.pairs).build("again.jsonl")
    assert (
        tiny.fit(llama, "again.jsonl", {"nll_weight": 1}, max_steps=1).trainer.datamodule.store.digest
        == data.store.digest
    )
    for source in (str(data.run.folder), "again.jsonl"):
        report(source)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"branch_labels": [True]}, "true or false for each"),
        ({"branch_labels": [True, 0.5]}, "true or false for each"),
        ({"chosen_ids": [5]}, "`chosen_ids` is not the first such branch"),
        ({"branch_ids": [[4], [999]]}, "outside the vocabulary"),
        ({"branch_ids": [[4], [4]]}, "1 with identical branches"),
    ],
)
def test_a_faulty_tree_is_refused_by_row(llama, row, message):
    tree = {"prefix_ids": [3], "branch_ids": [[4], [5]], "branch_labels": [True, False]}
    with pytest.raises(CGPOError, match=message):
        CGPODataModule(llama, pairs=[tree | row]).build("pairs.jsonl")
