"""Where the learner's time goes."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Literal, get_args

Stage = Literal["wait", "decode", "copy", "gather", "step", "publish"]


class StageTimer:
    """Adds up the time of every thread, so the shares of stages that overlap come to more than 1."""

    def __init__(self) -> None:
        self.totals = dict.fromkeys(get_args(Stage), 0.0)
        self._drained = dict(self.totals), time.monotonic()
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
        (before, since), self._drained = self._drained, (totals := dict(self.totals), now := time.monotonic())
        return {f"time/{stage}": (spent - before[stage]) / max(now - since, 1e-9) for stage, spent in totals.items()}
