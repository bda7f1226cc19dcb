"""The interquartile mean, its interval, and the probability of improvement.

Each function takes the runs' scores as one sequence for each env. The envs count equally, however many runs each has.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ScoresByEnv = Sequence[Sequence[float]]
Floats = NDArray[np.float64]

ENOUGH_SEEDS = 5
"""With fewer runs of an env, an outcome that one run in five has is missed more than a third of the time."""

_UPPER_TAIL = 0.975  # Of a 95% interval.
_RESAMPLES = 10_000
_MOST_DRAWS = 4_000_000  # Scores in all the resamples together, which bounds the memory for thousands of runs.


class Interval(NamedTuple):
    low: float
    high: float


def iqm(scores: ScoresByEnv) -> float:
    """Return the mean of the runs that are left without the lowest and the highest quarter, rounded down."""
    return float(_weighted_iqm(*_pooled(scores)))


def iqm_interval(scores: ScoresByEnv, resamples: int = _RESAMPLES) -> Interval | None:
    """Return a 95% interval for the IQM, or None if there is only one run. It needs SciPy.

    This is the percentile bootstrap, stratified by env. Alone, that is far too narrow with few runs. So it is widened
    as Student's t widens a normal interval, by a factor that falls to 1 as the runs grow in number.
    """
    values, weights = _pooled(scores)
    if len(values) == 1:
        return None
    sizes = [len(own) for own in scores]
    if min(sizes) == 1:
        sizes = [len(values)]  # One run shows no spread, so the spread between the envs has to stand in for it.
    strata = np.split(np.arange(len(values)), np.cumsum(sizes)[:-1])

    generator = np.random.default_rng(0)
    resamples = min(resamples, _MOST_DRAWS // len(values))
    drawn = np.hstack([generator.choice(stratum, (resamples, len(stratum))) for stratum in strata])
    low, high = np.quantile(_weighted_iqm(values[drawn], weights[drawn]), [1 - _UPPER_TAIL, _UPPER_TAIL])

    estimate = iqm(scores)
    widening = _widening(values, weights, strata)
    return Interval(estimate - widening * max(0.0, estimate - low), estimate + widening * max(0.0, high - estimate))


def probability_of_improvement(scores: ScoresByEnv, others: ScoresByEnv) -> float:
    """Return the chance that a run of `scores` beats one of `others` on a random env. A tie counts as half."""
    chances = []
    for own, other in zip(scores, others, strict=True):
        signs = np.sign(np.subtract.outer(own, other))
        chances.append((signs.mean() + 1) / 2)
    return fmean(chances)


def few_seeds_caution(seeds: int) -> str | None:
    """Say how little a comparison shows whose smallest sample has this many runs, or return None if they are enough."""
    if seeds >= ENOUGH_SEEDS:
        return None
    remedy = f"use at least {ENOUGH_SEEDS} seeds"
    if seeds == 1:
        return f"one seed shows nothing of how runs vary, so the order may be luck; {remedy}"
    luck = f"of two equal settings, one wins every pairing on an env 1 time in {math.comb(2 * seeds, seeds) // 2}"
    return f"{seeds} seeds show little: the intervals are rough, and {luck}; {remedy}"


def _pooled(scores: ScoresByEnv) -> tuple[Floats, Floats]:
    """Return all the scores in one array, and the weight of each."""
    values = np.concatenate([np.asarray(own, np.float64) for own in scores])
    most = max(len(own) for own in scores)
    weights = np.concatenate([np.full(len(own), most / len(own)) for own in scores])
    return values, weights


def _weighted_iqm(values: Floats, weights: Floats) -> Floats:
    """Reduce the last axis. With equal weights, this is `scipy.stats.trim_mean(values, 0.25)`."""
    runs = values.shape[-1]
    order = values.argsort(-1)
    values = np.take_along_axis(values, order, -1)
    ends = np.take_along_axis(weights, order, -1).cumsum(-1)
    total = ends[..., -1:]
    cut = total * (runs // 4) / runs
    kept = np.diff(ends.clip(cut, total - cut), axis=-1, prepend=cut)
    result: Floats = (values * kept).sum(-1) / kept.sum(-1)
    return result


def _widening(values: Floats, weights: Floats, strata: list[NDArray[np.int64]]) -> float:
    """Return the factor by which the bootstrap's interval is too narrow.

    Resampling n runs gives (n − 1) ÷ n of their variance, and that variance is itself uncertain. Its degrees of freedom
    are Welch and Satterthwaite's, from the winsorised scores, because those determine the variance of a trimmed mean.
    """
    from scipy.special import stdtrit

    trimmed = len(values) // 4
    ordered = np.sort(values)
    winsorised = values.clip(ordered[trimmed], ordered[-1 - trimmed]) * weights
    sizes = np.array([len(stratum) for stratum in strata])
    variances = sizes * np.array([winsorised[stratum].var(ddof=1) for stratum in strata])
    shares = variances / variances.sum() if variances.any() else sizes / sizes.sum()

    freedom = 1 / (shares**2 / (sizes - 1)).sum()
    shrinkage = (shares * (sizes - 1) / sizes).sum()
    return float(stdtrit(freedom, _UPPER_TAIL) / NormalDist().inv_cdf(_UPPER_TAIL) / math.sqrt(shrinkage))
