"""A feed with one actor in the learner's own process. It has no lag, and repeats bit for bit.

The actor is built, stepped, checked and restarted by the same code as one in a fleet. Only the means differ: a host
kills a process that fails or hangs, and this feed interrupts the envs and closes them.
"""

import contextlib
import logging
import time
from collections.abc import Iterator

from impala.actor.errors import describe_error
from impala.actor.factory import ActorParts, make_actor
from impala.actor.restarts import CLOSING_SECONDS, STARTUP_SECONDS, Restarts, seed_for_start, stuck
from impala.actor.watchdog import Stuck, Watchdog
from impala.config.schema import Config
from impala.envs.isolation import isolated
from impala.fleet.failures import Failures, no_actor_is_left
from impala.fleet.publishing import checked_payload
from impala.learner.data.batcher import Arrival, Batcher
from impala.learner.data.buffer import Batch
from impala.learner.data.decode import Loader
from impala.learner.interface import Weights
from impala.stats import ActorState, ActorStatus, FleetStatus
from impala.system.throttle import ThrottledLog
from impala.wire.messages import BadMessage, Failure
from impala.wire.tensors import WeightsCodec

_NAME = "local"
_INDEX = 0
_TICK = 0.2  # It plays for this many seconds, and to the end of that step, before it lets the learner report or stop.


class SerialFeed:
    """The `Feed` of `--serial`. Weights and unrolls pass through the codecs, so they get the checks of a fleet."""

    def __init__(self, config: Config, loader: Loader, codec: WeightsCodec, first_version: int, seed: int) -> None:
        self._config = config
        self._loader = loader
        self._codec = codec
        self._seed = seed
        self._batcher = Batcher(config.fleet.batch, loader.buffer)
        self._version = first_version - 1  # Of the newest weights.
        self._weights = b""  # The newest, for envs that are rebuilt.

        self._parts: ActorParts | None = None  # It is None until the envs are built, and after they fail.
        self._unroll: Iterator[int] = iter(())  # The one that is being played.
        self._restarts = Restarts()
        self._failures = Failures()
        self._watchdog = Watchdog()

        self._state: ActorState = "starting"
        self._restart_count = 0
        self._steps_played = 0
        self._refused: dict[str, int] = {}
        self._began = time.monotonic()
        self._log = ThrottledLog()

    def take(self) -> Batch | None:
        """Return the next batch, or else play on for a moment."""
        batch = self._batcher.pop(self._version)
        if batch is not None:
            self._loader.buffer.release(batch.slots)  # Nothing is written there until it has been trained on.
            return batch
        with self._loader.timer.timing("wait"):
            delivery = self._act()
        if delivery is not None:
            self._store(*delivery)
        return None

    def publish(self, weights: Weights) -> None:
        """Give the actor new weights. Raises Diverged, and leaves it those that it has, if they have diverged."""
        with self._loader.timer.timing("publish"):
            self._weights = checked_payload(self._codec.snapshot(weights.tensors), weights)
            if self._parts is not None:
                self._parts.load_weights(self._weights)
        self._version += 1

    def status(self) -> FleetStatus:
        acting_share = self._loader.timer.totals["wait"] / (time.monotonic() - self._began)
        is_alive = self._state != "failed"
        return FleetStatus(
            actors=[ActorStatus(name=_NAME, alive=is_alive, state=self._state, restarts=self._restart_count)],
            bottleneck="actors" if acting_share > 0.5 else "learner",
            advice="acting and learning take turns; leave out --serial",
            learner_wait=acting_share,
            actor_wait=1 - acting_share,
            refused=self._refused,
            steps_played=self._steps_played,
        )

    def close(self) -> None:
        try:
            self._close_envs(CLOSING_SECONDS)
        finally:
            self._watchdog.close()

    def _act(self) -> tuple[str, bytes] | None:
        """Build the envs, or step them. Return an unroll's signature and payload when one is complete."""
        try:
            if self._parts is not None:
                return self._play(self._parts)
            if self._restarts.may_start(time.monotonic()):
                self._build()
            else:
                time.sleep(_TICK / 4)
        except Stuck:
            self._fail(stuck(_INDEX, self._config.fleet.restart_timeout))
        except Exception as error:
            self._fail(describe_error(_INDEX, error), error)
        return None

    def _build(self) -> None:
        seed = self._seed
        if self._restart_count:
            seed = seed_for_start(self._seed, _INDEX, self._restart_count)
        with self._watchdog.limit(self._config.fleet.restart_timeout + STARTUP_SECONDS):
            self._parts = make_actor(self._config, self._loader.spec, seed)
        self._parts.load_weights(self._weights)
        self._unroll = self._parts.actor.play()
        self._state = "acting"

    def _play(self, parts: ActorParts) -> tuple[str, bytes] | None:
        # Every step starts within a tick, so one limit on the whole block serves as the limit on each step.
        deadline = time.monotonic() + _TICK
        with isolated(), self._watchdog.limit(self._config.fleet.restart_timeout + _TICK):
            for played in self._unroll:
                self._steps_played += played
                if time.monotonic() > deadline:
                    return None
        self._unroll = parts.actor.play()
        self._restarts.note_unroll()
        return parts.codec.signature, parts.encode_unroll()

    def _store(self, signature: str, payload: bytes) -> None:
        slots = self._loader.buffer.claim()
        assert slots is not None  # The buffer has room for two batches, and less than one is waiting.
        try:
            entries = self._loader.load(slots, signature, payload)
        except BadMessage as bad:
            self._loader.buffer.release(slots)
            self._refuse(bad)
        else:
            self._failures.forget_bad_unrolls(_NAME)
            self._batcher.add(Arrival(_NAME, entries, self._version))

    def _refuse(self, bad: BadMessage) -> None:
        self._refused[bad.cause] = self._refused.get(bad.cause, 0) + 1
        self._log.write(logging.WARNING, bad.cause, f"refused: an unroll of {_NAME}: {bad}")
        order = self._failures.note_bad_unroll(_NAME, _INDEX, bad)
        if order is not None:
            self._fail(order)

    def _fail(self, failure: Failure, error: Exception | None = None) -> None:
        """Close the envs, so that they are built again. Raise an error if that is hopeless."""
        self._close_envs(min(CLOSING_SECONDS, self._config.fleet.restart_timeout))
        failure = self._restarts.note_failure(failure, time.monotonic())
        if failure.verdict == "restarting":
            self._failures.report(_NAME, failure)
            self._state = "restarting"
            self._restart_count += 1
            return

        self._state = "failed"
        if error is not None and failure.verdict != "crashed":
            raise error  # It is a mistake of the user's, and its message says it all.
        self._failures.report(_NAME, failure)
        raise no_actor_is_left(_NAME, failure) from error

    def _close_envs(self, seconds: float) -> None:
        parts = self._parts
        self._parts = None
        with contextlib.suppress(Stuck), self._watchdog.limit(seconds):  # An env that hung may hang here too.
            if parts is not None:
                parts.close()
