"""The learner's side of the protocol: what it does on each message. It runs on a thread of its own."""

import logging
import math
import secrets
import textwrap
from collections import Counter
from collections.abc import Callable

import numpy as np

from impala.config.schema import Config
from impala.errors import RunError
from impala.layout import Layout
from impala.learner.batching import Arrival
from impala.learner.intake import Intake, Loader
from impala.learner.roster import Fleet, Host, Member
from impala.learner.window import Pace
from impala.text import printable, safe_name
from impala.throttle import ThrottledLog
from impala.wire import messages as wire
from impala.wire.messages import BadMessage
from impala.wire.server import Incoming, Server
from impala.wire.welcome import config_for_actors, protocol_needed

_BAD_UNROLLS_A_RESTART = 5  # In a row; fresh envs may cure it.
_MAX_BAD_UNROLLS = 20


class Gateway:
    def __init__(
        self, server: Server, config: Config, layout: Layout, loader: Loader, deliver: Callable[[Arrival], None]
    ) -> None:
        self.fleet = Fleet(config.fleet)
        self.refused: Counter[str] = Counter()
        self._server = server
        self._config = config
        self._layout = layout
        self._intake: Intake[tuple[Member, float]] = Intake(loader, server.wake)
        self._deliver = deliver
        self._id = secrets.token_hex(8)
        self._log = ThrottledLog()
        self._hosts: dict[bytes, Host] = {}  # By peer.
        self._behind: set[Host] = set()  # Those that may need weights.
        self._version, self._weights = -1, b""
        self._joins = 0

    def publish(self, version: int, weights: bytes) -> None:
        self._version, self._weights = version, weights
        self._behind.update(host for host in self._hosts.values() if host.has_work)

    def handle(self, incoming: Incoming, now: float) -> None:
        peer, message, payload = incoming
        host = self._hosts.get(peer or b"")
        if host:
            host.heard_at = now
        try:
            match message:
                case BadMessage():
                    raise message
                case wire.Hello() if peer:
                    self._welcome(peer, message, now)
                case wire.Fetch() if fetching := self.fleet.hosts.get(message.host):
                    fetching.fetcher = peer
                    self._behind.add(fetching)
                case wire.Heartbeat() if host:
                    self._hear(host, message, now)
                case wire.Delivery() if host:
                    self._accept(_member(host, message.actor), message, payload, now)
                case wire.Failure() if host:
                    self._note_failure(_member(host, message.actor), message, now)
                case wire.Goodbye() if host:
                    self._drop(host, "left", now)
                case _:
                    raise BadMessage("unexpected", f"a {message.kind} message came out of turn")
        except BadMessage as bad:
            self._refuse(peer, bad)

    def serve(self, now: float, pace: Pace) -> None:
        """Send the grants that the window has room for, and the newest weights to those who will use them."""
        self._collect(now)
        for actor, ticket in self.fleet.grants(now, pace):
            host = actor.host
            # A busy host gets weights as fast as its link allows and plays on meanwhile. One that sat idle and missed
            # several versions waits for the newest, or in a fleet that takes turns its age would add to every lag.
            was_idle = sum(len(other.tickets) for other in host.actors) == 1
            oldest = max(0, self._version - math.ceil(2 * self.fleet.window.batches))
            min_version = self._version if was_idle and host.version < self._version - 1 else oldest
            host.needs = max(host.needs, min_version)
            self._behind.add(host)
            self._send(host, wire.Grant(actor=actor.index, ticket=ticket, min_version=min_version), now)
        for host in self._behind:
            if host.fetcher and host.version < self._version and (host.has_work or host.version < host.needs):
                self._server.send(host.fetcher, wire.Weights(version=self._version), self._weights)
                host.fetcher, host.version = None, self._version
        self._behind.clear()

    def expire(self, now: float) -> None:
        for host in self.fleet.silent_hosts(now):
            self._drop(host, f"went silent for {self._config.fleet.timeout:g} s", now)

    def close(self) -> None:
        self._intake.close()

    def say_goodbye(self) -> None:
        for peer in self._hosts:
            self._server.send(peer, wire.Goodbye())

    def _welcome(self, peer: bytes, hello: wire.Hello, now: float) -> None:
        name = safe_name(hello.name)
        if hello.protocol < protocol_needed(self._config):
            remedy = "upgrade it there, or start the learner with --optim.lstm-segment 0"
            raise BadMessage("protocol", f"the impala-rl of {name} is too old for this run's LSTM; {remedy}")
        for host in list(self._hosts.values()):
            if host.id == hello.host or host.peer == peer:
                self._drop(host, "reconnects", now)
            elif host.actors[0].name.startswith(name):
                self._send(host, wire.Ack(), now)  # If it has just died, this frees its names for its successor.
        host = self._hosts[peer] = self.fleet.join(hello, peer, now)
        self._joins += 1
        # By the version too, so that a resumed run does not replay the games of its first start.
        seed = np.random.SeedSequence([self._config.seed, self._version, self._joins]).generate_state(1, np.uint64)
        welcome = wire.Welcome(
            learner=self._id,
            names=[actor.name for actor in host.actors],
            seed=int(seed[0]),
            timeout=self._config.fleet.timeout,
            restart_timeout=self._config.fleet.restart_timeout,
            config=config_for_actors(self._config),
            layout=self._layout.model_dump_json(),
        )
        self._log.write(logging.INFO, "joined", f"{_names(host)} joined")
        self._send(host, welcome, now)

    def _hear(self, host: Host, heartbeat: wire.Heartbeat, now: float) -> None:
        for actor in self.fleet.hear(host, heartbeat, now):
            text = f"{actor.name} has made no step for {self._config.fleet.timeout:g} s; others get its grants"
            self._log.write(logging.WARNING, "stalled", text)
        self._send(host, wire.Ack(), now)

    def _accept(self, actor: Member, delivery: wire.Delivery, payload: memoryview, now: float) -> None:
        self.fleet.redeem(actor, delivery.ticket, now)
        self.fleet.count_untrained(self._config.fleet.envs)
        self._intake.add((actor, delivery.version), delivery.signature, payload)

    def _collect(self, now: float) -> None:
        for (actor, version), decoded in self._intake.finished():
            try:
                self._deliver(Arrival(actor.name, decoded.result(), version))
                actor.bad_unrolls = 0
            except BadMessage as bad:
                self.fleet.count_untrained(-self._config.fleet.envs)
                if self.fleet.is_present(actor.host):
                    self._count_bad_unroll(actor, bad, now)
                peer = actor.host.peer if self.fleet.is_present(actor.host) else None
                self._refuse(peer, BadMessage(bad.cause, f"an unroll of {actor.name}: {bad}"))

    def _count_bad_unroll(self, actor: Member, bad: BadMessage, now: float) -> None:
        actor.bad_unrolls += 1
        if actor.bad_unrolls % _BAD_UNROLLS_A_RESTART == 0:
            text = f"{actor.bad_unrolls} unrolls in a row were refused: {bad}"
            hopeless = actor.bad_unrolls >= _MAX_BAD_UNROLLS
            order = wire.Failure(actor=actor.index, text=text, verdict="crashed" if hopeless else "restarting")
            self._send(actor.host, order, now)

    def _note_failure(self, actor: Member, failure: wire.Failure, now: float) -> None:
        text = printable(failure.text).strip() or "no reason was given"
        # Marked line by line, so that another machine's words cannot pass for the learner's.
        quoted = textwrap.indent(text, "  | ", lambda _: True)
        if failure.verdict == "unfit":
            self.fleet.suspend(actor, "failed", now)
            self.refused["unfit"] += 1
            self._log.write(logging.WARNING, "unfit", f"refused {actor.name}, which cannot play this run:\n{quoted}")
        elif failure.verdict == "restarting":
            self.fleet.suspend(actor, "restarting", now)
            self._log.write(logging.WARNING, "restarting", f"{actor.name} failed and will restart:\n{quoted}")
        else:
            self._log.write(logging.WARNING, "crashed", f"{actor.name} keeps failing and has stopped:\n{quoted}")
            self.fleet.suspend(actor, "failed", now)
            if not any(other.alive for other in self.fleet.actors.values()):
                raise RunError(f"every actor has failed; the last, {actor.name}, with: {text.splitlines()[-1]}")

    def _refuse(self, peer: bytes | None, bad: BadMessage) -> None:
        self.refused[bad.cause] += 1
        text = printable(str(bad)).replace("\n", " ")
        self._log.write(logging.WARNING, bad.cause, f"refused: {text}")
        if peer:
            final = bad.cause in ("protocol", "full")
            refusal = wire.Refusal(text=text, remedy="leave" if final else "none" if peer in self._hosts else "rejoin")
            self._server.send(peer, refusal)

    def _send(self, host: Host, message: wire.Message, now: float) -> None:
        if not self._server.send(host.peer, message):
            self._drop(host, "disconnected", now)

    def _drop(self, host: Host, why: str, now: float) -> None:
        del self._hosts[host.peer]
        self._behind.discard(host)
        self.fleet.leave(host, now)
        self._log.write(logging.INFO, "left", f"{_names(host)} {why}")


def _member(host: Host, index: int) -> Member:
    if index >= len(host.actors):
        raise BadMessage("malformed", f"the host has no actor {index}")
    return host.actors[index]


def _names(host: Host) -> str:
    more = len(host.actors) - 1
    return host.actors[0].name + (f" and {more} more" if more else "")
