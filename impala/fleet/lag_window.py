"""How many batches may be granted and not yet trained on. It has no clock and no sockets, and is told what happens.

Unrolls at play are the price of using more actors, and unrolls that queue at the learner are pure lag. So for as long
as the learner waits, the window grows by what it could have trained on meanwhile: the new grants go out at its own
pace, and fill that same gap when they return. While whole batches queue, the window shrinks.
"""

import math
from typing import NamedTuple

from impala.config.schema import FleetConfig

_LEAST = 2.0  # One batch to train on, and the next.
_SHED = 0.5  # The share of a standing queue that goes in one round of the window. All of it at once would overshoot.


class Pace(NamedTuple):
    """The learner's account of itself, in seconds."""

    waited: float = 0.0  # For unrolls, in all.
    update: float | None = None  # How long the last one took.


class Window:
    def __init__(self, config: FleetConfig) -> None:
        self.batches = _LEAST if config.target_lag is None else config.target_lag
        self._is_fixed = config.target_lag is not None
        # Any wider, and it would order unrolls only to drop them.
        self._widest = math.inf if config.max_lag is None else config.max_lag + 1
        self._at = self._waited = 0.0
        self._queued = 0
        self.holds_back = True  # Whether a wider window would now get more work done. It grows only then.

    def follow(self, now: float, pace: Pace, delivered: float, capacity: float) -> None:
        """Call it at each change, with the batches that are delivered and untrained, and that actors could hold."""
        if pace.update and not self._is_fixed:
            missed = (pace.waited - self._waited) / pace.update * self.holds_back
            passed = (now - self._at) / pace.update
            shed = min(self._queued, _SHED * self._queued * passed / self.batches)
            self.batches = max(_LEAST, min(self.batches + missed - shed, capacity + _LEAST, self._widest))
        self._at, self._waited, self._queued = now, pace.waited, max(0, math.floor(delivered) - 1)
