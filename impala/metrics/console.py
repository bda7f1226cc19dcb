"""Progress on stderr: a live display on a terminal, and plain lines elsewhere."""

import contextlib
import logging
import sys
import time
from collections import deque
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from impala.config.schema import Config
from impala.config.units import format_count, format_duration
from impala.stats import Progress, Status
from impala.system import timeouts

log = logging.getLogger(__name__)

_TREND_WIDTH = 40
_BARS = "▁▂▃▄▅▆▇█"


class Display:
    def __init__(self, config: Config, began: float) -> None:
        self._config = config
        self._began = began
        self._scores: deque[float] = deque(maxlen=1000)
        self._line_at = time.monotonic()
        self._advice = ""
        self._said: set[str] = set()  # Remedies.
        self._live = Live(console=Console(stderr=True), auto_refresh=False) if sys.stderr.isatty() else None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()

    def show(self, status: Status, progress: Progress) -> None:
        if status.score is not None:
            self._scores.append(status.score)
        score = "score " + ("–" if status.score is None else f"{status.score:.4g}")
        facts = [
            f"{format_count(status.frames)}/{format_count(self._config.frames)} frames",
            f"{status.frames_per_second:,.0f} frames/s",
            "lag " + ("–" if status.lag is None else f"{status.lag:.1f}"),
            f"{format_duration(progress.seconds)} gone",
            *self._time_left(status),
        ]
        advice, is_unwell = f"bottleneck: {status.bottleneck}; {status.advice}", bool(status.health)
        if self._live:
            headline = Text.assemble((score, "bold"), "  ", (trend(list(self._scores)), "cyan"))
            bar = ProgressBar(self._config.frames, status.frames, width=72)
            lines = Text("\n" + "  ".join(facts)), Text(advice, "dim"), *[Text(status.health, "yellow")] * is_unwell
            with contextlib.suppress(OSError):  # A closed terminal must not end a run.
                self._live.update(Group(headline, bar, *lines), refresh=True)
            return
        if is_unwell and (ailment := status.health.rpartition(";")[2]) not in self._said:
            self._said.add(ailment)
            log.warning("%s", status.health)
        if time.monotonic() - self._line_at >= timeouts.PLAIN_LINE_EVERY:
            self._line_at = time.monotonic()
            log.info("%s", "  ".join([score, *facts]))
            if (
                not (status.frames_per_second or progress.has_reached(self._config.stop_at_score))
                and advice != self._advice
            ):
                log.info("waiting for unrolls; %s", advice)
                self._advice = advice

    def _time_left(self, status: Status) -> list[str]:
        limits = []
        if status.frames_per_second:
            limits.append((self._config.frames - status.frames) / status.frames_per_second)
        if self._config.max_time is not None:
            limits.append(self._began + self._config.max_time - time.monotonic())
        if not limits or status.state != "running":
            return []
        bound = "" if self._config.stop_at_score is None else "at most "
        return [f"{bound}{format_duration(max(0, min(limits)))} left"]


def trend(scores: list[float]) -> str:
    """Draw scores as a line of bars, thinned to fit and always ending with the latest."""
    shown = scores[:: -(len(scores) // _TREND_WIDTH + 1)][::-1]
    low, high = min(shown, default=0), max(shown, default=0)
    return "".join(_BARS[round((score - low) / (high - low or 1) * (len(_BARS) - 1))] for score in shown)
