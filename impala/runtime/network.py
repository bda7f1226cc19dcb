"""A feed from a fleet. A thread serves the socket, so that actors are answered while the learner trains."""

import contextlib
import queue
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from impala.config.schema import Config
from impala.layout import Layout
from impala.report import ActorStatus, FleetStatus
from impala.runtime.batching import Arrival, Batch, Batcher
from impala.runtime.bottleneck import Waits, diagnose
from impala.runtime.decoding import Decode
from impala.runtime.gateway import Gateway
from impala.runtime.stopwatch import Share, Stopwatch
from impala.wire.messages import Goodbye, Hello
from impala.wire.server import Server

_TICK = 0.2  # Seconds for which either thread waits before it looks up.
_TURN_AWAY_SECONDS = 2.0  # Longer than a waiting actor's pause between calls.


class Codecs(NamedTuple):
    decode: Decode
    snapshot: Callable[[], Callable[[], bytes]]  # Of the weights; what it returns does the slow part of encoding them.


class NetworkFeed:
    def __init__(self, server: Server, config: Config, layout: Layout, codecs: Codecs) -> None:
        self._server = server
        self._config = config.fleet
        self._snapshot = codecs.snapshot
        self._publisher = ThreadPoolExecutor(1, "impala-publisher")  # Bounded: no new grant goes out until it is done.
        self._arrivals: queue.SimpleQueue[Arrival] = queue.SimpleQueue()  # Bounded by the grants.
        self._gateway = Gateway(server, config, layout, codecs.decode, self._arrivals.put)
        self._lock = threading.Lock()  # Guards the gateway.
        self._batcher = Batcher(config.fleet.batch, layout)
        self._version = self._taken = self._dropped = 0
        self._waiting, self._waiting_share = Stopwatch(), Share()
        self._thread = threading.Thread(target=self._serve, name="impala-network", daemon=True)
        self._closing = threading.Event()
        self._error: BaseException | None = None

    def publish(self, version: int) -> None:
        offered = self._publisher.submit(self._offer, version, self._snapshot(), self._taken)
        self._version, self._taken = version, 0
        if self._thread.ident is None:  # Nobody is welcomed before there are weights to play with.
            offered.result()
            self._thread.start()

    def take(self) -> Batch | None:
        if self._error is not None:
            raise self._error
        if (batch := self._pop()) is None:
            with contextlib.suppress(queue.Empty), self._waiting:
                self._batcher.add(self._arrivals.get(timeout=_TICK))
            batch = self._pop()
        self._taken += batch.unroll.width if batch else 0
        return batch

    def count_actors(self) -> int:
        with self._lock:
            return sum(actor.alive for actor in self._gateway.fleet.actors.values())

    def status(self) -> FleetStatus:
        now = time.monotonic()
        learner_wait = self._waiting_share.update(self._waiting.read(now), now)
        with self._lock:
            members = list(self._gateway.fleet.actors.values())
            actors = [ActorStatus(name=m.name, alive=m.alive, state=m.state, restarts=m.restarts) for m in members]
            shares = [
                (m.idle_share.value, m.ungranted_share.value, m.host.load) for m in members if m.condition == "ready"
            ]
            refused = dict(self._gateway.refused)
        waits = Waits(learner_wait, *map(statistics.fmean, zip(*shares, strict=True))) if shares else None
        bottleneck, advice = diagnose(waits, self._config.target_lag)
        return FleetStatus(
            actors=actors,
            bottleneck=bottleneck,
            advice=advice,
            learner_wait=learner_wait,
            actor_wait=waits.actors if waits else 0.0,
            refused=refused,
            dropped_unrolls=self._dropped,
            bytes_received=self._server.bytes_received,
            bytes_sent=self._server.bytes_sent,
        )

    def fail(self, error: BaseException) -> None:
        """Make the learner stop with this error. Any thread may call it, and the first error stands."""
        self._error = self._error or error

    def close(self, run_is_over: bool) -> None:
        """Stop serving. Actors leave if the run is over, and otherwise wait for the learner to come back."""
        self._closing.set()
        self._server.wake()
        if self._thread.ident is not None:
            self._thread.join()
        self._publisher.shutdown()
        self._gateway.close()
        if run_is_over:
            self._gateway.say_goodbye()
            turn_away(self._server)

    def _offer(self, version: int, encode: Callable[[], bytes], trained: int) -> None:
        try:
            weights = encode()
        except BaseException as error:
            self.fail(error)
            raise
        with self._lock:
            self._gateway.publish(version, weights)
        self._release(trained)

    def _pop(self) -> Batch | None:
        while not self._arrivals.empty():
            self._batcher.add(self._arrivals.get())
        if self._config.max_lag is not None:
            dropped = self._batcher.drop_older_than(self._version - self._config.max_lag)
            self._dropped += dropped
            self._release(dropped)
        return self._batcher.pop(self._version)

    def _release(self, unrolls: int) -> None:
        with self._lock:
            self._gateway.fleet.count_untrained(-unrolls)
        self._server.wake()

    def _serve(self) -> None:
        expired_at = 0.0
        try:
            while not self._closing.is_set():
                for incoming in self._server.receive(_TICK):
                    with self._lock:
                        self._gateway.handle(incoming, time.monotonic())
                with self._lock:
                    if (now := time.monotonic()) > expired_at + _TICK:
                        self._gateway.expire(expired_at := now)
                    self._gateway.serve(now)
        except BaseException as error:
            self.fail(error)


def turn_away(server: Server) -> None:
    """Tell any actor that calls in the next moments that the run is over."""
    deadline = time.monotonic() + _TURN_AWAY_SECONDS
    while time.monotonic() < deadline:
        for peer, message, _ in server.receive(_TICK):
            if peer and isinstance(message, Hello):
                server.send(peer, Goodbye())
