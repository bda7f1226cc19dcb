"""A feed with one actor in the learner's own process. It has no lag, and repeats bit for bit."""

import time
from collections.abc import Iterator

from impala.actor.factory import make_actor
from impala.config.schema import Config
from impala.envs.isolation import isolated
from impala.errors import RunError
from impala.fleet.publishing import payload_if_sound
from impala.learner.data.batcher import Arrival, Batcher
from impala.learner.data.buffer import Batch
from impala.learner.data.decode import Loader
from impala.learner.interface import Weights
from impala.stats import ActorStatus, FleetStatus
from impala.wire.messages import BadMessage
from impala.wire.tensors import WeightsCodec

_NAME = "local"
_TICK = 0.2  # The longest that it plays before it lets the learner report or stop, in seconds.


class SerialFeed:
    """The `Feed` of `--serial`. Weights and unrolls pass through the codecs, so they get the checks of a fleet."""

    def __init__(self, config: Config, loader: Loader, codec: WeightsCodec, first_version: int, seed: int) -> None:
        self._loader = loader
        self._codec = codec
        self._batcher = Batcher(config.fleet.batch, loader.buffer)
        self._version = first_version - 1  # Of the newest weights.
        self._parts = make_actor(config, loader.spec, seed)
        self._unroll: Iterator[int] = self._parts.actor.play()
        self._steps_played = 0
        self._began = time.monotonic()

    def take(self) -> Batch | None:
        batch = self._batcher.pop(self._version)
        if batch is not None:
            self._loader.buffer.release(batch.slots)  # Nothing is written there until it has been trained on.
            return batch
        with self._loader.timer.timing("wait"):
            payload = self._play()
        if payload is not None:
            self._store(payload)
        return None

    def publish(self, weights: Weights) -> None:
        self._version += 1
        with self._loader.timer.timing("publish"):
            payload = payload_if_sound(self._codec.snapshot(weights.tensors), weights.bounded)
            if payload is not None:
                self._parts.load_weights(payload)

    def status(self) -> FleetStatus:
        acting_share = self._loader.timer.totals["wait"] / (time.monotonic() - self._began)
        return FleetStatus(
            actors=[ActorStatus(name=_NAME, alive=True, state="acting")],
            bottleneck="actors" if acting_share > 0.5 else "learner",
            advice="acting and learning take turns; leave out --serial",
            learner_wait=acting_share,
            actor_wait=1 - acting_share,
            steps_played=self._steps_played,
        )

    def close(self) -> None:
        self._parts.close()

    def _play(self) -> bytes | None:
        """Play on for a moment, and return the unroll if that completes it."""
        deadline = time.monotonic() + _TICK
        with isolated():
            for steps in self._unroll:
                self._steps_played += steps
                if time.monotonic() > deadline:
                    return None
        self._unroll = self._parts.actor.play()
        return self._parts.encode_unroll()

    def _store(self, payload: bytes) -> None:
        slots = self._loader.buffer.claim()
        assert slots is not None  # The buffer has room for two batches, and less than one is waiting.
        try:
            entries = self._loader.load(slots, self._parts.codec.signature, payload)
        except BadMessage as bad:
            raise RunError(f"cannot train on an unroll of the env: {bad}") from None
        self._batcher.add(Arrival(_NAME, entries, self._version))
