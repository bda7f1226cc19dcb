"""Measures where the learner's time goes."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Literal, get_args

Stage = Literal["wait", "decode", "copy", "gather", "step", "publish"]


class StageTimer:
    """Adds up the seconds of every thread, so the shares of stages that overlap can come to more than 1."""

    def __init__(self) -> None:
        self.totals = dict.fromkeys(get_args(Stage), 0.0)
        self._drained_totals = dict(self.totals)
        self._drained_at = time.monotonic()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def timing(self, stage: Stage) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                self.totals[stage] += time.monotonic() - began

    def drain(self) -> dict[str, float]:
        """Return each stage's share of the time since the last call."""
        totals = dict(self.totals)
        now = time.monotonic()
        elapsed = max(now - self._drained_at, 1e-9)
        shares = {f"time/{stage}": (total - self._drained_totals[stage]) / elapsed for stage, total in totals.items()}
        self._drained_totals = totals
        self._drained_at = now
        return shares
