"""The estimates agree with rliable, and the intervals hold the truth as often as they claim to."""

import numpy as np
import pytest
from scipy.stats import trim_mean

from impala.compare.estimates import few_seeds_caution, iqm, iqm_interval, probability_of_improvement

# Ten runs on each of three envs. rliable 1.2.0 gave the expected values below, with 50,000 resamples.
FIRST = [
    [0.62, 0.71, 0.55, 0.93, 0.48, 0.66, 0.80, 0.59, 0.74, 0.10],
    [1.20, 0.95, 1.43, 1.05, 0.88, 1.31, 2.60, 1.12, 0.99, 1.27],
    [0.31, 0.45, 0.28, 0.52, 0.40, 0.05, 0.37, 0.61, 0.33, 0.47],
]
SECOND = [
    [0.50, 0.62, 0.41, 0.58, 0.77, 0.35, 0.53, 0.66, 0.44, 0.49],
    [0.90, 1.10, 0.72, 1.25, 0.84, 0.97, 1.02, 0.30, 1.15, 0.93],
    [0.42, 0.36, 0.55, 0.29, 0.48, 0.60, 0.33, 0.45, 0.39, 0.51],
]


@pytest.mark.parametrize(
    ("scores", "expected", "interval"), [(FIRST, 0.684375, (0.619, 0.749)), (SECOND, 0.5725, (0.498, 0.640))]
)
def test_the_iqm_is_rliables_and_its_interval_is_a_little_wider(scores, expected, interval):
    assert iqm(scores) == pytest.approx(expected)
    low, high = iqm_interval(scores)
    assert 1 < (expected - low) / (expected - interval[0]) < 1.2
    assert 1 < (high - expected) / (interval[1] - expected) < 1.2


def test_the_probability_of_improvement_is_rliables():
    assert probability_of_improvement(FIRST, SECOND) == pytest.approx(0.6233333)


@pytest.mark.parametrize("runs", range(1, 10))
def test_any_number_of_runs_is_trimmed_as_scipy_does(runs):
    assert iqm([own[:runs] for own in FIRST]) == pytest.approx(trim_mean(np.array(FIRST)[:, :runs], 0.25, axis=None))


def test_an_env_with_more_runs_counts_no_more():
    assert iqm([[0.0] * 14, [1.0] * 2]) == pytest.approx(0.5)
    assert probability_of_improvement([[1] * 9, [0]], [[0], [1] * 9]) == 0.5


def normal(generator, shape):
    return generator.normal(size=shape)


def skewed(generator, shape):
    return generator.lognormal(sigma=0.7, size=shape)


@pytest.mark.parametrize(("draw", "envs", "seeds"), [(normal, 1, 3), (normal, 5, 3), (skewed, 1, 10), (skewed, 3, 5)])
def test_intervals_cover_the_true_value_about_95_times_in_100(draw, envs, seeds):
    """With three seeds, the percentile bootstrap alone would fail this."""
    generator = np.random.default_rng(1)
    offsets = np.arange(envs)[:, None] / 2
    truth = trim_mean(draw(generator, (envs, 100_000)) + offsets, 0.25, axis=None)
    covered = []
    for _ in range(500):
        low, high = iqm_interval(draw(generator, (envs, seeds)) + offsets, resamples=300)
        covered.append(low <= truth <= high)
    assert 0.92 <= np.mean(covered) <= 0.98


def test_one_run_has_no_interval_and_one_on_each_env_has_a_wide_one():
    assert iqm_interval([[3.0]]) is None
    low, high = iqm_interval([[1.0], [2.0], [3.0]])
    assert low < 1 and high > 3


def test_runs_that_all_score_alike_have_an_interval_of_no_width():
    assert iqm_interval([[500.0] * 3]) == pytest.approx((500, 500))


def test_the_caution_counts_how_often_luck_wins_every_pairing():
    assert "1 time in 10;" in few_seeds_caution(3)  # Two of the 20 ways to order three runs and three others.
    assert few_seeds_caution(5) is None
