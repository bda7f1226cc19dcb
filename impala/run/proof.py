"""Checks a score that has reached its goal. The running mean describes older weights, and may have been lucky.

Training waits, and the actors play on with the weights as they are. Only episodes that those played from the start
count. None of this is trained on or logged, and it counts as no frames.
"""

import itertools
import logging
from statistics import fmean

from impala.config.schema import Config
from impala.report import Contribution, Progress

log = logging.getLogger(__name__)

_ENOUGH = 400  # Episodes. A window of them will do, once the check has cost this much:
_SHARE, _FRAMES = 0.25, 10_000  # Of the frames so far, or this many.
_PATIENCE = 5  # Episodes for each env, on average, after which one that has finished none is not waited for.


class Proof:
    def __init__(self, config: Config, progress: Progress) -> None:
        self._goal = None if config.eval.decides else config.stop_at_score
        self._total, self._progress = config.frames, progress
        self._scores: dict[tuple[str, int], list[float]] = {}  # For each env. Its first began with older weights.
        self._frames = self._not_before = 0

    def is_due(self) -> bool:
        progress = self._progress
        is_time = progress.frames >= min(self._not_before, self._total) and progress.own_score is None
        return is_time and progress.has_reached(self._goal)

    def add(self, parts: list[Contribution]) -> None:
        """Take what was played. Once that is enough, the progress has its `own_score`."""
        if not self._frames:
            log.info("the score has reached %g; checking that these weights hold it", self._goal)
        for part in parts:
            self._frames += part.frames
            scores = (score for score, _ in part.episodes)
            for env, count in part.by_env if part.lag == 0 else ():
                self._scores.setdefault((part.actor, env), []).extend(itertools.islice(scores, count))
        progress, own = self._progress, [scores[1:] for scores in self._scores.values()]
        count = sum(map(len, own))
        is_fair = all(own) or count >= _PATIENCE * len(own)  # Short episodes end first.
        is_many = count >= _ENOUGH or self._frames >= min(_SHARE * progress.frames, _FRAMES)
        if is_fair and is_many and count >= progress.window:
            self._conclude(fmean(fmean(scores) for scores in own if scores), f"{count} episodes")
        elif self._frames > 10 * progress.frames + 100_000:  # They hardly end, so the running mean must stand.
            self._conclude(fmean(progress.scores), "the episodes before")

    def _conclude(self, score: float, basis: str) -> None:
        self._progress.own_score = score
        holds = self._goal is not None and score >= self._goal
        log.info("they score %.4g over %s%s", score, basis, "" if holds else "; training goes on")
        self._not_before = self._progress.frames + min(self._frames, self._progress.frames // 10)
        self._scores, self._frames = {}, 0
