"""Measures how long something waits."""

from impala.system import timeouts


class Stopwatch:
    """Adds up the time for which it has been running. The caller supplies the clock."""

    def __init__(self) -> None:
        self._total = 0.0
        self._running_since: float | None = None

    def set(self, running: bool, now: float) -> None:
        self._total = self.read(now)
        self._running_since = now if running else None

    def read(self, now: float) -> float:
        if self._running_since is None:
            return self._total
        return self._total + (now - self._running_since)


class RecentShare:
    """A moving average of the share of the time for which a stopwatch ran, over the last few seconds."""

    def __init__(self) -> None:
        self.value = 0.0
        self._last_reading = 0.0
        self._last_time: float | None = None
        self._span = 0.0  # The seconds that the average covers.

    def update(self, reading: float, now: float) -> float:
        if self._last_time is not None and now > self._last_time:
            elapsed = now - self._last_time
            ran = reading - self._last_reading
            self._span = min(self._span, timeouts.SHARE_MEMORY) + elapsed
            share = self.value + (ran - self.value * elapsed) / self._span
            self.value = min(1.0, max(0.0, share))
        self._last_reading = reading
        self._last_time = now
        return self.value
