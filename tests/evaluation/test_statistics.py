import numpy as np
import pytest
from scipy.stats import binomtest

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.evaluation.statistics import Accuracy, Difference, accuracy, difference

TRIALS = 400
LEAST_COVERAGE = 0.93  # 95%, less two standard errors of the simulation


def outcomes(verdicts):
    return {str(problem): np.atleast_1d(samples).tolist() for problem, samples in enumerate(verdicts)}


def paired(gains, losses, ties):
    return outcomes([False] * gains + [True] * (losses + ties)), outcomes(
        [True] * gains + [False] * losses + [True] * ties
    )


def sample(rng, chances, samples):
    return outcomes(rng.random((len(chances), samples)) < chances[:, None])


@pytest.mark.parametrize(("right", "problems"), [(0, 1), (1, 1), (0, 20), (20, 20), (3, 10), (1008, 2000)])
def test_one_sample_gives_the_exact_binomial_interval(right, problems):
    score = accuracy(outcomes([True] * right + [False] * (problems - right)))
    assert (score.value, score.problems, score.responses) == (right / problems, problems, problems)
    assert (score.low, score.high) == pytest.approx(binomtest(right, problems).proportion_ci())


@pytest.mark.parametrize(
    ("gains", "losses", "ties"), [(0, 5, 0), (0, 6, 0), (6, 0, 90), (1, 1, 0), (9, 2, 30), (30, 48, 900), (30, 49, 900)]
)
def test_one_sample_gives_exact_mcnemar_and_an_interval_that_agrees(gains, losses, ties):
    base, other = paired(gains, losses, ties)
    change = difference(base, other)
    assert change.value == pytest.approx((gains - losses) / (gains + losses + ties))
    assert change.p_value == pytest.approx(binomtest(gains, gains + losses).pvalue)
    assert -1 <= change.low <= change.value <= change.high <= 1
    assert (change.low > 0 or change.high < 0) == (change.p_value < 0.05)
    assert change.significantly_worse == (change.high < 0)
    assert difference(other, base) == Difference(-change.value, -change.high, -change.low, change.p_value)


def test_identical_results_still_leave_doubt():
    change = difference(*paired(0, 0, 20))
    assert (change.value, change.p_value) == (0, 1)
    assert change.high == -change.low == pytest.approx(1 - 0.025 ** (1 / 20))


def test_large_sample_interval_is_the_normal_one():
    change = difference(*paired(3000, 2000, 15000))
    half_width = 1.96 * np.sqrt((0.25 - 0.05**2) / 20000)
    assert (change.low, change.high) == pytest.approx((0.05 - half_width, 0.05 + half_width), abs=1e-4)


def test_copies_of_a_sample_add_no_certainty():
    base, other = paired(9, 2, 30)
    copied = [{problem: verdicts * 4 for problem, verdicts in side.items()} for side in (base, other)]
    assert accuracy(copied[0]).low == pytest.approx(accuracy(base).low)
    assert difference(*copied) == difference(base, other)


def test_problems_weigh_the_same_and_pair_by_id():
    assert accuracy({"a": [True] * 9, "b": [False]}).value == 0.5
    base, other = paired(9, 2, 30)
    assert difference(base, dict(reversed(other.items()))) == difference(base, other)


@pytest.mark.parametrize("samples", [1, 4, 16])
@pytest.mark.parametrize(("problems", "a", "b"), [(5, 1, 1), (18, 0.1, 1.9), (36, 20, 20), (200, 0.5, 0.3)])
def test_accuracy_interval_covers(problems, a, b, samples):
    rng = np.random.default_rng(0)
    scores = [accuracy(sample(rng, rng.beta(a, b, problems), samples)) for _ in range(TRIALS)]
    assert np.mean([score.low <= a / (a + b) <= score.high for score in scores]) >= LEAST_COVERAGE
    if problems == 200:  # and is not merely wide
        spread = np.std([score.value for score in scores])
        assert np.mean([score.high - score.low for score in scores]) < 1.2 * 3.92 * spread


@pytest.mark.parametrize(
    ("problems", "samples", "solved"), [(8, 1, 0.3), (18, 4, 0), (18, 16, 0.15), (150, 1, 0), (150, 4, 0.1)]
)
def test_difference_interval_covers(problems, samples, solved):
    """The second model always solves a share `solved` of the problems, and equals the first on the rest."""
    rng = np.random.default_rng(0)
    changes = []
    for _ in range(TRIALS):
        chances = rng.beta(0.5, 0.5, problems)
        improved = np.where(rng.random(problems) < solved, 1, chances)
        changes.append(difference(sample(rng, chances, samples), sample(rng, improved, samples)))
    assert np.mean([change.low <= solved / 2 <= change.high for change in changes]) >= LEAST_COVERAGE
    assert all((change.low > 0 or change.high < 0) == (change.p_value < 0.05) for change in changes)
    if problems == 150:
        spread = np.std([change.value for change in changes])
        assert np.mean([change.high - change.low for change in changes]) < 1.25 * 3.92 * spread


def test_text():
    assert str(Accuracy(0.504, 0.482, 0.526, 2000, 2000)) == "50.4% (95% interval 48.2 to 52.6)"
    assert str(Difference(0.02, -0.011, 0.05, 0.2)) == "+2.0 points (95% interval -1.1 to +5.0, p = 0.200)"
    assert str(Difference(-0.2, -0.3, -0.1, 1e-9)).endswith("p < 0.001)")


def test_empty_or_unpaired_outcomes_are_refused():
    with pytest.raises(CGPOError, match="needs a problem"):
        accuracy({})
    with pytest.raises(CGPOError, match="same problems"):
        difference({"a": [True]}, {"b": [True]})
