"""Which hosts get the newest weights, and which must wait for them before they play."""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from impala.fleet.records import HostRecord
from impala.fleet.registry import Registry
from impala.learner.divergence import check_sound
from impala.learner.interface import Weights
from impala.wire import messages
from impala.wire.server import Server
from impala.wire.tensors import WeightsSnapshot


def checked_payload(snapshot: WeightsSnapshot, weights: Weights) -> bytes:
    """Encode a snapshot of the weights. Raises Diverged if they have diverged, so that no actor ever gets them."""
    check_sound(snapshot.tensors(), weights.bounded)
    return snapshot.payload() + weights.opponent


@dataclass
class _Download:
    """Where one host stands with the weights."""

    peer: bytes | None = None  # Its second connection, while that is asking for weights.
    sent: int = -1  # The version that it was sent last.
    needed: int = -1  # The version without which it cannot play the grants that it holds.

    def note_fetch(self, peer: bytes | None) -> None:
        self.peer = peer

    def require(self, version: int) -> None:
        self.needed = max(self.needed, version)

    def note_sent(self, version: int) -> None:
        """The host gets no more weights until it asks again."""
        self.peer = None
        self.sent = version


class Publisher:
    def __init__(self, server: Server, registry: Registry) -> None:
        self.version = -1
        self._payload = b""
        self._server = server
        self._registry = registry
        self._downloads: WeakKeyDictionary[HostRecord, _Download] = WeakKeyDictionary()
        self._to_check: set[HostRecord] = set()  # The hosts that may need weights.

    def publish(self, version: int, payload: bytes) -> None:
        self.version = version
        self._payload = payload
        self._to_check.update(host for host in self._registry.hosts.values() if host.has_work)

    def note_fetch(self, host: HostRecord, peer: bytes | None) -> None:
        """Note that a host is ready for the next weights, on this connection."""
        self._download(host).note_fetch(peer)
        self._to_check.add(host)

    def require(self, host: HostRecord, window: float) -> int:
        """Return the oldest version with which a host may play the grant that it has just been given.

        A busy host gets weights as fast as its link allows, and plays on meanwhile. One that sat idle and missed
        several versions waits for the newest. Otherwise, in a fleet that takes turns, its age would add to every lag.
        """
        download = self._download(host)
        was_idle = sum(len(actor.tickets) for actor in host.actors) == 1
        missed_several = download.sent < self.version - 1
        allowed_age = 0 if was_idle and missed_several else math.ceil(2 * window)
        oldest = max(0, self.version - allowed_age)
        download.require(oldest)
        self._to_check.add(host)
        return oldest

    def supply(self) -> None:
        """Send the newest weights to the hosts that are asking for them and will use them."""
        for host in self._to_check:
            download = self._download(host)
            if download.peer is None or download.sent >= self.version or not self._registry.has(host):
                continue
            if host.has_work or download.sent < download.needed:
                self._server.send(download.peer, messages.Weights(version=self.version), self._payload)
                download.note_sent(self.version)
        self._to_check.clear()

    def _download(self, host: HostRecord) -> _Download:
        return self._downloads.setdefault(host, _Download())
