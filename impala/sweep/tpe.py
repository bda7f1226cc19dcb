"""Search with a tree-structured Parzen estimator (Bergstra et al. 2011), by Optuna."""

from collections import deque
from statistics import fmean

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from impala.sweep.ranking import env_of
from impala.sweep.space import Dimension, Settings, grid_points, identity
from impala.sweep.state import SweepState, Trial
from impala.sweep.strategy import Assignment, Strategy

_RANDOM_POINTS = 5  # Before the estimator takes over.
_MAX_REPEATS = 200  # After so many suggestions in a row that were tried before, the space counts as exhausted.
_POINTS_BEFORE_PRUNING = 3  # That must have finished.
_TENTHS_BEFORE_PRUNING = 2  # Of a point's curve, at which it is never pruned.


class Tpe(Strategy):
    """Tries `count` points, each with every seed, and prunes those whose mean curve falls below the median.

    Scores of different envs cannot be compared, so each env has a search of its own, and they take turns.
    """

    def __init__(
        self, state: SweepState, space: list[Dimension], env_keys: list[str], seeds: range, count: int
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._state = state
        self._env_keys = env_keys
        self._seeds = seeds
        self._waiting: deque[Trial] = deque()

        searched = [dimension for dimension in space if dimension.key not in env_keys]
        envs = grid_points([dimension for dimension in space if dimension.key in env_keys], most=None)
        self._searches: dict[str, _Search] = {}
        for index, env in enumerate(envs):
            seed = (seeds[0] + len(state.trials) + index) % 2**32
            self._searches[identity(env)] = _Search(env, searched, seed)

        points = state.points()
        for point in points:
            self._restore(point)
        self._turns = deque(self._searches.values())
        self._turns.rotate(-len(points))
        self._points_left = max(0, count - len(points))
        self.total = len(state.trials) + self._points_left * len(seeds)

    def ask(self) -> Assignment | None:
        if not self._waiting and self._points_left:
            self._add_point()
        if not self._waiting:
            return None
        return Assignment(self._waiting.popleft())

    def should_prune(self, trial: Trial) -> bool:
        return self._search_of(trial).should_prune(self._state.point_of(trial))

    def tell(self, trial: Trial) -> None:
        point = self._state.point_of(trial)
        if not any(other.is_under_way for other in point):
            self._search_of(trial).finish(point)

    def _restore(self, point: list[Trial]) -> None:
        """Take up a point of an earlier start."""
        search = self._search_of(point[0])
        unfinished = [trial for trial in point if not trial.is_done]
        if not unfinished:
            search.add_result(point)
            return
        search.reopen(point[0].settings)
        for trial in unfinished:
            trial.requeue()
            self._waiting.append(trial)

    def _add_point(self) -> None:
        while self._turns:
            search = self._turns.popleft()
            settings = search.suggest()
            if settings is not None:
                self._turns.append(search)
                self._waiting += self._state.add_point(settings, self._seeds)
                self._points_left -= 1
                return
        self._points_left = 0
        self.total = len(self._state.trials)

    def _search_of(self, trial: Trial) -> "_Search":
        return self._searches[identity(env_of(trial.settings, self._env_keys))]


class _Search:
    """The Optuna study for one env. One of Optuna's trials stands for a point, with all its seeds.

    A listed value is given to Optuna as its `identity`, because Optuna takes no lists or tables as choices.
    """

    def __init__(self, env: Settings, space: list[Dimension], seed: int) -> None:
        self._env = env
        self._space = space
        self._distributions = {dimension.key: _distribution(dimension) for dimension in space}
        self._study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_POINTS, seed=seed),
            pruner=optuna.pruners.MedianPruner(_POINTS_BEFORE_PRUNING, _TENTHS_BEFORE_PRUNING),
        )
        self._tried: set[str] = set()
        self._open: dict[str, _OpenPoint] = {}
        self._results = 0

    def suggest(self) -> Settings | None:
        """Return settings that were not tried before, or None if none can be found."""
        for _ in range(_MAX_REPEATS):
            suggestion = self._study.ask(self._distributions)
            settings = self._settings(suggestion.params)
            if identity(settings) not in self._tried:
                self._begin(settings, suggestion)
                return settings
            self._study.tell(suggestion, state=TrialState.FAIL)  # It would give the very same runs.
        return None

    def reopen(self, settings: Settings) -> None:
        self._study.enqueue_trial(self._params(settings))
        self._begin(settings, self._study.ask(self._distributions))

    def add_result(self, point: list[Trial]) -> None:
        """Add a point that ended in an earlier start."""
        state, value = _result(point)
        ended = optuna.trial.create_trial(
            state=state,
            value=value,
            params=self._params(point[0].settings),
            distributions=self._distributions,
            intermediate_values=_mean_curve(point),
        )
        self._study.add_trial(ended)
        self._tried.add(identity(point[0].settings))

    def should_prune(self, point: list[Trial]) -> bool:
        return self._open[identity(point[0].settings)].should_prune(point, self._results)

    def finish(self, point: list[Trial]) -> None:
        opened = self._open.pop(identity(point[0].settings))
        opened.report(point)
        state, value = _result(point)
        self._study.tell(opened.suggestion, value, state)
        self._results += 1

    def _begin(self, settings: Settings, suggestion: optuna.Trial) -> None:
        self._tried.add(identity(settings))
        self._open[identity(settings)] = _OpenPoint(suggestion)

    def _settings(self, params: Settings) -> Settings:
        settings = dict(self._env)
        for dimension in self._space:
            drawn = params[dimension.key]
            if dimension.is_range:
                settings[dimension.key] = dimension.rounded(drawn)
            else:
                settings[dimension.key] = next(value for value in dimension.values if identity(value) == drawn)
        return settings

    def _params(self, settings: Settings) -> Settings:
        params = {}
        for dimension in self._space:
            value = settings[dimension.key]
            params[dimension.key] = value if dimension.is_range else identity(value)
        return params


