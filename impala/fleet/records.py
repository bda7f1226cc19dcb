"""What the learner knows of each host and actor."""

from dataclasses import dataclass, field
from typing import Literal

from impala.stats import ActorState
from impala.system.stopwatch import RecentShare, Stopwatch

FULL_LOAD = 0.85  # A machine with this share of its cores in use has none to spare.

Condition = Literal["starting", "ready", "stalled", "restarting", "failed", "gone"]


@dataclass(eq=False)
class HostRecord:
    id: str
    peer: bytes
    heard_at: float
    actors: list["ActorRecord"] = field(default_factory=list)
    load: float = 0.0
    fetcher: bytes | None = None  # The connection that is asking for weights.
    version: int = -1  # Of the last weights sent.
    needs: int = -1  # The version without which it cannot play the grants that it was given.

    def __str__(self) -> str:
        return self.actors[0].name + (f" and {len(self.actors) - 1} more" if self.actors[1:] else "")

    @property
    def has_work(self) -> bool:
        return any(actor.tickets for actor in self.actors)


@dataclass(eq=False)
class ActorRecord:
    name: str
    host: HostRecord
    index: int
    restarts: int
    condition: Condition = "starting"
    tickets: set[int] = field(default_factory=set)
    reclaimed: set[int] = field(default_factory=set)  # No longer in the window, and still honoured if they return.
    steps: int = 0
    moved_at: float = 0.0
    bad_unrolls: int = 0  # In a row.
    ungranted: Stopwatch = field(default_factory=Stopwatch)
    ungranted_share: RecentShare = field(default_factory=RecentShare)
    idle_share: RecentShare = field(default_factory=RecentShare)

    @property
    def alive(self) -> bool:
        return self.condition not in ("failed", "gone")

    @property
    def state(self) -> ActorState:
        return self.condition if self.condition != "ready" else "acting" if self.tickets else "waiting"
