"""Times a few seconds of a real run, with real actors, and keeps nothing of it.

Timing the parts one at a time would overstate their speed by about half. In a run they share caches and hyperthreads,
and an actor loads new weights all the time.
"""

import contextlib
import time
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from impala.fleet.feed import FleetFeed
from impala.fleet.supervise import kept_running, local_actors
from impala.launch.session import Session
from impala.system import machine, timeouts
from impala.wire.address import Address
from impala.wire.keys import new_token

_SECONDS_BETWEEN_STATUSES = 0.5


class _Speeds(NamedTuple):
    """In frames a second. An actor's and the learner's count only the time in which they work."""

    run: float
    actor: float
    learner: float


class _Update(NamedTuple):
    frames: int
    began: float
    ended: float


def measure_speed(session: Session, actors: int) -> Iterator[tuple[str, str]]:
    """Yield a topic and a finding for each speed: first with a core for each actor, and then with all the actors."""
    token = new_token()
    server = session.listen(Address("127.0.0.1", 0), token)
    feed = session.fleet_feed(server)
    # The feed closes before the hosts are stopped, so that it does not report them as lost.
    with contextlib.ExitStack() as hosts, contextlib.ExitStack() as feeding:
        feeding.callback(feed.close, run_is_over=False)
        updates = _train(session, feed)

        free_cores = max(1, machine.cores() - session.plan.threads)
        first_actors = min(actors, free_cores)
        hosts.enter_context(kept_running(local_actors(server.address, first_actors), token, feed))
        speeds = _measure(updates, feed, first_actors)
        yield "actor", f"{speeds.actor:,.0f} frames/s on one core"
        ratio = speeds.learner / speeds.actor
        yield "learner", f"{speeds.learner:,.0f} frames/s on {session.plan.device}, as much as {ratio:.1f} actors make"

        if actors > first_actors:
            hosts.enter_context(kept_running(local_actors(server.address, actors - first_actors), token, feed))
            speeds = _measure(updates, feed, actors)
        yield "run", f"{speeds.run:,.0f} frames/s with --actors {actors}"


def _train(session: Session, feed: FleetFeed) -> Iterator[_Update]:
    """Train for as long as the caller iterates."""
    learner = session.with_pool(session.learner)
    feed.publish(learner.weights())
    while True:
        batch = feed.take()
        if batch is None:
            continue
        began = time.monotonic()
        learner.update(batch, session.progress)
        feed.publish(learner.weights())
        yield _Update(sum(part.frames for part in batch.stats), began, time.monotonic())


def _warm_up(updates: Iterator[_Update], feed: FleetFeed, actors: int) -> float:
    """Train until all the actors have played for a while, and return the time."""
    update = next(updates)
    while sum(actor.state != "starting" for actor in feed.status().actors) < actors:
        update = next(updates)
    deadline = update.began + timeouts.WARM_UP
    while update.ended < deadline:
        update = next(updates)
    return update.ended


def _measure(updates: Iterator[_Update], feed: FleetFeed, actors: int) -> _Speeds:
    began = _warm_up(updates, feed, actors)
    timed = []
    actor_waits = []
    next_status = 0.0
    for update in updates:
        timed.append(update)
        if update.ended > next_status:
            actor_waits.append(feed.status().actor_wait)
            next_status = update.ended + _SECONDS_BETWEEN_STATUSES
        if update.ended - began >= timeouts.SPEED_CHECK:
            break

    frames = max(1, sum(update.frames for update in timed))
    run_speed = frames / (timed[-1].ended - began)
    acting_share = max(0.01, 1 - fmean(actor_waits))
    learning_seconds = sum(update.ended - update.began for update in timed)
    return _Speeds(run=run_speed, actor=run_speed / actors / acting_share, learner=frames / learning_seconds)
