"""Where the learner's time goes."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Literal, get_args

Stage = Literal["wait", "decode", "copy", "gather", "step", "publish"]


class Stages:
    """Adds up the time of every thread, so the shares of stages that overlap come to more than 1."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(get_args(Stage), 0.0)
        self._since = time.monotonic()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def timing(self, stage: Stage) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                self._seconds[stage] += time.monotonic() - began

    def drain(self) -> dict[str, float]:
        """Return each stage's share of the time since the last call."""
        with self._lock:
            seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        since, self._since = self._since, time.monotonic()
        return {f"time/{stage}": spent / max(self._since - since, 1e-9) for stage, spent in seconds.items()}
