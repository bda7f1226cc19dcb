"""Whose turn it is. Bookkeeping only: it has no sockets, and is told the time.

An actor starts an unroll on a grant. Unrolls that are granted and not yet trained on stay within the window,
and that is what bounds the policy lag, however many actors there are.
"""

import itertools
from collections.abc import Iterator

from impala.config.schema import FleetConfig
from impala.fleet.lag_window import Pace, Window
from impala.fleet.records import FULL_LOAD, ActorRecord
from impala.wire.messages import BadMessage

_GRANTS_AHEAD = 2  # One to play and one in hand, so that an actor need not wait on the network.


class Turns:
    def __init__(self, config: FleetConfig) -> None:
        self.window = Window(config)
        self.untrained = 0  # Unrolls delivered. Whoever trains on some, or drops them, counts them off.
        self._config = config
        self._tickets = itertools.count()
        self._granted = 0  # Tickets in the window.
        # Actors that can take a grant, by how many they hold, each longest waiting first. Dicts serve as ordered sets.
        self._queues: list[dict[ActorRecord, None]] = [{} for _ in range(_GRANTS_AHEAD)]

    def grants(self, now: float, pace: Pace) -> Iterator[tuple[ActorRecord, int]]:
        """Issue tickets while the window has room. Nobody gets a second while another has none."""
        envs, batch = self._config.envs, self._config.batch
        wanted = sum(len(queue) * (_GRANTS_AHEAD - held) for held, queue in enumerate(self._queues))
        self.window.follow(now, pace, self.untrained / batch, capacity=(self._granted + wanted) * envs / batch)
        while actor := next((next(iter(queue)) for queue in self._queues if queue), None):
            outstanding = self._granted * envs + self.untrained
            # A grant in hand adds only lag on a machine whose cores are full, as they are if it shares the learner's.
            self.window.holds_back = not actor.tickets or actor.host.load < FULL_LOAD
            if outstanding + envs > self.window.batches * batch and outstanding >= batch:
                return
            if not actor.tickets:
                actor.moved_at = now
            actor.tickets.add(ticket := next(self._tickets))
            self._granted += 1
            self.requeue(actor, now)
            yield actor, ticket

    def redeem(self, actor: ActorRecord, ticket: int, now: float) -> None:
        if ticket not in actor.tickets | actor.reclaimed:
            raise BadMessage("ungranted", f"an unroll of {actor.name}: it was not asked for")
        self._granted -= ticket in actor.tickets
        self.untrained += self._config.envs
        actor.tickets.discard(ticket)
        actor.reclaimed.discard(ticket)
        actor.condition, actor.moved_at = "ready", now
        self.requeue(actor, now)

    def reclaim(self, actor: ActorRecord, now: float) -> None:
        """Take back the grants of an actor that is no longer ready."""
        self._granted -= len(actor.tickets)
        actor.reclaimed = actor.reclaimed | actor.tickets if actor.condition == "stalled" else set()
        actor.tickets = set()
        self.requeue(actor, now)

    def requeue(self, actor: ActorRecord, now: float) -> None:
        """Call it when an actor's condition has changed."""
        held = len(actor.tickets) + len(actor.reclaimed)
        ready = actor.condition == "ready"
        for count, queue in enumerate(self._queues):
            if ready and count == held:
                queue.setdefault(actor)
            else:
                queue.pop(actor, None)
        actor.ungranted.set(ready and not held, now)
