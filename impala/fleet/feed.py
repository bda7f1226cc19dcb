"""A feed from a fleet. A thread serves the socket, so that actors are answered while the learner trains."""

import contextlib
import queue
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from impala.config.schema import Config
from impala.distributed.balancer import Balancer
from impala.errors import Diverged
from impala.fleet.bottleneck import Waits, diagnose
from impala.fleet.gateway import Gateway
from impala.fleet.lag_window import Pace
from impala.learner.data.batcher import Arrival, Batcher
from impala.learner.data.buffer import Batch
from impala.learner.data.decode import Loader
from impala.stats import ActorBatchStats, ActorStatus, FleetStatus
from impala.system.stopwatch import RecentShare, Stopwatch
from impala.wire.messages import Goodbye, Hello
from impala.wire.server import Server

_TICK = 0.2  # Seconds for which either thread waits before it looks up.
_TURN_AWAY_SECONDS = 2.0  # Longer than a waiting actor's pause between calls.

Snapshot = Callable[[], Callable[[], bytes]]
"""Copies the weights. What it returns does the slow part of encoding them."""


class FleetFeed:
    def __init__(
        self,
        server: Server,
        config: Config,
        loader: Loader,
        snapshot: Snapshot,
        rank: int = 0,
        balancer: Balancer | None = None,
    ) -> None:
        self._server = server
        self._config = config.fleet
        self.buffer, self._timer = loader.buffer, loader.timer
        self._snapshot = snapshot
        self._publisher = ThreadPoolExecutor(1, "impala-publisher")
        self._offered: Future[None] | None = None
        self._arrivals: queue.SimpleQueue[Arrival] = queue.SimpleQueue()  # Bounded by the store.
        self._gateway = Gateway(server, config, loader, self._arrivals.put, rank, balancer)
        self._lock = threading.Lock()  # Guards the gateway and the pace.
        self._batcher = Batcher(config.fleet.batch, loader.buffer)
        self._version = self._dropped = 0
        self._taken: list[int] = []  # Slots.
        self._taken_at: float | None = None
        self._update_seconds: float | None = None
        self._waiting, self._waiting_share = Stopwatch(), RecentShare()
        self._thread = threading.Thread(target=self._serve, name="impala-network", daemon=True)
        self._closing = threading.Event()
        self._error: BaseException | None = None

    def publish(self, version: int) -> None:
        with self._timer.timing("publish"):
            encode = self._snapshot()
        if self._offered:
            with self._timer.timing("step"):  # It waits for the GPU, and keeps this thread at most an update ahead.
                self._offered.result()
        self._offered = self._publisher.submit(self._offer, version, encode, self._taken)
        self._version, self._taken = version, []
        if self._taken_at is not None:
            self._update_seconds = time.monotonic() - self._taken_at
        if self._thread.ident is None:  # Nobody is welcomed before there are weights to play with.
            self._offered.result()
            self._thread.start()

    def take(self, wait: bool = True) -> tuple[Batch, list[ActorBatchStats]] | None:
        self.check()
        if (taken := self._pop()) is None and wait:
            self._wait()
            taken = self._pop()
        if taken:
            self._taken, self._taken_at = taken[0].slots.tolist(), time.monotonic()
        return taken

    def skip(self) -> None:
        self._release(self._taken)
        self._taken, self._taken_at = [], None

    def count_actors(self) -> int:
        with self._lock:
            return sum(actor.alive for actor in self._gateway.roster.actors.values())

    def has_players(self) -> bool:
        with self._lock:
            return any(actor.condition == "ready" for actor in self._gateway.roster.actors.values())

    def status(self) -> FleetStatus:
        now = time.monotonic()
        learner_wait = self._waiting_share.update(self._waiting.read(now), now)
        with self._lock:
            known = list(self._gateway.roster.actors.values())
            actors = [ActorStatus(name=a.name, alive=a.alive, state=a.state, restarts=a.restarts) for a in known]
            ready = [a for a in known if a.condition == "ready"]
            shares = [(a.idle_share.value, a.ungranted_share.value, a.host.load) for a in ready]
            refused, window = dict(self._gateway.peers.refused), self._gateway.turns.window.batches
        waits = Waits(learner_wait, *map(statistics.fmean, zip(*shares, strict=True))) if shares else None
        bottleneck, advice = diagnose(waits, self._config)
        return FleetStatus(
            actors=actors,
            bottleneck=bottleneck,
            advice=advice,
            learner_wait=learner_wait,
            actor_wait=waits.actors if waits else 0.0,
            window=window,
            refused=refused,
            dropped_unrolls=self._dropped,
            bytes_received=self._server.bytes_received,
            bytes_sent=self._server.bytes_sent,
        )

    def check(self) -> None:
        if self._error is not None:
            raise self._error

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
            for peer in self._gateway.peers.hosts:
                self._server.send(peer, Goodbye())
            turn_away(self._server)

    def _wait(self) -> None:
        with self._lock:
            self._waiting.set(True, time.monotonic())
        with contextlib.suppress(queue.Empty), self._timer.timing("wait"):
            self._batcher.add(self._arrivals.get(timeout=_TICK))
        with self._lock:
            self._waiting.set(False, time.monotonic())

    def _offer(self, version: int, encode: Callable[[], bytes], trained: Sequence[int]) -> None:
        try:
            with self._timer.timing("publish"):
                weights = encode()  # Once it returns, the device has finished with the slots too.
            with self._lock:
                self._gateway.publish(version, weights)
        except Diverged:
            pass  # Actors keep what they have, and the learner's next check goes back to a checkpoint.
        except BaseException as error:
            self.fail(error)
            raise
        self._release(trained)

    def _pop(self) -> tuple[Batch, list[ActorBatchStats]] | None:
        while not self._arrivals.empty():
            self._batcher.add(self._arrivals.get())
        if self._config.max_lag is not None:
            dropped = self._batcher.drop_older_than(self._version - self._config.max_lag)
            self._dropped += len(dropped)
            self._release(dropped)
        return self._batcher.pop(self._version)

    def _release(self, slots: Sequence[int]) -> None:
        with self._lock:
            self.buffer.release(slots)
            self._gateway.turns.untrained -= len(slots)
        self._server.wake()

    def _serve(self) -> None:
        expired_at = 0.0
        try:
            while not self._closing.is_set():
                for incoming in self._server.receive(_TICK):
                    with self._lock:
                        self._gateway.handle(incoming, time.monotonic())
                with self._lock:
                    if (now := time.monotonic()) > expired_at + _TICK and not self._server.is_waking:
                        self._gateway.expire(expired_at := now)
                    self._gateway.serve(now, Pace(self._waiting.read(now), self._update_seconds))
        except BaseException as error:
            self.fail(error)


def turn_away(server: Server) -> None:
    """Tell any actor that calls in the next moments that the run is over."""
    deadline = time.monotonic() + _TURN_AWAY_SECONDS
    while time.monotonic() < deadline:
        for peer, message, _ in server.receive(_TICK):
            if peer and isinstance(message, Hello):
                server.send(peer, Goodbye())
