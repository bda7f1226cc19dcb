"""What the learner knows of each host and each actor."""

from typing import Literal

from impala.stats import ActorState, ActorStatus
from impala.system.stopwatch import RecentShare, Stopwatch
from impala.wire.messages import Pulse

FULL_LOAD = 0.85  # A machine with this share of its cores in use has none to spare.

Condition = Literal["starting", "ready", "stalled", "restarting", "failed", "gone"]


class HostRecord:
    """One connection of one `impala actor` command."""

    def __init__(self, id: str, peer: bytes, now: float) -> None:
        self.id = id
        self.peer = peer  # ZeroMQ's name for its control connection.
        self.heard_at = now
        self.load = 0.0  # The busy share of its machine's cores.
        self.actors: list[ActorRecord] = []

    def __str__(self) -> str:
        first = self.actors[0].name
        others = len(self.actors) - 1
        return f"{first} and {others} more" if others else first

    @property
    def has_work(self) -> bool:
        return any(actor.tickets for actor in self.actors)

    def add_actor(self, name: str, restarts: int) -> "ActorRecord":
        actor = ActorRecord(name, self, len(self.actors), restarts)
        self.actors.append(actor)
        return actor

    def note_message(self, now: float) -> None:
        self.heard_at = now

    def note_load(self, load: float) -> None:
        self.load = load


class ActorRecord:
    """One actor of a host, and the grants that it holds. Each grant has a number, its *ticket*."""

    def __init__(self, name: str, host: HostRecord, index: int, restarts: int) -> None:
        self.name = name
        self.host = host
        self.index = index  # Among its host's actors.
        self.restarts = restarts
        self.condition: Condition = "starting"
        self.tickets: set[int] = set()
        self.reclaimed: set[int] = set()  # Tickets that no longer count in the window, but may still be delivered.
        self.steps_played = 0  # Env steps, on this connection.
        self.idle_share = RecentShare()
        self.ungranted_share = RecentShare()
        self._ungranted = Stopwatch()  # It runs while the actor is ready and holds no grant.
        self._steps = 0  # The counter in its last pulse.
        self._progress_at = 0.0

    @property
    def alive(self) -> bool:
        return self.condition not in ("failed", "gone")

    @property
    def is_ready(self) -> bool:
        return self.condition == "ready"

    @property
    def grants_held(self) -> int:
        return len(self.tickets) + len(self.reclaimed)

    @property
    def state(self) -> ActorState:
        if self.condition != "ready":
            return self.condition
        return "acting" if self.tickets else "waiting"

    def status(self) -> ActorStatus:
        return ActorStatus(name=self.name, alive=self.alive, state=self.state, restarts=self.restarts)

    def is_overdue(self, timeout: float, now: float) -> bool:
        """Say whether it has held a grant for this long without making a step."""
        return bool(self.tickets) and now - self._progress_at > timeout

    def note_grant(self, ticket: int, now: float) -> None:
        if not self.tickets:
            self._progress_at = now
        self.tickets.add(ticket)
        self._set_condition(self.condition, now)

    def note_delivery(self, ticket: int, now: float) -> None:
        self.tickets.discard(ticket)
        self.reclaimed.discard(ticket)
        self._progress_at = now
        self._set_condition("ready", now)

    def note_pulse(self, pulse: Pulse, now: float) -> None:
        """Take in its part of a heartbeat. It becomes ready if it has built its envs, or has made a step."""
        self.steps_played = max(self.steps_played, pulse.played)
        if not (pulse.ready and self.alive):
            return
        if pulse.steps != self._steps or self.condition in ("starting", "restarting"):
            self._steps = pulse.steps
            self._progress_at = now
            self._set_condition("ready", now)
        self.idle_share.update(pulse.waited, now)
        self.ungranted_share.update(self._ungranted.read(now), now)

    def suspend(self, condition: Condition, now: float) -> None:
        """Give up its grants. Only a stalled actor may yet deliver on them."""
        if condition == "stalled":
            self.reclaimed |= self.tickets
        else:
            self.reclaimed.clear()
        self.tickets.clear()
        if condition == "restarting":
            self.restarts += 1
        self._set_condition(condition, now)

    def _set_condition(self, condition: Condition, now: float) -> None:
        self.condition = condition
        self._ungranted.set(self.is_ready and not self.grants_held, now)
