"""Running figures between one report and the next."""

from collections import defaultdict, deque
from statistics import fmean

from impala.stats import ActorBatchStats

_RECENT_EPISODES = 20
_RATE_REPORTS = 5  # An actor may deliver less often than once a report.


class Tally:
    """What one actor, or all of them together, have contributed lately."""

    def __init__(self, now: float) -> None:
        self.lag: float | None = None
        self.frames_per_second = 0.0
        self._values: defaultdict[str, list[float]] = defaultdict(list)
        self._scores: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self._frames = 0
        self._marks = deque([(0, now)], maxlen=_RATE_REPORTS)

    @property
    def score(self) -> float | None:
        return fmean(self._scores) if self._scores else None

    def add(self, part: ActorBatchStats, infos: list[dict[str, float]]) -> None:
        self._frames += part.frames
        self._note(lag=part.lag)
        if part.confidence is not None:
            self._note(highest_action_probability=part.confidence)
        for (score, length), info in zip(part.episodes, infos, strict=True):
            self._note(score=score, episode_length=length, **{f"info/{key}": info[key] for key in info})
            self._scores.append(score)

    def drain(self, now: float) -> dict[str, float]:
        """Return the means since the last call, and the rate over the last few; nothing if nothing came."""
        frames, then = self._marks[0]
        self.frames_per_second = (self._frames - frames) / (now - then) if now > then else 0.0
        self._marks.append((self._frames, now))
        means = {name: fmean(values) for name, values in self._values.items()}
        self._values.clear()
        self.lag = means.get("lag", self.lag)
        return means and means | {"frames_per_second": self.frames_per_second}

    def _note(self, **metrics: float) -> None:
        for name, value in metrics.items():
            self._values[name].append(value)
