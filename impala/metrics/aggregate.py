"""Means of what actors have played between one report and the next."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import fmean

from impala.stats import MIN_WINDOW, ActorBatchStats, ScoreSum

_REPORTS_IN_A_RATE = 5  # A rate spans several reports, because an actor may deliver less often than once a report.


class Aggregate:
    """What one actor, or all of them together, have played lately."""

    def __init__(self, now: float, info_keys: Sequence[str]) -> None:
        self.lag: float | None = None
        self.frames_per_second = 0.0
        self._info_keys = info_keys
        self._values: defaultdict[str, list[float]] = defaultdict(list)
        self._scores: deque[ScoreSum] = deque()
        self._frames = 0
        self._frames_at_reports = deque([(0, now)], maxlen=_REPORTS_IN_A_RATE)

    @property
    def score(self) -> float | None:
        """The mean of the latest episodes, however many reports ago they ended."""
        return ScoreSum.joined(self._scores).mean if self._scores else None

    def add(self, part: ActorBatchStats) -> None:
        self._frames += part.frames
        self._values["lag"].append(part.lag)
        if part.confidence is not None:
            self._values["highest_action_probability"].append(part.confidence)

        for episode in part.episodes:
            self._values["episode_length"].append(episode.length)
            for key, value in named_info(self._info_keys, episode.info).items():
                self._values[f"info/{key}"].append(value)
        scores = [episode.score for episode in part.episodes if episode.is_scored]
        if scores:
            self._values["score"] += scores
            self._scores.append(ScoreSum.of(scores))
            while sum(batch.episodes for batch in self._scores) - self._scores[0].episodes >= MIN_WINDOW:
                self._scores.popleft()

    def drain(self, now: float) -> dict[str, float]:
        """Return the means since the last call, with the rate over the last few. Return none if nothing came."""
        earlier_frames, earlier_time = self._frames_at_reports[0]
        elapsed = now - earlier_time
        self.frames_per_second = (self._frames - earlier_frames) / elapsed if elapsed > 0 else 0.0
        self._frames_at_reports.append((self._frames, now))
        if not self._values:
            return {}

        means = {name: fmean(values) for name, values in self._values.items()}
        self._values.clear()
        self.lag = means["lag"]
        return means | {"frames_per_second": self.frames_per_second}


def named_info(keys: Sequence[str], values: Sequence[float]) -> dict[str, float]:
    """Pair the keys of `log_info` with an episode's values, and leave out those that the env did not give."""
    return {key: value for key, value in zip(keys, values, strict=True) if math.isfinite(value)}
