"""Who is in the fleet, under what name and in what condition. It has no sockets, and is told the time."""

import itertools
import re

from impala.fleet.credits import Turns
from impala.fleet.records import ActorRecord, Condition, HostRecord
from impala.system.text import safe_name
from impala.wire.messages import MAX_ACTORS, BadMessage, Heartbeat, Hello


class Roster:
    def __init__(self, turns: Turns, timeout: float) -> None:
        self.hosts: dict[str, HostRecord] = {}
        self.actors: dict[str, ActorRecord] = {}
        self._turns = turns
        self._timeout = timeout

    def join(self, hello: Hello, peer: bytes, now: float) -> HostRecord:
        """Admit a new host. Its actors get the names that they had, or else the first free of name, name-2…"""
        if sum(len(host.actors) for host in self.hosts.values()) + hello.actors > MAX_ACTORS:
            raise BadMessage("full", f"the learner takes at most {MAX_ACTORS} actors")

        host = self.hosts[hello.host] = HostRecord(hello.host, peer, now)
        base = safe_name(hello.name)
        had = [name for name in hello.had_names if re.fullmatch(rf"{re.escape(base)}(-[0-9]{{1,5}})?", name)]
        names = itertools.chain(had, [base], (f"{base}-{number}" for number in itertools.count(2)))
        free = (name for name in names if name not in self.actors or not self.has(self.actors[name].host))
        for index, name in zip(range(hello.actors), free, strict=False):
            before = self.actors.get(name)
            restarts = 0 if before is None else before.restarts + (before.host.id != host.id)
            self.actors[name] = ActorRecord(name, host, index, restarts)
            host.actors.append(self.actors[name])

        departed = (name for name, actor in list(self.actors.items()) if not self.has(actor.host))
        for name in itertools.islice(departed, max(0, len(self.actors) - MAX_ACTORS)):
            del self.actors[name]
        return host

    def leave(self, host: HostRecord, now: float) -> None:
        del self.hosts[host.id]
        for actor in host.actors:
            self.suspend(actor, "failed" if actor.condition == "failed" else "gone", now)

    def suspend(self, actor: ActorRecord, condition: Condition, now: float) -> None:
        """Take back an actor's grants, and give it no more for now."""
        actor.restarts += condition == "restarting"
        actor.condition = condition
        self._turns.reclaim(actor, now)

    def hear(self, host: HostRecord, heartbeat: Heartbeat, now: float) -> list[ActorRecord]:
        """Take in a heartbeat, and return the actors that it shows to be newly stuck."""
        if len(heartbeat.actors) != len(host.actors):
            raise BadMessage("malformed", "the heartbeat has the wrong number of actors")
        host.load = heartbeat.load
        stuck = []
        for actor, pulse in zip(host.actors, heartbeat.actors, strict=True):
            if not (pulse.ready and actor.alive):
                continue
            if pulse.steps != actor.steps or actor.condition in ("starting", "restarting"):
                actor.condition, actor.steps, actor.moved_at = "ready", pulse.steps, now
                self._turns.requeue(actor, now)
            elif actor.tickets and now - actor.moved_at > self._timeout:
                self.suspend(actor, "stalled", now)
                stuck.append(actor)
            actor.idle_share.update(pulse.waited, now)
            actor.ungranted_share.update(actor.ungranted.read(now), now)
        return stuck

    def silent_hosts(self, now: float) -> list[HostRecord]:
        return [host for host in self.hosts.values() if now - host.heard_at > self._timeout]

    def has(self, host: HostRecord) -> bool:
        return self.hosts.get(host.id) is host
