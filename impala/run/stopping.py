"""When a run is over."""

import time
from collections.abc import Callable
from typing import NamedTuple

from impala.config.schema import Config
from impala.report import Outcome, Progress


class Stopping(NamedTuple):
    config: Config
    began: float  # The command's start, by `time.monotonic`.
    is_interrupted: Callable[[], bool]

    def outcome(self, progress: Progress) -> Outcome | None:
        limit = self.config.max_time
        out_of_time = limit is not None and time.monotonic() - self.began >= limit
        early: Outcome | None = "interrupted" if self.is_interrupted() else "finished" if out_of_time else None
        return reached_goal(self.config, progress) or early


def reached_goal(config: Config, progress: Progress) -> Outcome | None:
    goal, evaluated = config.stop_at_score, progress.eval_score
    passed = goal is not None and evaluated is not None and evaluated >= goal
    if passed if config.eval.decides else progress.has_reached(goal):
        return "solved"
    return "finished" if progress.frames >= config.frames else None
