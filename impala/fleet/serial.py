"""A feed with one actor in the learner's own process. It has no lag, and repeats bit for bit."""

import time
from typing import cast

from impala.build.factories import ActorParts
from impala.envs.isolation import isolated
from impala.errors import RunError
from impala.fleet.feed import Snapshot
from impala.learner.data.batcher import Arrival, Batcher
from impala.learner.data.buffer import Batch
from impala.learner.data.decode import Loader
from impala.stats import ActorBatchStats, ActorStatus, FleetStatus
from impala.wire.messages import BadMessage

_NAME = "local"
_TICK = 0.2  # Seconds.


class SerialFeed:
    def __init__(self, parts: ActorParts, loader: Loader, snapshot: Snapshot, batch: int) -> None:
        self._parts, self._loader, self._snapshot = parts, loader, snapshot
        self._steps = parts.actor.play()
        self._batcher = Batcher(batch, loader.buffer)
        self._version, self._began = 0, time.monotonic()

    def publish(self, version: int) -> None:
        with self._loader.timer.timing("publish"):
            self._parts.load_weights(self._snapshot()())  # If it raises `Diverged`, the actor keeps what it has.
        self._version = version

    def take(self) -> tuple[Batch, list[ActorBatchStats]] | None:
        buffer, actor, codec = self._loader.buffer, self._parts.actor, self._parts.codec
        if taken := self._batcher.pop(self._version):
            buffer.release(taken[0].slots)  # Nothing is written until it has been trained on.
            return taken
        with self._loader.timer.timing("wait"), isolated():
            deadline = time.monotonic() + _TICK
            if any(time.monotonic() > deadline for _ in self._steps):
                return None  # In mid-unroll, so that the learner can report and stop however slow the env is.
            self._steps = actor.play()
            payload = codec.encode(actor.buffer)
        try:
            # By way of the codec, so that it gets the checks that any other unroll does.
            entries = self._loader.load(cast(range, buffer.claim()), codec.signature, payload)
        except BadMessage as bad:
            raise RunError(f"cannot train on an unroll of the env: {bad}") from None
        self._batcher.add(Arrival(_NAME, entries, self._version))
        return None

    def skip(self) -> None:
        """Its slots were released as they were taken."""

    def count_actors(self) -> int:
        return 1

    def status(self) -> FleetStatus:
        acting = self._loader.timer.totals["wait"] / (time.monotonic() - self._began)
        return FleetStatus(
            actors=[ActorStatus(name=_NAME, alive=True, state="acting")],
            bottleneck="actors" if acting > 0.5 else "learner",
            advice="acting and learning take turns; leave out --serial",
            learner_wait=acting,
            actor_wait=1 - acting,
        )
