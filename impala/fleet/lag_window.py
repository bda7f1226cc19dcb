"""How many batches may be granted and not yet trained on. It has no clock and no sockets, and is told what happens.

Unrolls that are being played are the price of using more actors, but unrolls that queue at the learner are pure lag.
So for as long as the learner waits, the window grows by what it could have trained on meanwhile: the new grants go out
at the learner's own pace, and fill that same gap when they return. While whole batches queue, the window shrinks.
"""

import math
from typing import NamedTuple

from impala.config.schema import FleetConfig

_NARROWEST = 2.0  # One batch to train on, and the next.
_SHRINK_SHARE = 0.5  # How much of a standing queue goes in one round of the window. All at once would overshoot.


class Pace(NamedTuple):
    """How the learner spends its time, in seconds."""

    waited: float = 0.0  # For unrolls, in all.
    update: float | None = None  # How long the last update took.


class LagWindow:
    def __init__(self, config: FleetConfig) -> None:
        self.batches = _NARROWEST if config.target_lag is None else config.target_lag
        self._is_fixed = config.target_lag is not None
        # If it were any wider, it would order unrolls only to drop them.
        self._widest = math.inf if config.max_lag is None else config.max_lag + 1

        # As of the last call of `follow`.
        self._time = 0.0
        self._waited = 0.0
        self._queued = 0  # Whole batches behind the one that is being trained on.

    def follow(self, now: float, pace: Pace, delivered: float, capacity: float, may_grow: bool = True) -> None:
        """Resize the window. Call it whenever anything changes.

        `delivered` is the batches that are here and not yet trained on, and `capacity` is the batches for which actors
        could hold grants. `may_grow` says whether a wider window would have got more work done.
        """
        if pace.update and not self._is_fixed:
            updates_missed = (pace.waited - self._waited) / pace.update if may_grow else 0.0
            updates_passed = (now - self._time) / pace.update
            shrink = min(self._queued, _SHRINK_SHARE * self._queued * updates_passed / self.batches)
            widest = min(capacity + _NARROWEST, self._widest)
            self.batches = max(_NARROWEST, min(self.batches + updates_missed - shrink, widest))
        self._time = now
        self._waited = pace.waited
        self._queued = max(0, math.floor(delivered) - 1)
