"""Logging that other people's messages set off, and that must therefore have a bounded rate."""

import logging
import time

log = logging.getLogger(__name__)

_BURST = 5
_SECONDS_A_LINE = 5.0


class ThrottledLog:
    """For each topic, a burst of five lines and then one every five seconds. Topics must be few."""

    def __init__(self) -> None:
        self._free_at: dict[str, float] = {}
        self._withheld: dict[str, int] = {}

    def write(self, level: int, topic: str, text: str) -> None:
        now = time.monotonic()
        free_at = max(now, self._free_at.get(topic, now))
        if free_at - now > (_BURST - 1) * _SECONDS_A_LINE:
            self._withheld[topic] = self._withheld.get(topic, 0) + 1
            return
        self._free_at[topic] = free_at + _SECONDS_A_LINE
        withheld = self._withheld.pop(topic, 0)
        log.log(level, "%s%s", text, f" (and {withheld} more like it)" if withheld else "")
