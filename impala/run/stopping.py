"""When a run is over."""

import time
from collections.abc import Callable
from typing import NamedTuple

from impala.config.schema import Config
from impala.config.units import format_count, format_duration
from impala.stats import Ending, Progress, is_solved

INTERRUPTED = Ending("interrupted", "a signal stopped it")
PAUSED = Ending("stopped", "it has reached the end of a stage")


class Limits(NamedTuple):
    """What can end one start of a run before the run's goal is reached."""

    began: float  # The command's start, by `time.monotonic`.
    max_time: float | None
    pause_at: int | None  # In frames.
    is_interrupted: Callable[[], bool]
    callback_asks_to_stop: Callable[[], bool]

    def reached(self, progress: Progress) -> Ending | None:
        if self.is_interrupted():
            return INTERRUPTED
        if self.callback_asks_to_stop():
            return Ending("stopped", "the callback stopped it")
        if self.pause_at is not None and progress.frames >= self.pause_at:
            return PAUSED
        if self.max_time is not None and time.monotonic() - self.began >= self.max_time:
            return Ending("stopped", f"its --max-time of {format_duration(self.max_time)} ran out")
        return None


def reached_goal(config: Config, progress: Progress) -> Ending | None:
    """Say how the run has ended, if no start with this config would train it any further."""
    if is_solved(progress, config.stop_at_score):
        return Ending("solved", f"it has reached the score of {config.stop_at_score:g}")
    if progress.frames >= config.frames:
        return Ending("finished", f"it has trained on all of its {format_count(config.frames)} frames")
    return None
