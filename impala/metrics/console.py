"""Shows a run's progress on stderr: as a live display on a terminal, and as plain lines elsewhere."""

import contextlib
import logging
import sys
import time
from collections import deque
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from impala.config.schema import Config
from impala.config.units import format_count, format_duration, format_score
from impala.stats import Progress, Status
from impala.system import timeouts

log = logging.getLogger(__name__)

_TREND_WIDTH = 40
_BARS = "▁▂▃▄▅▆▇█"


class Display:
    def __init__(self, config: Config, began: float) -> None:
        """`began` is the command's start, by `time.monotonic`."""
        self._config = config
        self._began = began
        self._scores: deque[float] = deque(maxlen=1000)
        self._live = Live(console=Console(stderr=True), auto_refresh=False) if sys.stderr.isatty() else None
        # What the plain lines have said, so that they do not repeat it.
        self._last_line_at = time.monotonic()
        self._last_advice = ""
        self._remedies_given: set[str] = set()

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()

    def show(self, status: Status, progress: Progress) -> None:
        score = "score –" if status.score is None else f"score {format_score(status.score)}"
        for name, rate in (("success", status.success_rate), ("wins", status.win_rate)):
            if rate is not None:
                score += f"  {name} {rate:.0%}"
        if status.rating is not None:
            score += f"  rating {status.rating:.0f}"
        facts = "  ".join(self._facts(status, progress))
        advice = f"bottleneck: {status.bottleneck}; {status.advice}"
        if self._live:
            self._draw(self._live, status, score, facts, advice)
        else:
            self._print(status, score, facts, advice)

    def _draw(self, live: Live, status: Status, score: str, facts: str, advice: str) -> None:
        if status.score is not None:
            self._scores.append(status.score)
        lines: list[RenderableType] = [
            Text.assemble((score, "bold"), "  ", (trend(list(self._scores)), "cyan")),
            ProgressBar(self._config.frames, status.frames, width=72),
            Text("\n" + facts),
        ]
        if status.state == "running":
            lines.append(Text(advice, "dim"))
        if status.health:
            lines.append(Text(status.health, "yellow"))
        with contextlib.suppress(OSError):  # A closed terminal must not end a run.
            live.update(Group(*lines), refresh=True)

    def _print(self, status: Status, score: str, facts: str, advice: str) -> None:
        # The numbers in a diagnosis keep changing, so its remedy is what tells a new one.
        remedy = status.health.rpartition(";")[2]
        if remedy and remedy not in self._remedies_given:
            self._remedies_given.add(remedy)
            log.warning("%s", status.health)

        if time.monotonic() - self._last_line_at < timeouts.PLAIN_LINE_EVERY:
            return
        self._last_line_at = time.monotonic()
        log.info("%s  %s", score, facts)
        if status.state == "running" and not status.frames_per_second and advice != self._last_advice:
            self._last_advice = advice
            log.info("waiting for unrolls; %s", advice)

    def _facts(self, status: Status, progress: Progress) -> list[str]:
        facts = [f"{format_count(status.frames)}/{format_count(self._config.frames)} frames"]
        if status.frames_per_second:
            facts.append(f"{status.frames_per_second:,.0f} frames/s")
        else:  # A slow env can take minutes to fill a batch, and only its steps show that it is playing.
            facts.append(f"{format_count(status.steps_played)} steps played")
        facts.append("lag –" if status.lag is None else f"lag {status.lag:.1f}")
        facts.append(f"{format_duration(progress.seconds)} gone")

        seconds_left = self._seconds_left(status)
        if seconds_left is not None:
            bound = "" if self._config.stop_at_score is None else "at most "
            facts.append(f"{bound}{format_duration(seconds_left)} left")
        return facts

    def _seconds_left(self, status: Status) -> float | None:
        limits = []
        if status.frames_per_second:
            limits.append((self._config.frames - status.frames) / status.frames_per_second)
        if self._config.max_time is not None:
            limits.append(self._began + self._config.max_time - time.monotonic())
        if not limits or status.state != "running":
            return None
        return max(0.0, min(limits))


def trend(scores: list[float]) -> str:
    """Draw scores as a line of bars, thinned to fit and always ending with the latest."""
    stride = len(scores) // _TREND_WIDTH + 1
    shown = scores[::-stride][::-1]
    lowest = min(shown, default=0)
    span = (max(shown, default=0) - lowest) or 1
    return "".join(_BARS[round((score - lowest) / span * (len(_BARS) - 1))] for score in shown)
