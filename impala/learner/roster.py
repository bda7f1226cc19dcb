"""Who is in the fleet, and whose turn it is. Bookkeeping only: it has no sockets, and is told the time.

An actor starts an unroll on a grant. Unrolls that are granted and not yet trained on stay within the window,
and that is what bounds the policy lag, however many actors there are.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from impala.config.schema import FleetConfig
from impala.learner.window import Pace, Window
from impala.report import ActorState
from impala.stopwatch import Share, Stopwatch
from impala.text import safe_name
from impala.wire.messages import MAX_ACTORS, BadMessage, Heartbeat, Hello

_GRANTS_AHEAD = 2  # One to play and one in hand, so that an actor need not wait on the network.

Condition = Literal["starting", "ready", "stalled", "restarting", "failed", "gone"]


@dataclass(eq=False)
class Host:
    id: str
    peer: bytes
    heard_at: float
    actors: list["Member"] = field(default_factory=list)
    load: float = 0.0
    fetcher: bytes | None = None  # The connection that is asking for weights.
    version: int = -1  # Of the last weights sent.
    needs: int = -1  # The version without which it cannot play the grants that it was given.

    @property
    def has_work(self) -> bool:
        return any(actor.tickets for actor in self.actors)


@dataclass(eq=False)
class Member:
    """An actor, as the learner knows it."""

    name: str
    host: Host
    index: int
    restarts: int
    condition: Condition = "starting"
    tickets: set[int] = field(default_factory=set)
    reclaimed: set[int] = field(default_factory=set)  # No longer in the window, and still honoured if they return.
    steps: int = 0
    moved_at: float = 0.0
    bad_unrolls: int = 0  # In a row.
    ungranted: Stopwatch = field(default_factory=Stopwatch)
    ungranted_share: Share = field(default_factory=Share)
    idle_share: Share = field(default_factory=Share)

    @property
    def alive(self) -> bool:
        return self.condition not in ("failed", "gone")

    @property
    def state(self) -> ActorState:
        if self.condition == "ready":
            return "acting" if self.tickets else "waiting"
        return self.condition


class Fleet:
    def __init__(self, config: FleetConfig) -> None:
        self.hosts: dict[str, Host] = {}
        self.actors: dict[str, Member] = {}
        self.window = Window(config)
        self._config = config
        self._tickets = itertools.count()
        self._granted = 0  # Tickets in the window.
        self._untrained = 0  # Unrolls delivered.
        # Actors that can take a grant, by how many they hold, each longest waiting first. Dicts serve as ordered sets.
        self._turns: list[dict[Member, None]] = [{} for _ in range(_GRANTS_AHEAD)]

    def join(self, hello: Hello, peer: bytes, now: float) -> Host:
        """Admit a new host. Its actors get the names that they had, or else the first free of name, name-2…"""
        if sum(len(host.actors) for host in self.hosts.values()) + hello.actors > MAX_ACTORS:
            raise BadMessage("full", f"the learner takes at most {MAX_ACTORS} actors")

        host = self.hosts[hello.host] = Host(hello.host, peer, now)
        base = safe_name(hello.name)
        had = [name for name in hello.had_names if re.fullmatch(rf"{re.escape(base)}(-[0-9]{{1,5}})?", name)]
        names = itertools.chain(had, [base], (f"{base}-{number}" for number in itertools.count(2)))
        free = (name for name in names if name not in self.actors or not self._is_taken(name))
        for index, name in zip(range(hello.actors), free, strict=False):
            before = self.actors.get(name)
            restarts = 0 if before is None else before.restarts + (before.host.id != host.id)
            self.actors[name] = Member(name, host, index, restarts)
            host.actors.append(self.actors[name])

        departed = (name for name in list(self.actors) if not self._is_taken(name))
        for name in itertools.islice(departed, max(0, len(self.actors) - MAX_ACTORS)):
            del self.actors[name]
        return host

    def leave(self, host: Host, now: float) -> None:
        del self.hosts[host.id]
        for actor in host.actors:
            self.suspend(actor, "failed" if actor.condition == "failed" else "gone", now)

    def suspend(self, actor: Member, condition: Condition, now: float) -> None:
        """Take back an actor's grants, and give it no more for now."""
        self._granted -= len(actor.tickets)
        actor.reclaimed = actor.reclaimed | actor.tickets if condition == "stalled" else set()
        actor.tickets = set()
        actor.restarts += condition == "restarting"
        actor.condition = condition
        self._queue(actor, now)

    def hear(self, host: Host, heartbeat: Heartbeat, now: float) -> list[Member]:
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
                self._queue(actor, now)
            elif actor.tickets and now - actor.moved_at > self._config.timeout:
                self.suspend(actor, "stalled", now)
                stuck.append(actor)
            actor.idle_share.update(pulse.waited, now)
            actor.ungranted_share.update(actor.ungranted.read(now), now)
        return stuck

    def silent_hosts(self, now: float) -> list[Host]:
        return [host for host in self.hosts.values() if now - host.heard_at > self._config.timeout]

    def grants(self, now: float, pace: Pace) -> Iterator[tuple[Member, int]]:
        """Issue tickets while the window has room. Nobody gets a second while another has none."""
        config = self._config
        wanted = sum(len(turn) * (_GRANTS_AHEAD - held) for held, turn in enumerate(self._turns))
        capacity = (self._granted + wanted) * config.envs / config.batch
        self.window.follow(now, pace, self._untrained / config.batch, capacity)
        while actor := next((next(iter(turn)) for turn in self._turns if turn), None):
            outstanding = self._granted * config.envs + self._untrained
            if outstanding + config.envs > self.window.batches * config.batch and outstanding >= config.batch:
                return
            if not actor.tickets:
                actor.moved_at = now
            actor.tickets.add(ticket := next(self._tickets))
            self._granted += 1
            self._queue(actor, now)
            yield actor, ticket

    def redeem(self, actor: Member, ticket: int, now: float) -> None:
        if ticket not in actor.tickets | actor.reclaimed:
            raise BadMessage("ungranted", f"an unroll of {actor.name}: it was not asked for")
        self._granted -= ticket in actor.tickets
        actor.tickets.discard(ticket)
        actor.reclaimed.discard(ticket)
        actor.condition, actor.moved_at = "ready", now
        self._queue(actor, now)

    def count_untrained(self, change: int) -> None:
        self._untrained += change

    def is_present(self, host: Host) -> bool:
        return self.hosts.get(host.id) is host

    def _is_taken(self, name: str) -> bool:
        return self.is_present(self.actors[name].host)

    def _queue(self, actor: Member, now: float) -> None:
        held = len(actor.tickets) + len(actor.reclaimed)
        ready = actor.condition == "ready"
        for count, turn in enumerate(self._turns):
            if ready and count == held:
                turn.setdefault(actor)
            else:
                turn.pop(actor, None)
        actor.ungranted.set(ready and not held, now)
