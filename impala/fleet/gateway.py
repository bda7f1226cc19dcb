"""The learner's side of the protocol: it hands each message to the part whose business it is."""

import logging
import secrets
from collections.abc import Callable

import numpy as np

from impala.config.schema import Config
from impala.distributed.balancer import Balancer
from impala.fleet.connections import Peers
from impala.fleet.credits import Turns
from impala.fleet.failures import Failures
from impala.fleet.lag_window import Pace
from impala.fleet.publishing import Publisher
from impala.fleet.records import ActorRecord, HostRecord
from impala.fleet.registry import Roster
from impala.learner.data.batcher import Arrival
from impala.learner.data.decode import Intake, Loader
from impala.system.text import safe_name
from impala.system.throttle import ThrottledLog
from impala.wire import messages as wire
from impala.wire.messages import BadMessage
from impala.wire.server import Incoming, Server
from impala.wire.welcome import beyond_protocol_1, config_for_actors


class Gateway:
    def __init__(
        self,
        server: Server,
        config: Config,
        loader: Loader,
        deliver: Callable[[Arrival], None],
        rank: int = 0,
        balancer: Balancer | None = None,
    ) -> None:
        self._server, self._rank, self._balancer = server, rank, balancer
        self.turns = Turns(config.fleet)
        self.roster = Roster(self.turns, config.fleet.timeout)
        self.peers = Peers(server, self.roster)
        self._publisher = Publisher(server)
        self._failures = Failures(self.peers, self.roster)
        self._intake: Intake[tuple[ActorRecord, float]] = Intake(loader, server.wake)
        self._config, self._spec, self._deliver = config, loader.spec, deliver
        self._id, self._joins = secrets.token_hex(8), 0
        self._log = ThrottledLog()

    def publish(self, version: int, weights: bytes) -> None:
        self._publisher.version, self._publisher.weights = version, weights
        self._publisher.behind.update(host for host in self.roster.hosts.values() if host.has_work)

    def handle(self, incoming: Incoming, now: float) -> None:
        peer, message, payload = incoming
        if host := self.peers.hosts.get(peer or b""):
            host.heard_at = now
        try:
            match message:
                case BadMessage():
                    raise message
                case wire.Hello() if peer:
                    self._welcome(peer, message, now)
                case wire.Fetch() if fetching := self.roster.hosts.get(message.host):
                    fetching.fetcher = peer
                    self._publisher.behind.add(fetching)
                case wire.Heartbeat() if host:
                    for actor in self.roster.hear(host, message, now):
                        text = f"has made no step for {self._config.fleet.timeout:g} s; others get its grants"
                        self._log.write(logging.WARNING, "stalled", f"{actor.name} {text}")
                    self.peers.send(host, wire.Ack(), now)
                case wire.Delivery() if host:
                    self.turns.redeem(actor := _actor(host, message.actor), message.ticket, now)
                    self._intake.add((actor, message.version), message.signature, payload)
                case wire.Failure() if host:
                    self._failures.note(_actor(host, message.actor), message, now)
                case wire.Goodbye() if host:
                    self.peers.drop(host, "left", now)
                case _:
                    raise BadMessage("unexpected", f"a {message.kind} message came out of turn")
        except BadMessage as bad:
            self.peers.refuse(peer, bad)

    def serve(self, now: float, pace: Pace) -> None:
        """Pass on what has reached the store, and send the grants that the window has room for, and weights."""
        for (actor, version), stored in self._intake.finished():
            try:
                self._deliver(Arrival(actor.name, stored.result(), version))
                actor.bad_unrolls = 0
            except BadMessage as bad:
                self.turns.untrained -= self._config.fleet.envs
                self._failures.refuse_unroll(actor, bad, now)
        for actor, ticket in self.turns.grants(now, pace):
            oldest = self._publisher.require(actor.host, self.turns.window.batches)
            self.peers.send(actor.host, wire.Grant(actor=actor.index, ticket=ticket, min_version=oldest), now)
        self._publisher.supply()

    def expire(self, now: float) -> None:
        for host in self.roster.silent_hosts(now):
            self.peers.drop(host, f"went silent for {self._config.fleet.timeout:g} s", now)

    def close(self) -> None:
        self._intake.close()

    def _welcome(self, peer: bytes, hello: wire.Hello, now: float) -> None:
        if self._rank:  # So that no two ranks have an actor of one name.
            hello = hello.model_copy(update={"name": f"{safe_name(hello.name)[:40]}.{self._rank}"})
        name, config = safe_name(hello.name), self._config
        if hello.protocol == 1 and (lack := beyond_protocol_1(config, self._spec)):
            raise BadMessage("protocol", f"the impala-rl of {name} is too old for this run's {lack}")
        for host in list(self.roster.hosts.values()):
            if host.id == hello.host or host.peer == peer:
                self.peers.drop(host, "reconnects", now)
            elif host.actors[0].name.startswith(name):
                self.peers.send(host, wire.Ack(), now)  # If it has just died, this frees its names for its successor.
        own = sum(len(host.actors) for host in self.roster.hosts.values()) if self._balancer else 0
        if self._balancer and (door := self._balancer.direct(hello, own, now)):
            self._server.send(peer, door)
            return
        host = self.peers.hosts[peer] = self.roster.join(hello, peer, now)
        self._joins += 1
        # By the version too, so that a resumed run does not replay the games of its first start.
        seed = np.random.SeedSequence([config.seed, self._publisher.version, self._joins, self._rank]).generate_state(
            1, np.uint64
        )
        welcome = wire.Welcome(
            learner=self._id,
            names=[actor.name for actor in host.actors],
            seed=int(seed[0]),
            timeout=config.fleet.timeout,
            restart_timeout=config.fleet.restart_timeout,
            config=config_for_actors(config, self._spec),
            spec=self._spec.model_dump_json(),
        )
        self._log.write(logging.INFO, "joined", f"{host} joined")
        self.peers.send(host, welcome, now)


def _actor(host: HostRecord, index: int) -> ActorRecord:
    if index >= len(host.actors):
        raise BadMessage("malformed", f"the host has no actor {index}")
    return host.actors[index]
