"""The hosts' connections: sending on them, refusing messages, and dropping a connection that is dead."""

import logging
from collections import Counter, deque

from impala.fleet.records import HostRecord
from impala.fleet.registry import Registry
from impala.system.text import printable
from impala.system.throttle import ThrottledLog
from impala.wire.messages import BadMessage, Cause, Goodbye, Message, Refusal, Remedy
from impala.wire.server import Server


class Connections:
    def __init__(self, server: Server, registry: Registry) -> None:
        self.hosts: dict[bytes, HostRecord] = {}  # By peer.
        self.refused: Counter[str] = Counter()  # By cause.
        self._server = server
        self._registry = registry
        self._dropped_peers: deque[bytes] = deque(maxlen=1024)
        self._log = ThrottledLog()

    def add(self, host: HostRecord) -> None:
        self.hosts[host.peer] = host
        self._log.write(logging.INFO, "joined", f"{host} joined")

    def send(self, host: HostRecord, message: Message, now: float) -> None:
        """Send a message, or drop the host if it is no longer there."""
        if not self._server.send(host.peer, message):
            self.drop(host, "disconnected", now)

    def drop(self, host: HostRecord, why: str, now: float) -> None:
        del self.hosts[host.peer]
        self._dropped_peers.append(host.peer)
        self._registry.leave(host, now)
        self._log.write(logging.INFO, "left", f"{host} {why}")

    def say_goodbye(self) -> None:
        """Tell every host that the run is over."""
        for peer in self.hosts:
            self._server.send(peer, Goodbye())

    def count_refusal(self, cause: Cause) -> None:
        self.refused[cause] += 1

    def refuse(self, peer: bytes | None, bad: BadMessage) -> None:
        """Count and log a bad message, and tell its sender, if there is one to tell."""
        text = printable(str(bad)).replace("\n", " ")
        if not self._is_left_over(peer, bad):
            self.count_refusal(bad.cause)
            self._log.write(logging.WARNING, bad.cause, f"refused: {text}")
        if peer:
            self._server.send(peer, Refusal(text=text, remedy=self._remedy(peer, bad)))

    def _is_left_over(self, peer: bytes | None, bad: BadMessage) -> bool:
        """Actors give up on a stopped or starved learner, and leave half-made connections and unread messages."""
        if bad.cause not in ("connection", "unexpected"):
            return False
        return self._server.is_waking or peer in self._dropped_peers

    def _remedy(self, peer: bytes, bad: BadMessage) -> Remedy:
        if bad.cause in ("protocol", "full"):
            return "leave"
        return "none" if peer in self.hosts else "rejoin"
