"""The learner's side of the protocol. It passes each message to the part of the fleet that deals with it."""

import logging
import secrets
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from impala.config.schema import Config
from impala.fleet.connections import Connections
from impala.fleet.credits import Credits
from impala.fleet.failures import Failures, no_actor_is_left
from impala.fleet.lag_window import Pace
from impala.fleet.publishing import Publisher
from impala.fleet.records import ActorRecord, HostRecord
from impala.fleet.registry import Registry
from impala.learner.data.batcher import Arrival
from impala.learner.data.decode import DecodeQueue, Loader
from impala.stats import Status
from impala.system.text import safe_name
from impala.system.throttle import ThrottledLog
from impala.wire import messages as wire
from impala.wire.messages import BadMessage
from impala.wire.server import Incoming, Server
from impala.wire.welcome import config_for_actors, secrets_for_actors

_MAX_NAME_BEFORE_RANK = 40  # Characters, which leaves room for the rank within the limit on a name.


class Balancer(Protocol):
    """Spreads hosts over a run's learners. It is called on the network thread."""

    def direct(self, hello: wire.Hello, own_actors: int, now: float) -> wire.Redirect | None:
        """Return where the host should go, or None to keep it here."""


class _Sender(NamedTuple):
    actor: ActorRecord
    version: float  # Of the weights that played the delivery.