class _OpenPoint:
    """What Optuna has been told of a point that is under way."""

    def __init__(self, suggestion: optuna.Trial) -> None:
        self.suggestion = suggestion
        self._reported: set[int] = set()
        self._judged_at = (0, 0)
        self._is_pruned = False

    def report(self, point: list[Trial]) -> None:
        for tenth, score in _mean_curve(point).items():
            if tenth not in self._reported:
                self.suggestion.report(score, tenth)
                self._reported.add(tenth)

    def should_prune(self, point: list[Trial], results: int) -> bool:
        """Optuna reads every earlier point to answer, so ask only when the curve or the `results` have grown."""
        self.report(point)
        evidence = (len(self._reported), results)
        if evidence != self._judged_at and not self._is_pruned:
            self._judged_at = evidence
            self._is_pruned = bool(self.suggestion.should_prune())
        return self._is_pruned


def _distribution(dimension: Dimension) -> BaseDistribution:
    if not dimension.is_range:
        return CategoricalDistribution([identity(value) for value in dimension.values])
    low, high = dimension.values
    if dimension.is_integer:
        return IntDistribution(low, high, log=dimension.is_log)
    return FloatDistribution(low, high, log=dimension.is_log)


def _mean_curve(point: list[Trial]) -> dict[int, float]:
    """Return the mean over seeds, at each tenth for which all the seeds have a score."""
    curves = [trial.curve for trial in point]
    means = {}
    for tenth, scores in enumerate(zip(*curves, strict=False)):
        if None not in scores:
            means[tenth] = fmean(scores)
    return means


def _result(point: list[Trial]) -> tuple[TrialState, float | None]:
    if any(trial.status == "pruned" for trial in point):
        return TrialState.PRUNED, None
    scores = [trial.score for trial in point if trial.is_done and trial.score is not None]
    if len(scores) < len(point):
        return TrialState.FAIL, None
    return TrialState.COMPLETE, fmean(scores)
