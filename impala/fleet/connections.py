"""The hosts' connections: sending on them, refusing, and letting go of one that is dead."""

import logging
from collections import Counter, deque

from impala.fleet.records import HostRecord
from impala.fleet.registry import Roster
from impala.system.text import printable
from impala.system.throttle import ThrottledLog
from impala.wire.messages import BadMessage, Message, Refusal
from impala.wire.server import Server


class Peers:
    def __init__(self, server: Server, roster: Roster) -> None:
        self.hosts: dict[bytes, HostRecord] = {}
        self.refused: Counter[str] = Counter()
        self._dropped: deque[bytes] = deque(maxlen=1024)
        self._server = server
        self._roster = roster
        self._log = ThrottledLog()

    def send(self, host: HostRecord, message: Message, now: float) -> None:
        if not self._server.send(host.peer, message):
            self.drop(host, "disconnected", now)

    def drop(self, host: HostRecord, why: str, now: float) -> None:
        del self.hosts[host.peer]
        self._dropped.append(host.peer)
        host.fetcher = None
        self._roster.leave(host, now)
        self._log.write(logging.INFO, "left", f"{host} {why}")

    def refuse(self, peer: bytes | None, bad: BadMessage) -> None:
        text = printable(str(bad)).replace("\n", " ")
        # Actors give up on a stopped or starved learner, and leave half-made connections and unread words behind.
        is_left_over = bad.cause in ("connection", "unexpected") and (self._server.is_waking or peer in self._dropped)
        if not is_left_over:
            self.refused[bad.cause] += 1
            self._log.write(logging.WARNING, bad.cause, f"refused: {text}")
        if peer:
            final = bad.cause in ("protocol", "full")
            refusal = Refusal(text=text, remedy="leave" if final else "none" if peer in self.hosts else "rejoin")
            self._server.send(peer, refusal)
