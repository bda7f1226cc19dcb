"""Which settings a sweep tries next, and which it gives up."""

from statistics import fmean
from typing import Any

from impala.sweep.space import Axis, Settings
from impala.sweep.state import Book, Trial

_RANDOM_STARTS = 5
_ASKS = 200  # After so many choices in a row that were tried before, the search is over.
_COMPARED_WITH = 3  # Points that must have ended before any is pruned.
_GRACE = 2  # Tenths of its frames, before which none is.


class Grid:
    """It prunes nothing, so that every point has a whole result."""

    def __init__(self, book: Book, points: list[Settings], seeds: range) -> None:
        self._waiting = [book.point(settings, seeds) for settings in points]
        self.total = len(book.trials)

    def ask(self) -> list[Trial]:
        """Return the next point's trials, or none if there is no more."""
        return self._waiting.pop(0) if self._waiting else []

    def is_hopeless(self, point: list[Trial]) -> bool:
        return False

    def tell(self, point: list[Trial]) -> None:
        """Called once all its trials have ended."""


class Tpe:
    """Optuna's sampler, and its median rule on the mean over seeds. Each start rebuilds the study from the book."""

    def __init__(self, book: Book, axes: list[Axis], seeds: range, count: int) -> None:
        import optuna
        from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._book, self._seeds, self._states = book, seeds, optuna.trial.TrialState
        self._axes = axes
        self._space: dict[str, Any] = {
            axis.key: (IntDistribution if axis.is_whole else FloatDistribution)(*axis.values, log=axis.is_log)
            if axis.is_range
            else CategoricalDistribution(axis.values)
            for axis in axes
        }
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_STARTS, seed=(seeds[0] + len(book.trials)) % 2**32
        )
        pruner = optuna.pruners.MedianPruner(_COMPARED_WITH, _GRACE)
        self._study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
        self._open: dict[int, Any] = {}  # Optuna's trials, by point.
        self._waiting = []
        for point in book.points():
            self._study.enqueue_trial(point[0].settings)
            self._open[point[0].point] = self._study.ask(self._space)
            self.tell(point) if all(trial.is_done for trial in point) else self._waiting.append(point)
        self._left = count - len(book.points())
        self.total = len(book.trials) + max(0, self._left) * len(seeds)

    def ask(self) -> list[Trial]:
        if self._waiting or self._left <= 0:
            return self._waiting.pop(0) if self._waiting else []
        self._left -= 1
        for _ in range(_ASKS):
            asked = self._study.ask(self._space)
            settings = {axis.key: axis.tidy(asked.params[axis.key]) for axis in self._axes}
            if all(trial.settings != settings for trial in self._book.trials):
                point = self._book.point(settings, self._seeds)
                self._open[point[0].point] = asked
                return point
            self._study.tell(asked, state=self._states.FAIL)  # It would be the very same runs.
        self._left, self.total = 0, len(self._book.trials)
        return []

    def is_hopeless(self, point: list[Trial]) -> bool:
        return bool(self._report(point).should_prune())

    def tell(self, point: list[Trial]) -> None:
        asked, scores = self._report(point), [trial.score for trial in point if trial.is_done]
        if any(trial.status == "pruned" for trial in point):
            self._study.tell(asked, state=self._states.PRUNED)
        elif len(scores) < len(point) or None in scores:
            self._study.tell(asked, state=self._states.FAIL)
        else:
            self._study.tell(asked, fmean(score or 0.0 for score in scores))

    def _report(self, point: list[Trial]) -> Any:
        asked = self._open[point[0].point]
        reported = asked.user_attrs.get("tenths", 0)
        rows = list(zip(*(trial.curve for trial in point), strict=False))
        for step, scores in list(enumerate(rows))[reported:]:
            if None not in scores:
                asked.report(fmean(scores), step)
        asked.set_user_attr("tenths", max(reported, len(rows)))
        return asked
