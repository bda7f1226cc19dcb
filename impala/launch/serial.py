"""A feed with one actor in the learner's own process. It has no lag, and repeats bit for bit."""

import time
from collections.abc import Callable
from typing import cast

from impala.actor.loop import Actor
from impala.errors import RunError
from impala.learner.batching import Arrival, Batcher
from impala.learner.intake import Loader
from impala.learner.store import Batch
from impala.report import ActorStatus, Contribution, FleetStatus
from impala.wire.messages import BadMessage
from impala.wire.tensors import UnrollCodec

_NAME = "local"
_TICK = 0.2  # Seconds.


class SerialFeed:
    def __init__(
        self, actor: Actor, codec: UnrollCodec, loader: Loader, batch: int, copy_weights: Callable[[], None]
    ) -> None:
        self._actor = actor
        self._steps = actor.play()
        self._codec = codec
        self._loader = loader
        self._batcher = Batcher(batch, loader.store)
        self._copy_weights = copy_weights
        self._version = 0
        self._began = time.monotonic()

    def publish(self, version: int) -> None:
        with self._loader.stages.timing("publish"):
            self._copy_weights()
        self._version = version

    def take(self) -> tuple[Batch, list[Contribution]] | None:
        store = self._loader.store
        if taken := self._batcher.pop(self._version):
            store.release(taken[0].slots)  # Nothing is written until it has been trained on.
            return taken
        with self._loader.stages.timing("wait"):
            deadline = time.monotonic() + _TICK
            if any(time.monotonic() > deadline for _ in self._steps):
                return None  # In mid-unroll, so that the learner can report and stop however slow the env is.
            self._steps = self._actor.play()
            payload = self._codec.encode(self._actor.buffer)
        try:
            # By way of the codec, so that it gets the checks that any other unroll does.
            entries = self._loader.load(cast(range, store.claim()), self._codec.signature, payload)
        except BadMessage as bad:
            raise RunError(f"cannot train on an unroll of the env: {bad}") from None
        self._batcher.add(Arrival(_NAME, entries, self._version))
        return None

    def count_actors(self) -> int:
        return 1

    def status(self) -> FleetStatus:
        acting = self._loader.stages.totals["wait"] / (time.monotonic() - self._began)
        return FleetStatus(
            actors=[ActorStatus(name=_NAME, alive=True, state="acting")],
            bottleneck="actors" if acting > 0.5 else "learner",
            advice="acting and learning take turns; leave out --serial",
            learner_wait=acting,
            actor_wait=1 - acting,
        )
