"""Gathers unrolls, in the order of their arrival, into batches of one size."""

from collections import deque
from statistics import fmean
from typing import NamedTuple

from impala.layout import Layout
from impala.report import Contribution
from impala.trajectory import Unroll


class Arrival(NamedTuple):
    actor: str
    unroll: Unroll
    version: float


class Batch(NamedTuple):
    unroll: Unroll
    contributions: list[Contribution]


class Batcher:
    def __init__(self, size: int, layout: Layout) -> None:
        self._size = size
        self._layout = layout
        self._waiting: deque[Arrival] = deque()
        self._width = 0  # Of all that is waiting.

    def add(self, arrival: Arrival) -> None:
        self._waiting.append(arrival)
        self._width += arrival.unroll.width

    def drop_older_than(self, version: float) -> int:
        """Return how many unrolls were dropped."""
        dropped = sum(arrival.unroll.width for arrival in self._waiting if arrival.version < version)
        self._waiting = deque(arrival for arrival in self._waiting if arrival.version >= version)
        self._width -= dropped
        return dropped

    def pop(self, version: int) -> Batch | None:
        """Return a batch if there is enough for one, with its lag measured against `version`."""
        if self._width < self._size:
            return None
        self._width -= self._size
        parts, room = [], self._size
        while room:
            arrival = self._waiting.popleft()
            if (width := arrival.unroll.width) > room:
                self._waiting.appendleft(arrival._replace(unroll=arrival.unroll.columns(room, width)))
                arrival = arrival._replace(unroll=arrival.unroll.columns(0, room))
            parts.append(arrival)
            room -= arrival.unroll.width
        return Batch(Unroll.join([part.unroll for part in parts]), [self._describe(part, version) for part in parts])

    def _describe(self, arrival: Arrival, version: int) -> Contribution:
        unroll = arrival.unroll
        return Contribution(
            actor=arrival.actor,
            frames=int(unroll.valid.sum()) * self._layout.frame_skip,
            lag=max(0.0, version - arrival.version),
            confidence=self._confidence(unroll),
            episodes=unroll.episodes(),
            infos=unroll.episode_infos(),
        )

    def _confidence(self, unroll: Unroll) -> float | None:
        if (actions := self._layout.actions).kind == "Box":
            return None
        return fmean(part.softmax(-1).amax(-1).mean().item() for part in unroll.logits.split(list(actions.sizes), -1))
