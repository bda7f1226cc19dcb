"""Replay, as in LASER (Schmitt et al. 2020, arXiv:1909.11583): unrolls stay in the store, and join later batches."""

import math
from collections import deque

import numpy as np

from impala.config.schema import Config
from impala.errors import UsageError
from impala.learner.data.buffer import Batch, UnrollBuffer


def deliveries_held(config: Config, frame_skip: int, delivery_bytes: int) -> int:
    """The room that replay needs in the store. Raises UsageError if its memory is too little to be of use."""
    fleet, replay, leaving = config.fleet, config.replay, _leaving(config)
    if not replay.ratio:
        return 0
    if (most := replay.megabytes * 10**6 // delivery_bytes) <= leaving:
        least = math.ceil((leaving + 1) * delivery_bytes / 10**6)
        raise UsageError(f"with batches of this size, replay needs a --replay.megabytes of at least {least}")
    return min(most, leaving + math.ceil(replay.frames / (fleet.unroll * fleet.envs * frame_skip)))


def _leaving(config: Config) -> int:
    """A GPU may still be reading for an earlier batch, so deliveries are held for two more after their last draw."""
    return 2 * math.ceil(config.fleet.batch / config.fleet.envs)


class Replay:
    def __init__(self, config: Config, random: np.random.Generator) -> None:
        self._envs, self._fresh, self._random = config.fleet.envs, config.fleet.batch, random
        self._count = math.ceil(config.replay.ratio * config.fleet.batch)
        self._leaving = _leaving(config)
        self._drawable = 0  # How many of the newest deliveries.
        self._held: deque[int] = deque()  # The first slot of each delivery, newest first.

    def forget(self) -> None:
        self._drawable = 0

    def added_lag(self, buffer: UnrollBuffer) -> float:
        """What stored unrolls add to a batch's mean lag once the store is full. It is the same for every learner."""
        batches = (buffer.spare - self._leaving) * self._envs / self._fresh
        return batches / 2 * self._count / (self._count + self._fresh)

    def mix(self, batch: Batch, is_real: bool = True) -> Batch:
        """Keep a fresh batch, and return it with stored unrolls beside it: always as many, for a step's shapes."""
        buffer = batch.buffer
        if not is_real:
            return Batch(buffer, np.resize(batch.slots, len(batch.slots) + self._count))
        for first in dict.fromkeys((batch.slots - batch.slots % self._envs).tolist()):
            if not self._held or first != self._held[0]:  # A delivery may straddle two batches.
                self._held.appendleft(first)
                self._drawable += 1
                buffer.hold(range(first, first + self._envs))
        while len(self._held) > buffer.spare:
            buffer.release(range(first := self._held.pop(), first + self._envs))
        size = max(1, min(self._drawable, buffer.spare - self._leaving)) * self._envs
        delivery, env = np.divmod(self._random.choice(size, self._count, replace=size < self._count), self._envs)
        return Batch(buffer, np.concatenate([batch.slots, np.array([self._held[n] for n in delivery]) + env]))
