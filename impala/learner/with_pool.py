"""The `Learner` of a run whose opponents are kept in a pool."""

from collections.abc import Callable

import numpy as np

from impala.config.schema import Config
from impala.learner.data.buffer import Batch
from impala.learner.interface import Learner, LearnerState, Weights
from impala.learner.metric_sums import MetricSums
from impala.opponents.pool import Pool, pack_weights
from impala.stats import Progress
from impala.wire.tensors import WeightsCodec

_UPDATES_BETWEEN_MEMBERS = 8


class LearnerWithPool:
    """Wraps a learner. The pool becomes part of its state, and one member goes out with each version of its weights."""

    def __init__(
        self, learner: Learner, pool: Pool, config: Config, codec: WeightsCodec, seats: int, seed: int
    ) -> None:
        self._learner = learner
        self._pool = pool
        self._codec = codec
        self._seats = seats
        self._grows = config.opponent == "pool"
        self._random = np.random.default_rng(seed)

    def update(self, batch: Batch, progress: Progress, should_stop: Callable[[], bool] = lambda: False) -> MetricSums:
        if self._grows:
            results = [episode.game for part in batch.stats for episode in part.episodes if episode.game]
            if self._seats > 2:  # With two, the policy is known to lose half of its games against itself.
                self._pool = self._pool.with_own_games(results)
            self._pool = self._pool.with_results(results)
            if progress.updates % _UPDATES_BETWEEN_MEMBERS == 1:
                self._add_current_policy(progress.frames)
        return self._learner.update(batch, progress, should_stop)

    def weights(self) -> Weights:
        weights = self._learner.weights()
        if not self._pool.members:
            return weights
        return weights._replace(opponent=self._pool.draw(self._random).payload())

    def state(self) -> LearnerState:
        return self._learner.state()._replace(pool=self._pool)

    def restore(self, state: LearnerState) -> None:
        self._learner.restore(state)
        self._pool = state.pool or Pool()

    def _add_current_policy(self, frames: int) -> None:
        tensors = self._codec.snapshot(self._learner.weights().tensors).tensors()  # In the precision of the wire.
        self._pool = self._pool.with_member(frames, pack_weights(tensors))
