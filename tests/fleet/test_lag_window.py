"""The window and the grants, with a simulated learner, actors and links."""

import heapq
import itertools
import random
from collections import deque
from statistics import fmean

import pytest

from impala.config.schema import FleetConfig
from impala.fleet.lag_window import Pace
from impala.system.stopwatch import Stopwatch
from tests.fleet.test_credits import join, make_fleet


class World:
    """Times are in seconds, and each varies by a tenth."""

    def __init__(self, update, link=0.0, **fleet):
        self.config = FleetConfig(**fleet)
        (self.roster, self.turns), self.update, self.link = make_fleet(**fleet), update, link
        self.now, self.version, self.last_update = 0.0, 0, None
        self.events, self.order, self.chance = [], itertools.count(), random.Random(0)
        self.queue, self.training, self.waiting = deque(), False, Stopwatch()
        self.unroll_seconds, self.free_at, self.lags = {}, {}, []
        self.waiting.set(True, 0)

    def add(self, actors, seconds):
        host = join(self.roster, str(next(self.order)), actors=actors)
        self.unroll_seconds |= dict.fromkeys(host.actors, seconds)
        return host

    def run(self, seconds):
        """Return the batches a second, and their mean lag."""
        end, began_with, self.lags = self.now + seconds, self.version, []
        while self.now < end:
            for actor, ticket in self.turns.grants(self.now, Pace(self.waiting.read(self.now), self.last_update)):
                start = max(self.now + self.link, self.free_at.get(actor, 0))
                self.free_at[actor] = start + self.about(self.unroll_seconds[actor])
                self.at((start + self.free_at[actor]) / 2, self.play, actor, ticket, self.free_at[actor] + self.link)
            self.now = min(self.now + 0.2, self.events[0][0]) if self.events else self.now + 0.2
            if self.events and self.events[0][0] <= self.now:
                _, _, happen, *arguments = heapq.heappop(self.events)
                happen(*arguments)
        return (self.version - began_with) / seconds, fmean(self.lags)

    def settled(self):
        self.run(20)
        return self.run(100)

    def about(self, seconds):
        return seconds * self.chance.uniform(0.9, 1.1)

    def at(self, when, *call):
        heapq.heappush(self.events, (when, next(self.order), *call))

    def play(self, actor, ticket, arrives_at):
        self.at(arrives_at, self.deliver, actor, ticket, self.version)

    def deliver(self, actor, ticket, version):
        if actor.alive:
            self.turns.redeem(actor, ticket, self.now)
            self.queue += [version] * self.config.envs
            self.train()

    def train(self):
        if not self.training and len(self.queue) >= self.config.batch:
            self.lags += [self.version - self.queue.popleft() for _ in range(self.config.batch)]
            self.training, seconds = True, self.about(self.update)
            self.at(self.now + seconds, self.publish, seconds)
        self.waiting.set(not self.training, self.now)

    def publish(self, seconds):
        self.training, self.version, self.last_update = False, self.version + 1, seconds
        self.turns.untrained -= self.config.batch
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
    assert rate > 0.88 * 10 and lag < at_play / 2 + 1.5 + 0.05 * at_play


@pytest.mark.parametrize(("load", "widens"), [(0.5, True), (1.0, False)])
def test_grants_in_hand_are_added_only_for_a_machine_with_idle_cores(load, widens):
    world = World(update=0.6)
    world.add(2, seconds=1).load = load
    world.settled()
    assert (world.turns.window.batches >= 3) == widens


def test_every_actor_of_a_busy_machine_still_gets_to_play():
    world = World(update=0.01)
    world.add(12, seconds=1).load = 1.0
    assert world.settled()[0] > 0.95 * 12


def test_slow_actors_do_not_hold_up_fast_ones():
    world = World(update=0.01)
    world.add(4, seconds=0.3)
    world.add(20, seconds=6)
    assert world.settled()[0] > 0.95 * (4 / 0.3 + 20 / 6)


def test_a_long_link_is_hidden_by_a_grant_in_hand():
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
    world.roster.leave(more, world.now)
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
