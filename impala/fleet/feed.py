"""A feed from a fleet of actors. A thread serves the socket, so that actors are answered while the learner trains."""

import contextlib
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from impala.config.schema import Config
from impala.errors import Diverged
from impala.fleet.bottleneck import diagnose, mean_waits
from impala.fleet.gateway import Balancer, Gateway
from impala.fleet.lag_window import Pace
from impala.fleet.publishing import checked_payload
from impala.learner.data.batcher import Arrival, Batcher
from impala.learner.data.buffer import Batch
from impala.learner.data.decode import Loader
from impala.learner.interface import Weights
from impala.stats import FleetStatus, Status
from impala.system.stopwatch import RecentShare, Stopwatch
from impala.wire.messages import Goodbye, Hello
from impala.wire.server import Server
from impala.wire.tensors import WeightsCodec, WeightsSnapshot

_TICK = 0.2  # The longest that any thread waits before it checks for other work, in seconds.
_TURN_AWAY_SECONDS = 2.0  # Longer than a waiting actor's pause between attempts to connect.


class FleetFeed:
    """The `Feed` of a run with actors in other processes.

    Three threads use it. The learner's takes batches and publishes. The network thread runs the gateway. The
    publishing thread waits for the device, encodes the weights, and releases the batch that they were trained on.
    """

    def __init__(
        self,
        server: Server,
        config: Config,
        loader: Loader,
        codec: WeightsCodec,
        first_version: int,
        rank: int = 0,
        balancer: Balancer | None = None,
    ) -> None:
        self.buffer = loader.buffer
        self._server = server
        self._config = config.fleet
        self._timer = loader.timer
        self._codec = codec
        self._version = first_version - 1  # Of the newest weights.

        self._arrivals: queue.SimpleQueue[Arrival] = queue.SimpleQueue()  # The size of the buffer bounds it.
        self._batcher = Batcher(config.fleet.batch, loader.buffer)
        self._dropped_unrolls = 0
        self._taken_slots: list[int] = []
        self._taken_at: float | None = None
        self._update_seconds: float | None = None
        self._waiting_share = RecentShare()

        self._lock = threading.Lock()  # It guards the next two.
        self._gateway = Gateway(server, config, loader, self._arrivals.put, rank, balancer)
        self._waiting = Stopwatch()  # It runs while the learner waits for unrolls.

        self._publishing_thread = ThreadPoolExecutor(1, "impala-publisher")
        self._last_offer: Future[None] | None = None
        self._network_thread = threading.Thread(target=self._serve, name="impala-network", daemon=True)
        self._closing = threading.Event()
        self._error: BaseException | None = None

    def take(self, wait: bool = True) -> Batch | None:
        """Return the next batch. If there is none, wait briefly for one, unless `wait` is false."""
        self.check()
        batch = self._next_batch()
        if batch is None and wait:
            self._wait_for_arrival()
            batch = self._next_batch()
        if batch is None:
            return None
        self._taken_slots += batch.slots.tolist()
        self._taken_at = time.monotonic()
        return batch._replace(actors=self.count_actors())

    def publish(self, weights: Weights) -> None:
        """Offer the next version of the weights to the actors, and release the batch that was taken."""
        with self._timer.timing("publish"):
            snapshot = self._codec.snapshot(weights.tensors)
        if self._network_thread.ident is None:
            self._start(checked_payload(snapshot, weights))
            return
        if self._last_offer is not None:
            # The last offer waits for the GPU, so this keeps the learner's thread at most one update ahead of it.
            with self._timer.timing("step"):
                self._last_offer.result()

        self._version += 1
        self._last_offer = self._publishing_thread.submit(
            self._offer, self._version, snapshot, weights, self._taken_slots
        )
        self._taken_slots = []
        if self._taken_at is not None:
            self._update_seconds = time.monotonic() - self._taken_at
            self._taken_at = None

    def count_actors(self) -> int:
        """Count the actors that are alive, including those that are starting."""
        with self._lock:
            return sum(actor.alive for actor in self._gateway.registry.actors.values())

    def has_players(self) -> bool:
        """Say whether any actor is ready to play."""
        with self._lock:
            return any(actor.is_ready for actor in self._gateway.registry.actors.values())

    def status(self) -> FleetStatus:
        now = time.monotonic()
        gateway = self._gateway
        with self._lock:
            learner_wait = self._waiting_share.update(self._waiting.read(now), now)
            actors = list(gateway.registry.actors.values())
            waits = mean_waits(learner_wait, actors)
            bottleneck, advice = diagnose(waits, self._config)
            return FleetStatus(
                actors=[actor.status() for actor in actors],
                bottleneck=bottleneck,
                advice=advice,
                learner_wait=learner_wait,
                actor_wait=waits.actors if waits else 0.0,
                window=gateway.credits.window.batches,
                refused=dict(gateway.connections.refused),
                dropped_unrolls=self._dropped_unrolls,
                steps_played=gateway.registry.steps_played,
                bytes_received=self._server.bytes_received,
                bytes_sent=self._server.bytes_sent,
            )

    def offer_status(self, status: Status) -> None:
        """Answer `impala status --connect` with this from now on."""
        with self._lock:
            self._gateway.run_status = status

    def check(self) -> None:
        """Raise the error that another thread has reported, if there is one."""
        if self._error is not None:
            raise self._error

    def fail(self, error: BaseException) -> None:
        """Make the learner stop with this error. Any thread may call it, and the first error stands."""
        if self._error is None:
            self._error = error

    def close(self, run_is_over: bool) -> None:
        """Stop serving. Actors leave if the run is over, and otherwise wait for the learner to come back."""
        self._closing.set()
        self._server.wake()
        if self._network_thread.ident is not None:
            self._network_thread.join()
        self._publishing_thread.shutdown()
        self._gateway.close()
        if run_is_over:
            self._gateway.connections.say_goodbye()
            turn_away(self._server)

    def _start(self, first_weights: bytes) -> None:
        """No actor is welcomed before there are weights to play with."""
        self._version += 1
        self._gateway.publish(self._version, first_weights)
        self._network_thread.start()

    def _next_batch(self) -> Batch | None:
        while not self._arrivals.empty():
            self._batcher.add(self._arrivals.get())
        if self._config.max_lag is not None:
            dropped = self._batcher.drop_older_than(self._version - self._config.max_lag)
            self._dropped_unrolls += len(dropped)
            self._release(dropped)
        return self._batcher.pop(self._version)

    def _wait_for_arrival(self) -> None:
        with self._lock:
            self._waiting.set(True, time.monotonic())
        with contextlib.suppress(queue.Empty), self._timer.timing("wait"):
            self._batcher.add(self._arrivals.get(timeout=_TICK))
        with self._lock:
            self._waiting.set(False, time.monotonic())

    def _offer(self, version: int, snapshot: WeightsSnapshot, weights: Weights, trained: list[int]) -> None:
        """The publishing thread's work for one update."""
        try:
            with self._timer.timing("publish"):
                payload = checked_payload(snapshot, weights)  # Once it returns, the device is done with the slots too.
            with self._lock:
                self._gateway.publish(version, payload)
        except Diverged:
            pass  # Actors keep the weights that they have, until the learner's own check rolls the run back.
        except BaseException as error:
            self.fail(error)
            raise
        self._release(trained)

    def _release(self, slots: Sequence[int]) -> None:
        with self._lock:
            self._gateway.release(slots)
        self._server.wake()  # There may now be room for a grant.

    def _serve(self) -> None:
        """The network thread's loop."""
        next_expiry = 0.0
        try:
            while not self._closing.is_set():
                for incoming in self._server.receive(_TICK):
                    with self._lock:
                        self._gateway.handle(incoming, time.monotonic())
                with self._lock:
                    now = time.monotonic()
                    if now > next_expiry and not self._server.is_waking:
                        self._gateway.expire(now)
                        next_expiry = now + _TICK
                    self._gateway.serve(now, Pace(self._waiting.read(now), self._update_seconds))
        except BaseException as error:
            self.fail(error)


def turn_away(server: Server) -> None:
    """Tell any actor that connects in the next moments that the run is over."""
    deadline = time.monotonic() + _TURN_AWAY_SECONDS
    while time.monotonic() < deadline:
        for incoming in server.receive(_TICK):
            if incoming.peer and isinstance(incoming.message, Hello):
                server.send(incoming.peer, Goodbye())
