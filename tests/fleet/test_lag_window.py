"""The window and the grants, with a simulated learner, actors and links."""

import heapq
import itertools
import random
from collections import deque
from functools import partial
from statistics import fmean

import pytest

from impala.config.schema import FleetConfig
from impala.fleet.lag_window import Pace
from impala.system.stopwatch import Stopwatch
from tests.fleet.builders import join, make_fleet


class World:
    """An update takes `update` seconds, and a message `link` seconds. Updates and unrolls vary by a tenth."""

    def __init__(self, update, link=0.0, **fleet):
        self.config = FleetConfig(**fleet)
        self.registry, self.credits = make_fleet(**fleet)
        self.update = update
        self.link = link

        self.now = 0.0
        self.events = []  # A heap of (time, order, function).
        self.order = itertools.count()
        self.chance = random.Random(0)
        self.unroll_seconds = {}  # By actor.
        self.free_at = {}  # By actor.

        self.version = 0
        self.last_update = None
        self.queue = deque()  # The version of each unroll that waits for the learner.
        self.is_training = False
        self.waiting = Stopwatch()
        self.waiting.set(True, 0)
        self.lags = []

    def add(self, actors, seconds, load=0.0):
        """Add a host whose actors take this long to play an unroll."""
        host = join(self.registry, str(next(self.order)), actors=actors, load=load)
        self.unroll_seconds |= dict.fromkeys(host.actors, seconds)
        return host

    def run(self, seconds):
        """Return the batches a second, and their mean lag."""
        end = self.now + seconds
        first_version = self.version
        self.lags = []
        while self.now < end:
            self.grant()
            self.advance()
        return (self.version - first_version) / seconds, fmean(self.lags)

    def settled(self):
        self.run(20)
        return self.run(100)

    def about(self, seconds):
        return seconds * self.chance.uniform(0.9, 1.1)

    def at(self, when, function, *arguments):
        heapq.heappush(self.events, (when, next(self.order), partial(function, *arguments)))

    def advance(self):
        """Go to the next event, or to the network thread's next tick."""
        tick = self.now + 0.2
        if self.events and self.events[0][0] <= tick:
            self.now, _, happen = heapq.heappop(self.events)
            happen()
        else:
            self.now = tick

    def grant(self):
        pace = Pace(self.waiting.read(self.now), self.last_update)
        for actor, ticket in self.credits.grants(self.now, pace):
            start = max(self.now + self.link, self.free_at.get(actor, 0))
            end = start + self.about(self.unroll_seconds[actor])
            self.free_at[actor] = end
            self.at((start + end) / 2, self.play, actor, ticket, end + self.link)

    def play(self, actor, ticket, arrives_at):
        """An unroll counts as played with the weights of its midpoint."""
        self.at(arrives_at, self.deliver, actor, ticket, self.version)

    def deliver(self, actor, ticket, version):
        if actor.alive:
            self.credits.redeem(actor, ticket, self.now)
            self.queue += [version] * self.config.envs
            self.train()

    def train(self):
        if not self.is_training and len(self.queue) >= self.config.batch:
            self.lags += [self.version - self.queue.popleft() for _ in range(self.config.batch)]
            self.is_training = True
            seconds = self.about(self.update)
            self.at(self.now + seconds, self.publish, seconds)
        self.waiting.set(not self.is_training, self.now)

    def publish(self, seconds):
        self.is_training = False
        self.version += 1
        self.last_update = seconds
        self.credits.release(self.config.batch)
        self.train()


@pytest.mark.parametrize(("envs", "batch"), [(8, 8), (2, 8), (16, 4), (3, 8)])
@pytest.mark.parametrize("actors", [1, 2, 12, 40])
def test_a_starved_learner_uses_every_actor(actors, envs, batch):
    world = World(update=0.004, envs=envs, batch=batch)
    world.add(actors, seconds=1)
    assert world.settled()[0] > 0.95 * actors * envs / batch


@pytest.mark.parametrize("envs", [2, 8])
@pytest.mark.parametrize("actors", [8, 256])
def test_a_slow_learner_has_no_more_lag_than_with_a_window_of_two(actors, envs):
    results = []
    for target_lag in (None, 2):
        world = World(update=1, envs=envs, target_lag=target_lag)
        world.add(actors, seconds=0.6)
        results.append(world.settled())
    assert results[0] == pytest.approx(results[1], rel=0.02)


@pytest.mark.parametrize("at_play", [1.5, 3, 10, 40])
def test_a_large_fleet_fills_the_learner_and_little_queues(at_play):
    """An unroll takes `at_play` updates to play, so half that lag is the least that a busy learner can have."""
    world = World(update=0.1)
    world.add(256, seconds=at_play * 0.1)
    rate, lag = world.settled()
    assert rate > 0.88 * 10
    assert lag < at_play / 2 + 1.5 + 0.05 * at_play


@pytest.mark.parametrize(("load", "widens"), [(0.5, True), (1.0, False)])
def test_second_grants_are_added_only_for_a_machine_with_idle_cores(load, widens):
    world = World(update=0.6)
    world.add(2, seconds=1, load=load)
    world.settled()
    assert (world.credits.window.batches >= 3) == widens


def test_every_actor_of_a_busy_machine_still_gets_to_play():
    world = World(update=0.01)
    world.add(12, seconds=1, load=1.0)
    assert world.settled()[0] > 0.95 * 12


def test_slow_actors_do_not_hold_up_fast_ones():
    world = World(update=0.01)
    world.add(4, seconds=0.3)
    world.add(20, seconds=6)
    assert world.settled()[0] > 0.95 * (4 / 0.3 + 20 / 6)


def test_a_long_link_is_hidden_by_a_second_grant():
    world = World(update=0.02, link=0.3)
    world.add(6, seconds=1)
    assert world.settled()[0] > 0.95 * 6


def test_a_fleet_that_doubles_and_then_halves_is_followed_within_seconds():
    world = World(update=0.02)
    world.add(12, seconds=1)
    rate, lag = world.settled()
    more = world.add(12, seconds=1)
    world.run(3)
    assert world.run(10)[0] == pytest.approx(2 * rate, rel=0.1)
    world.registry.leave(more, world.now)
    world.run(3)
    assert world.run(20) == pytest.approx((rate, lag), rel=0.15)


def test_the_lag_falls_again_when_the_learner_slows():
    world = World(update=0.02)
    world.add(30, seconds=1)
    assert world.settled()[1] > 10
    world.update = 2
    world.run(400)
    assert world.run(100)[1] <= 1


@pytest.mark.parametrize(("limit", "batches"), [({"target_lag": 3}, 3), ({"max_lag": 4}, 5)])
def test_a_users_limit_holds(limit, batches):
    world = World(update=0.01, **limit)
    world.add(30, seconds=1)
    assert world.settled()[0] == pytest.approx(batches, rel=0.05)
