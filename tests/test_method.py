import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cgpo_lightning.method import best_and_worst, least_confident, step_length
from cgpo_lightning.recipes.threshold import quantile


@given(
    st.lists(st.lists(st.floats(0, 1, width=32), min_size=1, max_size=30), min_size=1, max_size=4), st.floats(0, 0.999)
)
def test_the_streamed_quantile_is_numpys(chunks, share):
    expected = np.quantile(np.concatenate(chunks), share)
    assert quantile(lambda: (np.array(chunk, np.float32) for chunk in chunks), share) == pytest.approx(
        expected, abs=1e-12
    )


def test_ties_go_to_the_earlier_token_and_the_more_probable_candidate():
    assert least_confident([0.5, 0.1, 0.1]) == 1
    assert best_and_worst([1, 0, 2, 0, 2]) == (2, 1)
    assert best_and_worst([3, 3, 3]) is None


def test_a_step_ends_before_the_first_unsure_token_after_its_own_first():
    assert step_length([0.01, 0.5, 0.1, 0.09, 0.5], threshold=0.1) == 3
    assert step_length([0.01, 0.5], threshold=0.1) == 2
