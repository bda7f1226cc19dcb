"""What the actors' episodes say about recent weights, before any evaluation has measured them."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from impala.checkpoints.best import Estimate
from impala.config.schema import Config
from impala.envs.multitask import Tasks
from impala.metrics.scores import RecentScores, count_sub_envs, is_full, overall_score, task_sums, with_batch
from impala.spec import EnvSpec
from impala.stats import MIN_WINDOW, EnvStats, Progress

# An estimate spans at least this many steps. Where episodes are short, the highest mean of 20 would be mere luck.
_FEWEST_STEPS = 4096
_STANDARD_ERRORS = 3  # The highest of a run's many estimates is about this far above the truth.


class _Middles(NamedTuple):
    """When the episodes that ended in one batch were half played."""

    episodes: int
    total: float  # The sum of the updates at which each was half played.


class Estimator:
    def __init__(self, config: Config, spec: EnvSpec) -> None:
        self._sub_envs = count_sub_envs(config, spec)
        self._tasks = Tasks(config.env)
        self._plays_itself = config.opponent in ("pool", "self")
        self._steps_in_a_batch = config.fleet.batch * config.fleet.unroll
        self._fewest_batches = math.ceil(_FEWEST_STEPS / self._steps_in_a_batch)
        self._recent: RecentScores = {}
        self._middles: deque[_Middles] = deque()
        self._age: float | None = None
        self._lengths: defaultdict[int, deque[int]] = defaultdict(lambda: deque(maxlen=MIN_WINDOW))
        self._longest_mean_lengths: dict[int, float] = {}

    def age(self, update: int) -> float:
        """Return how many updates ago the middle of an episode usually was."""
        return update / 2 if self._age is None else self._age

    def steps_for_an_episode_of_each_task(self) -> float | None:
        """Estimate what an evaluation costs. It errs high, because the best weights may outlast the present ones."""
        return sum(self._longest_mean_lengths.values()) or None

    def add(self, envs: Sequence[EnvStats], lag: float, envs_at_play: int, progress: Progress) -> Estimate | None:
        """Take the envs of the batch that has brought the run to `progress`. Return an estimate if an episode ended."""
        lengths = [episode.length for env in envs for episode in env.episodes]
        if not lengths:
            return None
        self._note_lengths(envs)
        window = progress.window
        self._recent = with_batch(self._recent, envs, self._tasks, window, self._sub_envs, self._fewest_batches)

        # An episode ended with the weights of `lag` updates ago, and had played this many steps for each update.
        steps_per_update = self._steps_in_a_batch / max(1, envs_at_play)
        ended = progress.updates - 1 - lag
        self._middles.append(_Middles(len(lengths), sum(ended - length / steps_per_update / 2 for length in lengths)))
        while len(self._middles) > max(map(len, self._recent.values())):
            self._middles.popleft()
        middle = sum(batch.total for batch in self._middles) / sum(batch.episodes for batch in self._middles)
        self._age = progress.updates - middle

        score = overall_score(self._recent, self._tasks, window)
        if score is None or not is_full(self._recent, window) or len(self._middles) < self._fewest_batches:
            return None
        return Estimate(score, middle, len(lengths), window, self._margin())

    def _margin(self) -> float | None:
        """A policy goes on improving long after it beats random play, so then later weights win any near tie."""
        if not self._plays_itself:
            return None
        (total,) = task_sums(self._recent).values()
        return _STANDARD_ERRORS * total.deviation / math.sqrt(total.episodes)

    def _note_lengths(self, envs: Sequence[EnvStats]) -> None:
        for env in envs:
            self._lengths[env.task].extend(episode.length for episode in env.episodes)
        for task, lengths in self._lengths.items():
            if lengths:
                self._longest_mean_lengths[task] = max(fmean(lengths), self._longest_mean_lengths.get(task, 0))
