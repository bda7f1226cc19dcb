"""Scores a set of weights by themselves. The running mean describes older ones, and may have been lucky.

Training waits, and the actors play on with those weights. Only episodes that they played from the start count. None of
this is trained on or logged, and it counts as no frames.
"""

import itertools
import logging
from collections import defaultdict
from statistics import fmean

from impala.config.schema import Config
from impala.envs.multitask import Tasks
from impala.stats import ActorBatchStats, Progress

log = logging.getLogger(__name__)

_ENOUGH = 400  # Episodes. A window of them will do, once the audit has cost this much:
_SHARE, _FRAMES = 0.25, 10_000  # Of the run's frames, or this many.
_PATIENCE = 5  # Episodes for each env, on average, after which one that has finished none is not waited for.


class Audit:
    def __init__(self, config: Config, progress: Progress, claimed: float) -> None:
        self.frames, self._tasks = 0, Tasks(config.env)
        self._progress, self._claimed = progress, claimed
        self._scores: dict[tuple[int, str, int], list[float]] = {}  # For each env. Its first began with other weights.

    def add(self, parts: list[ActorBatchStats]) -> float | None:
        """Take what was played, and return the score once that is enough."""
        for part in parts:
            self.frames += part.frames
            scores = (score for score, _ in part.episodes)
            for env, task, frames, count in part.by_env if part.lag == 0 else ():
                if frames:
                    self._scores.setdefault((task, part.actor, env), []).extend(itertools.islice(scores, count))
        progress, own = self._progress, [scores[1:] for scores in self._scores.values()]
        count = sum(map(len, own))
        is_fair = all(own) or count >= _PATIENCE * len(own)  # Short episodes end first.
        is_many = count >= _ENOUGH or self.frames >= min(_SHARE * progress.frames, _FRAMES)
        by_task: defaultdict[str, list[list[float]]] = defaultdict(list)
        for (task, *_), episodes in zip(self._scores, own, strict=True):
            by_task[self._tasks.names[task]] += filter(None, [episodes])
        if is_fair and is_many and min(sum(map(len, by_task[name])) for name in self._tasks.names) >= progress.window:
            means = {name: fmean(map(fmean, envs)) for name, envs in by_task.items()}
            score = self._tasks.score(means) if len(means) > 1 else fmean(means.values())
            log.info("they score %.4g over %d episodes", score, count)
            return score
        if self.frames > 10 * progress.frames + 100_000:
            log.warning("their episodes do not end, so the score of the earlier ones stands")
            return self._claimed
        return None


class Proof:
    """Audits the newest weights when the running mean has reached the run's goal."""

    def __init__(self, config: Config, progress: Progress) -> None:
        self._goal = None if config.eval.decides else config.stop_at_score
        self._config, self._progress = config, progress
        self._audit: Audit | None = None
        self._not_before = 0

    def is_due(self) -> bool:
        progress = self._progress
        is_time = progress.frames >= min(self._not_before, self._config.frames) and progress.own_score is None
        return is_time and progress.has_reached(self._goal)

    def add(self, parts: list[ActorBatchStats]) -> None:
        """Take what was played. Once that is enough, the progress has its `own_score`."""
        progress = self._progress
        if self._audit is None:
            log.info("the score has reached %g; checking that these weights hold it", self._goal)
            self._audit = Audit(self._config, progress, fmean(progress.scores))
        progress.own_score = self._audit.add(parts)
        if progress.own_score is not None:
            self._not_before, self._audit = progress.frames + min(self._audit.frames, progress.frames // 10), None
