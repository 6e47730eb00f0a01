import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cgpo_lightning.models.batching import split_by_budget
from cgpo_lightning.models.blocked import blocked_attention, plan_blocks
from cgpo_lightning.models.tree import pack_rows, pack_tree

sequence = st.lists(st.integers(0, 2), min_size=1, max_size=8)


@given(st.lists(sequence, min_size=1, max_size=12))
def test_a_tree_holds_each_distinct_prefix_once_at_its_depth(sequences):
    packed = pack_tree(sequences)
    assert packed.input_ids.numel() == len({tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))})
    for ids, path in zip(sequences, packed.paths, strict=True):
        assert packed.input_ids[0, path].tolist() == ids
        assert packed.position_ids[0, path].tolist() == list(range(len(ids)))
        assert np.flatnonzero(packed.layout.ends[: path[-1] + 1] > path[-1]).tolist() == path.tolist()


@given(
    st.lists(st.lists(sequence, min_size=1, max_size=3), max_size=12),
    st.integers(1, 40),
    st.integers(1, 3),
    st.booleans(),
)
def test_a_split_has_every_group_once_and_keeps_to_the_budget(groups, budget, multiple, shared):
    batches = split_by_budget(groups, budget, shared=shared, multiple=multiple)
    assert sorted(index for batch in batches for index in batch) == list(range(len(groups)))
    assert len(batches) % multiple == 0 and (multiple > 1 or all(batches))
    for batch in batches:
        if len(batch) > 1:
            assert (pack_tree if shared else pack_rows)(
                [s for i in batch for s in groups[i]]
            ).input_ids.numel() <= budget


@given(st.integers(0, 10**6), st.sampled_from([0, 1, 7, 150]), st.sampled_from([0.0, 1.5]))
def test_blocked_attention_equals_a_dense_mask_in_values_and_gradients(seed, window, softcap):
    rng, sequences = np.random.default_rng(seed), [np.array([0])]
    for _ in range(rng.integers(1, 7)):  # branches off earlier sequences, long enough to cross several blocks
        parent = sequences[rng.integers(len(sequences))]
        sequences.append(np.r_[parent[: rng.integers(len(parent) + 1)], rng.integers(9, size=rng.integers(1, 260))])
    packed = pack_tree(sequences)
    size = packed.input_ids.numel()
    visible = torch.zeros(size, size, dtype=torch.bool)
    for path in map(torch.from_numpy, packed.paths):
        visible[path[:, None], path] = torch.ones(len(path), len(path)).tril().triu(1 - (window or size)).bool()
    q, k, v = (torch.from_numpy(rng.normal(size=(size, heads, 4))).float().requires_grad_() for heads in (4, 2, 2))
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) * 0.7
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    expected = torch.einsum(
        "hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v.repeat_interleave(2, 1)
    )

    plan = plan_blocks(packed.layout.ends, packed.position_ids[0].numpy(), window, torch.float32)
    actual, upstream = blocked_attention(q, k, v, *plan, 0.7, softcap), torch.randn_like(q)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(out, (q, k, v), upstream) for out in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_unrelated_groups_fill_their_batches_evenly():
    rng = np.random.default_rng(0)
    groups = [[[0] * 24 + [1 + index] * int(size)] for index, size in enumerate(rng.gamma(5, 55, 128))]
    sizes = [pack_tree([groups[i][0] for i in batch]).input_ids.numel() for batch in split_by_budget(groups, 1024)]
    assert 0.9 * 1024 < np.mean(sizes) <= max(sizes) <= 1024


@pytest.mark.parametrize("count", [40, 200, 333])
def test_groups_that_need_a_batch_each_leave_none_empty(count):
    groups = [[[0] * 9 + [1 + index] * 600] for index in range(count)] + [[[0] * 9]] * 5
    assert all(split_by_budget(groups, 1024))


def test_a_split_falls_between_prompts_rather_than_inside_one():
    groups = [[[prompt] * 60 + [sample] * 20] for prompt in range(3) for sample in range(4)]
    assert split_by_budget(groups, 225) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
