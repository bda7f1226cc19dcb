"""When a run is over."""

import time
from collections.abc import Callable
from typing import NamedTuple

from impala.config.schema import Config
from impala.stats import Outcome, Progress


class Stopping(NamedTuple):
    config: Config
    began: float  # The command's start, by `time.monotonic`.
    is_interrupted: Callable[[], bool]
    is_stopped: Callable[[], bool]  # By the callback.

    def outcome(self, progress: Progress, is_proving: bool) -> Outcome | None:
        return (None if is_proving else reached_goal(self.config, progress)) or self.cut_short()

    def cut_short(self) -> Outcome | None:
        limit = self.config.max_time
        out_of_time = limit is not None and time.monotonic() - self.began >= limit
        if self.is_interrupted():
            return "interrupted"
        return "stopped" if self.is_stopped() else "finished" if out_of_time else None


def reached_goal(config: Config, progress: Progress) -> Outcome | None:
    goal, score = config.stop_at_score, progress.eval_score if config.eval.decides else progress.own_score
    if goal is not None and score is not None and score >= goal and (config.eval.decides or progress.has_reached(goal)):
        return "solved"
    return "finished" if progress.frames >= config.frames else None
