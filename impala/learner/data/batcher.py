"""Groups stored unrolls, in the order of their arrival, into batches of one size."""

from collections import deque
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from impala.episode_info import read_episode
from impala.learner.data.buffer import Batch, UnrollBuffer
from impala.spec import TASK, EnvSpec
from impala.stats import ActorBatchStats, EnvStats, Episode
from impala.unroll import Unroll

_OUTLIER_FACTOR = 200  # An observation this many times the usual size is an outlier.


class Entry(NamedTuple):
    """One env's unroll: where it is stored, and what the logs need of it, so that nothing is read back from a GPU."""

    slot: int
    stats: EnvStats
    confidence: float | None  # The mean of the behaviour policy's highest action probability.
    largest_reward: float
    outlier: float


class Arrival(NamedTuple):
    """A delivery that is in the buffer, or the part of one that is not yet in a batch."""

    actor: str
    entries: list[Entry]
    version: float  # Of the weights that played it, on average.


class Batcher:
    """A queue of arrivals, from which it takes `size` unrolls at a time."""

    def __init__(self, size: int, buffer: UnrollBuffer) -> None:
        self._size = size
        self._buffer = buffer
        self._waiting: deque[Arrival] = deque()
        self._waiting_unrolls = 0

    def add(self, arrival: Arrival) -> None:
        self._waiting.append(arrival)
        self._waiting_unrolls += len(arrival.entries)

    def drop_older_than(self, version: float) -> list[int]:
        """Drop the unrolls that older weights played, and return their slots."""
        kept: deque[Arrival] = deque()
        dropped: list[int] = []
        for arrival in self._waiting:
            if arrival.version < version:
                dropped.extend(entry.slot for entry in arrival.entries)
            else:
                kept.append(arrival)
        self._waiting = kept
        self._waiting_unrolls -= len(dropped)
        return dropped

    def pop(self, version: int) -> Batch | None:
        """Return a batch if there are enough unrolls for one. Its lag is measured against `version`."""
        if self._waiting_unrolls < self._size:
            return None
        self._waiting_unrolls -= self._size

        slots: list[int] = []
        stats = []
        while len(slots) < self._size:
            arrival = self._pop_at_most(self._size - len(slots))
            slots.extend(entry.slot for entry in arrival.entries)
            stats.append(_actor_stats(arrival, version))
        lag = fmean(part.lag for part in stats)
        return Batch(self._buffer, np.array(slots), stats, lag)

    def _pop_at_most(self, unrolls: int) -> Arrival:
        arrival = self._waiting.popleft()
        if len(arrival.entries) > unrolls:
            self._waiting.appendleft(arrival._replace(entries=arrival.entries[unrolls:]))
        return arrival._replace(entries=arrival.entries[:unrolls])


def summarize(unroll: Unroll, slots: range, spec: EnvSpec) -> list[Entry]:
    """Describe each env's part of a delivery that is on the CPU."""
    frames = (unroll.valid.numpy().sum(0) * spec.frame_skip).tolist()
    tasks = unroll.observation[TASK][0].tolist() if spec.tasks > 1 else [0] * unroll.width
    largest_rewards = unroll.reward[1:].abs().amax(0).tolist()  # Row 0 was the last row of the unroll before.
    episodes = _episodes(unroll, spec)
    confidences = _confidences(unroll, spec)
    outliers = _outliers(unroll)

    entries = []
    for env, slot in enumerate(slots):
        stats = EnvStats(env, tasks[env], frames[env], episodes[env])
        entries.append(Entry(slot, stats, confidences[env], largest_rewards[env], outliers[env]))
    return entries


def _episodes(unroll: Unroll, spec: EnvSpec) -> list[list[Episode]]:
    """For each env, the episodes that ended. One that ended on row 0 was counted by the unroll before."""
    lengths = unroll.length.numpy()[1:]
    rows, envs = np.nonzero(lengths > 0)
    ended = zip(
        envs.tolist(),
        unroll.score.numpy()[1:][rows, envs].tolist(),
        lengths[rows, envs].tolist(),
        unroll.info.numpy()[1:][rows, envs].tolist(),
        strict=True,
    )
    episodes: list[list[Episode]] = [[] for _ in range(unroll.width)]
    for env, score, length, info in ended:
        episodes[env].append(read_episode(spec, score, length, info))
    return episodes


def _confidences(unroll: Unroll, spec: EnvSpec) -> list[float | None]:
    """For each env, the mean probability of the likeliest action. It is None if idle, or with no discrete action."""
    sizes = list(spec.actions.discrete)
    if not sizes:
        return [None] * unroll.width
    choices = unroll.logits[..., : sum(sizes)].split(sizes, -1)
    highest = torch.stack([logits.softmax(-1).amax(-1) for logits in choices]).mean(0)  # [T+1, B]
    totals = (highest * unroll.real).sum(0).tolist()
    counts = unroll.real.sum(0).tolist()
    return [total / count if count else None for total, count in zip(totals, counts, strict=True)]


def _outliers(unroll: Unroll) -> list[float]:
    """For each env, its largest observation if that dwarfs those of the other steps, or else 0."""
    found = np.zeros(unroll.width)
    real = unroll.real.numpy()
    for observation in unroll.observation.values():
        if not (observation.is_floating_point() and real.any()):
            continue
        sizes = observation.flatten(2).abs().amax(2).numpy() * real  # [T+1, B]
        ordered = np.sort(sizes[real])
        limit = _OUTLIER_FACTOR * ordered[len(ordered) * 3 // 4]
        if ordered[-1] > limit > 0:
            found = np.maximum(found, np.where(sizes > limit, sizes, 0).max(0))
    return found.tolist()


def _actor_stats(arrival: Arrival, version: int) -> ActorBatchStats:
    entries = arrival.entries
    confidences = [entry.confidence for entry in entries if entry.confidence is not None]
    largest_reward = max(entry.largest_reward for entry in entries)
    return ActorBatchStats(
        actor=arrival.actor,
        lag=max(0.0, version - arrival.version),
        envs=[entry.stats for entry in entries],
        confidence=fmean(confidences) if confidences else None,
        rewarded=largest_reward > 0,
        outlier=max(entry.outlier for entry in entries),
        largest_reward=largest_reward,
    )
