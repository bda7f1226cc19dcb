"""A log with a bounded rate, for lines that another machine's messages can trigger."""

import logging
import time

log = logging.getLogger(__name__)

_BURST_LINES = 5
_SECONDS_PER_LINE = 5.0


class ThrottledLog:
    """Allows each topic a burst of five lines, and then one every five seconds. It remembers every topic."""

    def __init__(self) -> None:
        self._free_at: dict[str, float] = {}  # When each topic will have its whole burst again.
        self._withheld: dict[str, int] = {}

    def write(self, level: int, topic: str, text: str) -> None:
        now = time.monotonic()
        free_at = max(now, self._free_at.get(topic, now))
        if free_at - now > (_BURST_LINES - 1) * _SECONDS_PER_LINE:
            self._withheld[topic] = self._withheld.get(topic, 0) + 1
            return
        self._free_at[topic] = free_at + _SECONDS_PER_LINE
        withheld = self._withheld.pop(topic, 0)
        if withheld:
            text += f" (and {withheld} more like it)"
        log.log(level, "%s", text)
