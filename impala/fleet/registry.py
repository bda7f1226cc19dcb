"""Who is in the fleet, under what name and in what condition. It has no sockets, and is told the time."""

import itertools
import re
from collections.abc import Iterator

from impala.fleet.credits import Credits
from impala.fleet.records import ActorRecord, HostRecord
from impala.system.text import safe_name
from impala.wire.messages import MAX_ACTORS, BadMessage, Heartbeat, Hello


class Registry:
    def __init__(self, credits: Credits, timeout: float) -> None:
        self.hosts: dict[str, HostRecord] = {}  # Those that are connected, by id.
        self.actors: dict[str, ActorRecord] = {}  # By name, including those that have left.
        self.steps_played = 0  # Env steps, as the hosts have reported them.
        self._credits = credits
        self._timeout = timeout

    def has(self, host: HostRecord) -> bool:
        return self.hosts.get(host.id) is host

    def count_connected_actors(self) -> int:
        return sum(len(host.actors) for host in self.hosts.values())

    def join(self, hello: Hello, peer: bytes, now: float) -> HostRecord:
        """Admit a new host, and name its actors."""
        if self.count_connected_actors() + hello.actors > MAX_ACTORS:
            raise BadMessage("full", f"the learner takes at most {MAX_ACTORS} actors")

        host = HostRecord(hello.host, peer, now)
        self.hosts[host.id] = host
        for name in itertools.islice(self._free_names(hello), hello.actors):
            self.actors[name] = host.add_actor(name, self._restarts_of(name, host))
        self._forget_departed()
        return host

    def leave(self, host: HostRecord, now: float) -> None:
        del self.hosts[host.id]
        for actor in host.actors:
            self._credits.suspend(actor, "failed" if actor.condition == "failed" else "gone", now)

    def hear(self, host: HostRecord, heartbeat: Heartbeat, now: float) -> list[ActorRecord]:
        """Take in a heartbeat, and return the actors that it shows to have newly stalled."""
        if len(heartbeat.actors) != len(host.actors):
            raise BadMessage("malformed", "the heartbeat has the wrong number of actors")
        host.note_load(heartbeat.load)
        stalled = []
        for actor, pulse in zip(host.actors, heartbeat.actors, strict=True):
            played_before = actor.steps_played
            actor.note_pulse(pulse, now)
            self.steps_played += actor.steps_played - played_before
            self._credits.requeue(actor)
            if pulse.ready and actor.is_overdue(self._timeout, now):
                self._credits.suspend(actor, "stalled", now)
                stalled.append(actor)
        return stalled

    def silent_hosts(self, now: float) -> list[HostRecord]:
        return [host for host in self.hosts.values() if now - host.heard_at > self._timeout]

    def _free_names(self, hello: Hello) -> Iterator[str]:
        """Yield the names that the host's actors had before, and then name, name-2 and so on, unless in use."""
        base = safe_name(hello.name)
        pattern = rf"{re.escape(base)}(-[0-9]{{1,5}})?"
        earlier = [name for name in hello.had_names if re.fullmatch(pattern, name)]
        numbered = (f"{base}-{number}" for number in itertools.count(2))
        for name in itertools.chain(earlier, [base], numbered):
            if name not in self.actors or not self.has(self.actors[name].host):
                yield name

    def _restarts_of(self, name: str, host: HostRecord) -> int:
        """A new host that takes over a name counts as a restart. The same host, reconnecting, does not."""
        before = self.actors.get(name)
        if before is None:
            return 0
        return before.restarts if before.host.id == host.id else before.restarts + 1

    def _forget_departed(self) -> None:
        """Keep the number of records bounded, however many hosts come and go."""
        excess = len(self.actors) - MAX_ACTORS
        if excess > 0:
            departed = [name for name, actor in self.actors.items() if not self.has(actor.host)]
            for name in departed[:excess]:
                del self.actors[name]
