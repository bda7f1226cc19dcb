"""Groups stored unrolls, in the order of their arrival, into batches of one size."""

from collections import deque
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from impala.learner.data.buffer import Batch, UnrollBuffer
from impala.spec import TASK, EnvSpec
from impala.stats import ActorBatchStats, EnvStats
from impala.unroll import Unroll

_OUTLIER = 200  # Times the usual size.


class Entry(NamedTuple):
    """One env's unroll: where it is stored, and what the logs need of it, so that none is read back from a GPU."""

    slot: int
    env: int
    task: int
    frames: int
    confidence: float | None
    rewarded: bool
    outlier: float
    episodes: list[tuple[float, int, list[float]]]  # Score, length and the values of `log_info`.


class Arrival(NamedTuple):
    actor: str
    entries: list[Entry]
    version: float


def summarize(unroll: Unroll, slots: range, spec: EnvSpec) -> list[Entry]:
    frames = unroll.valid.numpy().sum(0) * spec.frame_skip
    confidences: list[float | None] = [None] * len(slots)
    if sizes := list(spec.actions.discrete):
        choices = unroll.logits[..., : sum(sizes)].split(sizes, -1)
        confidences = torch.stack([logits.softmax(-1).amax(-1) for logits in choices]).mean((0, 1)).tolist()
    envs, rewarded = range(len(slots)), unroll.reward.any(0).tolist()
    tasks = unroll.observation[TASK][0].tolist() if spec.tasks > 1 else [0] * len(slots)
    columns = zip(slots, envs, tasks, frames.tolist(), confidences, rewarded, _outliers(unroll), strict=True)
    entries = [Entry._make([*parts, []]) for parts in columns]
    # An episode that ended on row 0 was counted by the unroll before.
    score, length, info = (rows.numpy()[1:] for rows in (unroll.score, unroll.length, unroll.info))
    ended = np.nonzero(length > 0)
    for env, *episode in zip(ended[1], *(rows[ended].tolist() for rows in (score, length, info)), strict=True):
        entries[env].episodes.append(tuple(episode))
    return entries


def _outliers(unroll: Unroll) -> list[float]:
    """For each env, its largest observation if that dwarfs those of the other steps, or else 0."""
    found = np.zeros(unroll.width)
    for rows in (rows for rows in unroll.observation.values() if rows.is_floating_point()):
        sizes = rows.flatten(2).abs().amax(2).numpy()  # [T+1, B]
        usual = np.sort(sizes, None)[sizes.size * 3 // 4]
        if sizes.max() > _OUTLIER * usual > 0:
            found = np.maximum(found, (sizes * (sizes > _OUTLIER * usual)).max(0))
    return found.tolist()


class Batcher:
    def __init__(self, size: int, buffer: UnrollBuffer) -> None:
        self._size = size
        self._buffer = buffer
        self._waiting: deque[Arrival] = deque()
        self._width = 0  # Of all that is waiting.

    def add(self, arrival: Arrival) -> None:
        self._waiting.append(arrival)
        self._width += len(arrival.entries)

    def drop_older_than(self, version: float) -> list[int]:
        """Return the slots of the unrolls that were dropped."""
        dropped = [entry.slot for arrival in self._waiting if arrival.version < version for entry in arrival.entries]
        self._waiting = deque(arrival for arrival in self._waiting if arrival.version >= version)
        self._width -= len(dropped)
        return dropped

    def pop(self, version: int) -> tuple[Batch, list[ActorBatchStats]] | None:
        """Return a batch if there is enough for one, with its lag measured against `version`."""
        if self._width < self._size:
            return None
        self._width -= self._size
        parts, room = [], self._size
        while room:
            arrival = self._waiting.popleft()
            if len(arrival.entries) > room:
                self._waiting.appendleft(arrival._replace(entries=arrival.entries[room:]))
            parts.append(arrival._replace(entries=arrival.entries[:room]))
            room -= len(parts[-1].entries)
        slots = np.array([entry.slot for part in parts for entry in part.entries])
        return Batch(self._buffer, slots), [_describe(part, version) for part in parts]


def _describe(arrival: Arrival, version: int) -> ActorBatchStats:
    episodes = [episode for entry in arrival.entries for episode in entry.episodes]
    confidences = [entry.confidence for entry in arrival.entries if entry.confidence is not None]
    return ActorBatchStats(
        actor=arrival.actor,
        frames=sum(entry.frames for entry in arrival.entries),
        lag=max(0.0, version - arrival.version),
        confidence=fmean(confidences) if confidences else None,
        episodes=[(score, length) for score, length, _ in episodes],
        infos=[info for *_, info in episodes],
        by_env=[EnvStats(entry.env, entry.task, entry.frames, len(entry.episodes)) for entry in arrival.entries],
        rewarded=any(entry.rewarded for entry in arrival.entries),
        outlier=max(entry.outlier for entry in arrival.entries),
    )
