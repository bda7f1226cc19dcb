"""Measures how long something waits."""

from impala.system import timeouts


class Stopwatch:
    def __init__(self) -> None:
        self._total = 0.0
        self._since: float | None = None

    def set(self, running: bool, now: float) -> None:
        self._total, self._since = self.read(now), now if running else None

    def read(self, now: float) -> float:
        return self._total + (0.0 if self._since is None else now - self._since)


class RecentShare:
    """Given readings of a stopwatch, tells what share of the last few seconds it ran."""

    def __init__(self) -> None:
        self.value = 0.0
        self._last: tuple[float, float] | None = None
        self._span = 0.0

    def update(self, reading: float, now: float) -> float:
        if self._last is not None and (elapsed := now - self._last[1]) > 0:
            self._span = min(self._span, timeouts.SHARE_MEMORY) + elapsed
            self.value += (reading - self._last[0] - self.value * elapsed) / self._span
            self.value = min(1.0, max(0.0, self.value))
        self._last = reading, now
        return self.value
