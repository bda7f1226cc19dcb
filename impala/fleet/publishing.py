"""Which hosts get the newest weights, and which must wait for them."""

import math

from impala.fleet.records import HostRecord
from impala.wire.messages import Weights
from impala.wire.server import Server


class Publisher:
    def __init__(self, server: Server) -> None:
        self.version, self.weights = -1, b""
        self.behind: set[HostRecord] = set()  # Those that may need weights.
        self._server = server

    def require(self, host: HostRecord, window: float) -> int:
        """Return the oldest version with which a host may play the grant that it has just been given."""
        # A busy host gets weights as fast as its link allows and plays on meanwhile. One that sat idle and missed
        # several versions waits for the newest, or in a fleet that takes turns its age would add to every lag.
        was_idle = sum(len(actor.tickets) for actor in host.actors) == 1
        oldest = self.version if was_idle and host.version < self.version - 1 else self.version - math.ceil(2 * window)
        host.needs = max(host.needs, oldest, 0)
        self.behind.add(host)
        return max(0, oldest)

    def supply(self) -> None:
        """Send the newest weights to those who ask for them and will use them."""
        for host in self.behind:
            if host.fetcher and host.version < self.version and (host.has_work or host.version < host.needs):
                self._server.send(host.fetcher, Weights(version=self.version), self.weights)
                host.fetcher, host.version = None, self.version
        self.behind.clear()
