"""Credit-based flow control: which actor may play next. It has no sockets, and is told the time.

An actor starts an unroll only on a grant. Unrolls that are granted and not yet trained on stay within the lag window,
and that is what bounds the policy lag, however many actors there are.
"""

import itertools
from collections.abc import Iterator

from impala.config.schema import FleetConfig
from impala.fleet.lag_window import LagWindow, Pace
from impala.fleet.records import FULL_LOAD, ActorRecord, Condition
from impala.wire.messages import MAX_GRANTS_HELD, BadMessage


class Credits:
    def __init__(self, config: FleetConfig) -> None:
        self.window = LagWindow(config)
        self._envs = config.envs  # The unrolls that a grant asks for.
        self._batch = config.batch
        self._tickets = itertools.count()
        self._granted = 0  # Grants that count in the window.
        self._untrained = 0  # Unrolls that are delivered and not yet released.
        self._wider_would_help = True
        # The actors that can take a grant, by how many they hold. Each dict is an ordered set, longest waiting first.
        self._queues: list[dict[ActorRecord, None]] = [{} for _ in range(MAX_GRANTS_HELD)]

    @property
    def untrained(self) -> int:
        return self._untrained

    def grants(self, now: float, pace: Pace) -> Iterator[tuple[ActorRecord, int]]:
        """Issue tickets while the window has room. No actor gets a second while another has none."""
        self._resize_window(now, pace)
        while actor := self._next_in_line():
            # On a machine whose cores are full, as when it also runs the learner, a second grant adds only lag.
            self._wider_would_help = not actor.tickets or actor.host.load < FULL_LOAD
            if not self._has_room():
                return
            ticket = next(self._tickets)
            self._granted += 1
            actor.note_grant(ticket, now)
            self.requeue(actor)
            yield actor, ticket

    def redeem(self, actor: ActorRecord, ticket: int, now: float) -> None:
        """Exchange a ticket for the unrolls that were delivered on it. They count until they are released."""
        if ticket in actor.tickets:
            self._granted -= 1
        elif ticket not in actor.reclaimed:
            raise BadMessage("ungranted", f"an unroll of {actor.name}: it was not asked for")
        self._untrained += self._envs
        actor.note_delivery(ticket, now)
        self.requeue(actor)

    def release(self, unrolls: int) -> None:
        """Make room for more, because these unrolls have been trained on, dropped or refused."""
        self._untrained -= unrolls

    def suspend(self, actor: ActorRecord, condition: Condition, now: float) -> None:
        """Take back an actor's grants, and give it no more until it is ready again."""
        self._granted -= len(actor.tickets)
        actor.suspend(condition, now)
        self.requeue(actor)

    def requeue(self, actor: ActorRecord) -> None:
        """Put an actor in the queue that suits it now. It keeps its place if it is there already."""
        for held, queue in enumerate(self._queues):
            if actor.is_ready and actor.grants_held == held:
                queue.setdefault(actor)
            else:
                queue.pop(actor, None)

    def _next_in_line(self) -> ActorRecord | None:
        for queue in self._queues:
            if queue:
                return next(iter(queue))
        return None

    def _has_room(self) -> bool:
        outstanding = self._granted * self._envs + self._untrained
        if outstanding < self._batch:  # However narrow the window is, the learner must get a whole batch.
            return True
        return outstanding + self._envs <= self.window.batches * self._batch

    def _resize_window(self, now: float, pace: Pace) -> None:
        wanted = sum(len(queue) * (MAX_GRANTS_HELD - held) for held, queue in enumerate(self._queues))
        self.window.follow(
            now,
            pace,
            delivered=self._untrained / self._batch,
            capacity=(self._granted + wanted) * self._envs / self._batch,
            may_grow=self._wider_would_help,
        )
