"""Times a few seconds of a real run, with real actors, and keeps nothing of it.

Parts that are timed one at a time seem half as fast again: in a run they share caches and hyperthreads, and an actor
takes up new weights all the time.
"""

import contextlib
import itertools
import time
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from impala.fleet.feed import FleetFeed
from impala.fleet.supervise import kept_running, local_actors
from impala.launch.session import Session
from impala.learner.learner import LocalLearner
from impala.system import machine, timeouts
from impala.wire.address import Address
from impala.wire.keys import new_token


class Speeds(NamedTuple):
    """In frames a second. Each side's is for the time that it works."""

    run: float
    actor: float
    learner: float


class _Update(NamedTuple):
    frames: int
    began: float
    ended: float


def rehearse(session: Session, actors: int) -> Iterator[tuple[str, str]]:
    """Yield findings: first with a core for each actor, and then with all of them."""
    plan, token = session.plan, new_token()
    feed = session.fleet_feed(server := session.listen(Address("127.0.0.1", 0), token))
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(contextlib.ExitStack())
        stack.callback(feed.close, run_is_over=False)
        updates = _train(session.trainer, feed)

        def add(count: int) -> None:
            hosts.enter_context(kept_running(local_actors(server.address, count), token, feed))

        add(roomy := min(actors, max(1, machine.cores() - plan.threads)))
        speeds = _measure(updates, feed, roomy)
        yield "actor", f"{speeds.actor:,.0f} frames/s on one core"
        worth = speeds.learner / speeds.actor
        yield "learner", f"{speeds.learner:,.0f} frames/s on {plan.device}, as much as {worth:.1f} actors make"
        if actors > roomy:
            add(actors - roomy)
            speeds = _measure(updates, feed, actors)
        yield "run", f"{speeds.run:,.0f} frames/s with --actors {actors}"


def _train(trainer: LocalLearner, feed: FleetFeed) -> Iterator[_Update]:
    feed.publish(0)
    for version in itertools.count(1):
        while (taken := feed.take()) is None:
            pass
        began = time.monotonic()
        list(trainer.update(taken[0], frames=0))
        feed.publish(version)
        yield _Update(sum(part.frames for part in taken[1]), began, time.monotonic())


def _measure(updates: Iterator[_Update], feed: FleetFeed, actors: int) -> Speeds:
    first = next(u for u in updates if sum(actor.state != "starting" for actor in feed.status().actors) >= actors)
    warm = next(u for u in itertools.chain([first], updates) if u.ended - first.began >= timeouts.WARM_UP)
    timed, waits, asked_at = [], [], 0.0
    for update in updates:
        timed.append(update)
        if update.ended > asked_at + 0.5:
            waits.append(feed.status().actor_wait)
            asked_at = update.ended
        if update.ended - warm.ended >= timeouts.REHEARSAL:
            break
    frames = sum(update.frames for update in timed) or 1
    run = frames / (timed[-1].ended - warm.ended)
    return Speeds(run, run / actors / max(0.01, 1 - fmean(waits)), frames / sum(u.ended - u.began for u in timed))
