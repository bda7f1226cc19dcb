"""Replay, as in LASER (Schmitt et al. 2020, arXiv:1909.11583): unrolls stay in the buffer, and join later batches.

A delivery is the unrolls that one actor sends at once. It takes a run of neighbouring slots in the buffer.
"""

import math
from collections import deque

import numpy as np
from numpy.typing import NDArray

from impala.config.schema import Config
from impala.errors import UsageError
from impala.learner.data.buffer import Batch, UnrollBuffer
from impala.nets.all_reduce import AllReduce


def deliveries_held(config: Config, frame_skip: int, delivery_bytes: int) -> int:
    """Return the room that replay needs in the buffer. Raises UsageError if its memory is too small to be of use."""
    if not config.replay.ratio:
        return 0
    retiring = _retiring_deliveries(config)
    affordable = config.replay.megabytes * 10**6 // delivery_bytes
    if affordable <= retiring:
        least = math.ceil((retiring + 1) * delivery_bytes / 10**6)
        raise UsageError(
            f"with batches of this size, replay needs a --replay.megabytes of at least {least} for each learner"
        )
    delivery_frames = config.fleet.unroll * config.fleet.envs * frame_skip
    wanted = retiring + math.ceil(config.replay.frames / delivery_frames)
    return min(affordable, wanted)


def _retiring_deliveries(config: Config) -> int:
    """A GPU may still be reading for an earlier batch, so a delivery is held for two batches after its last draw."""
    return 2 * math.ceil(config.fleet.batch / config.fleet.envs)


class Replay:
    """Holds the latest deliveries in the buffer, and draws unrolls from them."""

    def __init__(self, config: Config, random: np.random.Generator, all_reduce: AllReduce) -> None:
        self._random = random
        self._all_reduce = all_reduce
        self._envs = config.fleet.envs
        self._replayed = math.ceil(config.replay.ratio * config.fleet.batch)  # The stored unrolls in a batch.
        self._retiring = _retiring_deliveries(config)
        self._held: deque[int] = deque()  # The first slot of each delivery, newest first.
        self._drawable = 0  # How many of the newest deliveries may be drawn from.

    def mix(self, batch: Batch) -> Batch:
        """Keep a fresh batch, and return it with stored unrolls added. They are always as many, so shapes are fixed."""
        if not self._all_reduce.has_data:
            # The batch is only a placeholder, with which this learner takes the same steps as the others.
            return batch._replace(slots=np.resize(batch.slots, len(batch.slots) + self._replayed))
        self._keep(batch)
        return batch._replace(slots=np.concatenate([batch.slots, self._draw(batch.buffer)]))

    def forget(self) -> None:
        """Draw no more from what has been kept so far."""
        self._drawable = 0

    def _keep(self, batch: Batch) -> None:
        buffer = batch.buffer
        first_slots = batch.slots - batch.slots % self._envs
        for first in dict.fromkeys(first_slots.tolist()):
            # A delivery may be split over two batches, and is held only once.
            if not self._held or first != self._held[0]:
                self._held.appendleft(first)
                self._drawable += 1
                buffer.hold(range(first, first + self._envs))
        while len(self._held) > buffer.spare:
            oldest = self._held.pop()
            buffer.release(range(oldest, oldest + self._envs))

    def _draw(self, buffer: UnrollBuffer) -> NDArray[np.int64]:
        deliveries = max(1, min(self._drawable, buffer.spare - self._retiring))
        available = deliveries * self._envs
        drawn = self._random.choice(available, self._replayed, replace=available < self._replayed)
        ages, envs = np.divmod(drawn, self._envs)
        slots: NDArray[np.int64] = np.array([self._held[age] for age in ages]) + envs
        return slots