class Gateway:
    """Handles the actors' messages, and calls `deliver` with each delivery that has reached the buffer.

    It is told the time, and is not thread-safe.
    """

    def __init__(
        self,
        server: Server,
        config: Config,
        loader: Loader,
        deliver: Callable[[Arrival], None],
        rank: int = 0,
        balancer: Balancer | None = None,
    ) -> None:
        self.credits = Credits(config.fleet)
        self.registry = Registry(self.credits, config.fleet.timeout)
        self.connections = Connections(server, self.registry)
        self.run_status: Status | None = None  # The latest, for whoever asks.
        self._publisher = Publisher(server, self.registry)
        self._decoder: DecodeQueue[_Sender] = DecodeQueue(loader, server.wake)
        self._failures = Failures()
        self._server = server
        self._config = config
        self._loader = loader
        self._deliver = deliver
        self._rank = rank
        self._balancer = balancer
        self._id = secrets.token_hex(8)
        self._joins = 0
        self._log = ThrottledLog()

    def publish(self, version: int, payload: bytes) -> None:
        self._publisher.publish(version, payload)

    def release(self, slots: Sequence[int]) -> None:
        """Give back the slots and the credit of unrolls that have been trained on, or dropped."""
        self._loader.buffer.release(slots)
        self.credits.release(len(slots))

    def handle(self, incoming: Incoming, now: float) -> None:
        """Act on a message, or refuse it. Raises RunError or UsageError if it shows that the run cannot go on."""
        peer, message, payload = incoming
        host = self.connections.hosts.get(peer) if peer else None
        if host:
            host.note_message(now)
        try:
            match message:
                case BadMessage():
                    raise message
                case wire.Hello() if peer:
                    self._on_hello(peer, message, now)
                case wire.StatusRequest() if peer:
                    content = self.run_status.model_dump_json().encode() if self.run_status else b""
                    self._server.send(peer, wire.StatusReply(time=time.time()), content)
                case wire.Fetch() if message.host in self.registry.hosts:
                    self._publisher.note_fetch(self.registry.hosts[message.host], peer)
                case wire.Heartbeat() if host:
                    self._on_heartbeat(host, message, now)
                case wire.Delivery() if host:
                    actor = _find_actor(host, message.actor)
                    self.credits.redeem(actor, message.ticket, now)
                    self._decoder.add(_Sender(actor, message.version), message.signature, payload)
                case wire.Failure() if host:
                    self._on_failure(_find_actor(host, message.actor), message, now)
                case wire.Goodbye() if host:
                    self.connections.drop(host, "left", now)
                case _:
                    raise BadMessage("unexpected", f"a {message.kind} message came out of turn")
        except BadMessage as bad:
            self.connections.refuse(peer, bad)

    def serve(self, now: float, pace: Pace) -> None:
        """Pass on what has reached the buffer, send the grants that the window has room for, and send weights."""
        for sender, decoded in self._decoder.finished():
            try:
                entries = decoded.result()
            except BadMessage as bad:
                self._refuse_unroll(sender.actor, bad, now)
            else:
                self._failures.forget_bad_unrolls(sender.actor.name)
                self._deliver(Arrival(sender.actor.name, entries, sender.version))

        for actor, ticket in self.credits.grants(now, pace):
            min_version = self._publisher.require(actor.host, self.credits.window.batches)
            grant = wire.Grant(actor=actor.index, ticket=ticket, min_version=min_version)
            self.connections.send(actor.host, grant, now)
        self._publisher.supply()

    def expire(self, now: float) -> None:
        """Drop the hosts that have gone silent."""
        for host in self.registry.silent_hosts(now):
            self.connections.drop(host, f"went silent for {self._config.fleet.timeout:g} s", now)

    def close(self) -> None:
        self._decoder.close()

    def _on_hello(self, peer: bytes, hello: wire.Hello, now: float) -> None:
        if self._rank:  # The rank joins the name, so that no two learners have an actor of the same name.
            name = safe_name(hello.name)[:_MAX_NAME_BEFORE_RANK]
            hello = hello.model_copy(update={"name": f"{name}.{self._rank}"})
        self._drop_predecessors(peer, hello, now)

        if self._balancer is not None:
            redirect = self._balancer.direct(hello, self.registry.count_connected_actors(), now)
            if redirect is not None:
                self._server.send(peer, redirect)
                return

        host = self.registry.join(hello, peer, now)
        self._joins += 1
        for actor in host.actors:
            self._failures.forget_bad_unrolls(actor.name)
        self.connections.add(host)
        self.connections.send(host, self._welcome(host), now)

    def _drop_predecessors(self, peer: bytes, hello: wire.Hello, now: float) -> None:
        name = safe_name(hello.name)
        for host in list(self.registry.hosts.values()):
            if host.id == hello.host or host.peer == peer:
                self.connections.drop(host, "reconnects", now)
            elif host.actors[0].name.startswith(name):
                # If that host has just died, sending fails, which frees its names for the new one.
                self.connections.send(host, wire.Ack(), now)

    def _welcome(self, host: HostRecord) -> wire.Welcome:
        config = self._config
        # The version is part of the seed, so that a resumed run does not replay the games of its first start.
        seeds = np.random.SeedSequence([config.seed, self._publisher.version, self._joins, self._rank])
        return wire.Welcome(
            learner=self._id,
            names=[actor.name for actor in host.actors],
            seed=int(seeds.generate_state(1, np.uint64)[0]),
            timeout=config.fleet.timeout,
            restart_timeout=config.fleet.restart_timeout,
            config=config_for_actors(config),
            spec=self._loader.spec.model_dump_json(),
            secrets=secrets_for_actors(config, self._server.is_encrypted),
        )

    def _on_heartbeat(self, host: HostRecord, heartbeat: wire.Heartbeat, now: float) -> None:
        timeout = self._config.fleet.timeout
        for actor in self.registry.hear(host, heartbeat, now):
            text = f"{actor.name} has made no step for {timeout:g} s; others get its grants"
            self._log.write(logging.WARNING, "stalled", text)
        self.connections.send(host, wire.Ack(), now)

    def _on_failure(self, actor: ActorRecord, failure: wire.Failure, now: float) -> None:
        self._failures.report(actor.name, failure)
        self.credits.suspend(actor, "restarting" if failure.verdict == "restarting" else "failed", now)
        if failure.verdict == "unfit":  # The fault is that machine's, so the run waits for other actors.
            self.connections.count_refusal("unfit")
        elif not any(other.alive for other in self.registry.actors.values()):
            raise no_actor_is_left(actor.name, failure)

    def _refuse_unroll(self, actor: ActorRecord, bad: BadMessage, now: float) -> None:
        self.credits.release(self._config.fleet.envs)
        order = self._failures.note_bad_unroll(actor.name, actor.index, bad)
        if order is not None and self.registry.has(actor.host):
            self.connections.send(actor.host, order, now)
        peer = actor.host.peer if self.registry.has(actor.host) else None
        self.connections.refuse(peer, BadMessage(bad.cause, f"an unroll of {actor.name}: {bad}"))


def _find_actor(host: HostRecord, index: int) -> ActorRecord:
    if index >= len(host.actors):
        raise BadMessage("malformed", f"the host has no actor {index}")
    return host.actors[index]
