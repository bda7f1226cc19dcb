"""Spreads hosts over the ranks. Every host first connects to rank 0, which sends some on to other ranks."""

import logging
import threading
from collections.abc import Sequence
from typing import NamedTuple

from impala.system.text import safe_name
from impala.wire.messages import Hello, Redirect

log = logging.getLogger(__name__)

_ARRIVAL_SECONDS = 5.0  # After this, a rank's own count includes the hosts that were sent to it.
_RETURN_SECONDS = 60.0  # A host that is back at rank 0 within this time could not reach its rank.


class _Sent(NamedTuple):
    time: float
    rank: int
    actors: int  # How many the rank will have once this host has arrived.


class Balancer:
    """Sends each new host to the rank with the fewest actors.

    The network thread calls `direct`, and the learner's thread calls the other methods.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._redirects: dict[int, Redirect] = {}  # By rank.
        self._reported: dict[int, int] = {}  # The number of actors, by rank.
        self._sent: dict[str, _Sent] = {}  # By host.

    def set_addresses(self, redirects: Sequence[Redirect]) -> None:
        """Say where ranks 1 and up listen."""
        with self._lock:
            self._redirects = dict(enumerate(redirects, start=1))

    def note_actors(self, counts: Sequence[int]) -> None:
        """Say how many actors each rank has, from rank 0 on."""
        with self._lock:
            self._reported = dict(enumerate(counts))

    def direct(self, hello: Hello, own_actors: int, now: float) -> Redirect | None:
        """Return where the host should go, or None to keep it at rank 0."""
        with self._lock:
            self._sent = {host: sent for host, sent in self._sent.items() if now - sent.time < _RETURN_SECONDS}
            if hello.host in self._sent:
                port = self._redirects[self._sent[hello.host].rank].port
                name = safe_name(hello.name)
                log.warning("%s could not stay with the learner on port %d; check any firewall", name, port)
                return None

            counts = [own_actors, *(self._expected_actors(rank, now) for rank in self._redirects)]
            rank = counts.index(min(counts))
            if rank == 0:
                return None
            self._sent[hello.host] = _Sent(now, rank, counts[rank] + hello.actors)
            return self._redirects[rank]

    def _expected_actors(self, rank: int, now: float) -> int:
        count = self._reported.get(rank, 0)
        for sent in self._sent.values():
            if sent.rank == rank and now - sent.time < _ARRIVAL_SECONDS:
                count = max(count, sent.actors)
        return count
