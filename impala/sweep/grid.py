"""Grid search."""

from collections import deque

from impala.sweep.space import Settings, identity
from impala.sweep.state import SweepState, Trial
from impala.sweep.strategy import Assignment, Strategy

_LISTED_AHEAD = 1000  # Waiting trials in the record. A larger grid adds the rest as it goes, so that it starts at once.


class Grid(Strategy):
    """Trains every point with every seed. It prunes nothing, so that each point has a whole result.

    A later start may bring more points or seeds.
    """

    def __init__(self, state: SweepState, points: list[Settings], seeds: range) -> None:
        self._state = state
        self._seeds = seeds
        self._points = deque(points)
        self._waiting: deque[Trial] = deque()
        self._known = {identity(trials[0].settings): trials for trials in state.points()}

        self.total = len(state.trials)
        for settings in points:
            known = self._known.get(identity(settings), [])
            self.total += len(seeds) - sum(trial.seed in seeds for trial in known)

    def ask(self) -> Assignment | None:
        while self._points and len(self._waiting) < _LISTED_AHEAD:
            self._enqueue(self._points.popleft())
        if not self._waiting:
            return None
        return Assignment(self._waiting.popleft())

    def _enqueue(self, settings: Settings) -> None:
        known = self._known.get(identity(settings))
        if known is None:
            self._waiting += self._state.add_point(settings, self._seeds)
            return

        tried_seeds = {trial.seed for trial in known}
        for seed in self._seeds:
            if seed not in tried_seeds:
                self._state.add_trial(known[0].point, settings, seed)
        for trial in self._state.point_of(known[0]):
            if not trial.is_done:
                trial.requeue(typed_settings=settings)
                self._waiting.append(trial)
