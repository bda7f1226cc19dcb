"""Deals hosts out among the ranks. They all call at rank 0, which sends some on."""

import logging

from impala.system.text import safe_name
from impala.wire.messages import Hello, Redirect

log = logging.getLogger(__name__)

_ON_ITS_WAY = 5.0  # Seconds until a rank's own count has the hosts that were sent to it.
_TURNED_BACK = 60.0  # A host that calls again within this could not get through.


class Balancer:
    def __init__(self) -> None:
        self.doors: list[Redirect] = []  # Of rank 1 and up.
        self.actors: list[int] = []  # Of each rank, as last reported.
        self._expected: dict[int, tuple[float, int]] = {}
        self._sent: dict[str, tuple[float, Redirect]] = {}

    def direct(self, hello: Hello, own_actors: int, now: float) -> Redirect | None:
        """Return where the host should go, or None to keep it."""
        self._sent = {host: sent for host, sent in self._sent.items() if now - sent[0] < _TURNED_BACK}
        if sent := self._sent.get(hello.host):
            log.warning(
                "%s could not stay with the learner on port %d; check any firewall", safe_name(hello.name), sent[1].port
            )
        if sent or hello.protocol == 1:
            return None
        counts = [own_actors, *(self.actors[1:] or [0] * len(self.doors))]
        for rank, (at, count) in self._expected.items():
            counts[rank] = max(counts[rank], count * (now - at < _ON_ITS_WAY))
        if not (rank := counts.index(min(counts))):
            return None
        self._expected[rank], self._sent[hello.host] = (now, counts[rank] + hello.actors), (now, self.doors[rank - 1])
        return self.doors[rank - 1]
