"""When to start a save, so that a kill in the middle of it still loses no more than one interval."""

_SPARE = 0.1  # Of the interval, for a disk or an update that is slower than those before it.


class SaveTimer:
    def __init__(self, interval: float, now: float) -> None:
        self._interval = interval
        self._saved = self._asked = now
        self._longest_update = self._last_save = 0.0

    def is_due(self, now: float) -> bool:
        """Ask between updates. It is due if it might not fit after one more, but half an interval is left to train."""
        self._longest_update = max(self._longest_update, now - self._asked)
        self._asked = now
        lead = _SPARE * self._interval + self._longest_update + self._last_save
        return now - self._saved >= max(self._interval - lead, self._interval / 2)

    def saved(self, began: float, ended: float) -> None:
        self._saved = self._asked = ended
        self._longest_update, self._last_save = 0.0, ended - began
