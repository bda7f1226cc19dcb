"""Decides when to start a save, so that a kill in the middle of it still loses no more than one interval."""

_MARGIN = 0.1  # The share of the interval that is left for a save or an update that is slower than the earlier ones.


class SaveTimer:
    """Times the saves of a run. All times are in seconds, by one clock."""

    def __init__(self, interval: float, now: float) -> None:
        self._interval = interval
        self._saved_at = now
        self._asked_at = now
        self._longest_update = 0.0
        self._last_save = 0.0

    def is_due(self, now: float) -> bool:
        """Say whether to save now. Call this between updates.

        A save is due if one more update might leave no time for it. But half of each interval is kept for training.
        """
        self._longest_update = max(self._longest_update, now - self._asked_at)
        self._asked_at = now
        needed = _MARGIN * self._interval + self._longest_update + self._last_save
        return now - self._saved_at >= max(self._interval - needed, self._interval / 2)

    def saved(self, began: float, ended: float) -> None:
        self._saved_at = ended
        self._asked_at = ended
        self._longest_update = 0.0
        self._last_save = ended - began
