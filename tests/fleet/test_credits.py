"""The bookkeeping of grants, on a simulated clock."""

import logging
import random
from collections import Counter, deque

import pytest

from impala.config.schema import FleetConfig
from impala.fleet.bottleneck import Waits, diagnose
from impala.fleet.credits import Turns
from impala.fleet.lag_window import Pace
from impala.fleet.registry import Roster
from impala.metrics.console import trend
from impala.system.stopwatch import RecentShare
from impala.system.throttle import ThrottledLog
from impala.wire.messages import MAX_ACTORS, BadMessage, Heartbeat, Hello, Pulse


def make_fleet(**settings):
    turns = Turns(config := FleetConfig(**settings))
    return Roster(turns, config.timeout), turns


def join(roster, host_id, name="a", actors=1, had=()):
    host = roster.join(Hello(host=host_id, name=name, actors=actors, had_names=list(had)), host_id.encode(), now=0)
    beat(roster, host, steps=0, now=0)
    return host


def beat(roster, host, steps, now):
    pulses = [Pulse(ready=True, steps=steps, waited=0.0)] * len(host.actors)
    return roster.hear(host, Heartbeat(actors=pulses, load=0.0), now)


def names(host):
    return [actor.name for actor in host.actors]


@pytest.mark.parametrize(
    ("actors", "envs", "batch", "lag"), [(256, 8, 8, 2), (30, 2, 8, 4), (5, 3, 8, 1), (4, 16, 4, 1)]
)
def test_the_window_bounds_the_lag_and_every_actor_gets_turns(actors, envs, batch, lag):
    (roster, turns), chance = make_fleet(envs=envs, batch=batch, target_lag=lag), random.Random(0)
    join(roster, "h", actors=actors)
    version, playing, delivered, lags, taken = 0, [], deque(), [], Counter()
    while version < 2000:
        playing += [(actor, ticket, version) for actor, ticket in turns.grants(0, Pace())]
        assert len(playing) * envs + len(delivered) <= max(lag * batch, batch - 1 + envs)
        if len(delivered) >= batch and (not playing or chance.random() < 0.3):
            lags += [version - delivered.popleft() for _ in range(batch)]
            turns.untrained -= batch
            version += 1
        else:
            actor, ticket, granted_at = playing.pop(chance.randrange(len(playing)))
            turns.redeem(actor, ticket, now=0)
            delivered += [granted_at] * envs
            taken[actor.name] += 1
    assert sum(lags) / len(lags) <= max(lag, envs / batch)
    assert len(taken) == actors and min(taken.values()) >= 0.7 * max(taken.values())


def test_a_lone_actor_gets_its_next_grant_ahead():
    roster, turns = make_fleet(target_lag=8)
    join(roster, "h")
    assert len(list(turns.grants(0, Pace()))) == 2


def test_the_grants_of_the_dead_go_to_the_living():
    roster, turns = make_fleet()
    dead = join(roster, "dead")
    list(turns.grants(0, Pace()))
    living = join(roster, "living")
    living.heard_at = 5
    assert not list(turns.grants(5, Pace())) and roster.silent_hosts(now=11) == [dead]
    roster.leave(dead, now=11)
    assert [actor for actor, _ in turns.grants(11, Pace())] == living.actors * 2


def test_a_slow_actor_keeps_its_grants_and_a_stuck_one_lends_them():
    roster, turns = make_fleet()
    host = join(roster, "h")
    (actor, ticket), _ = turns.grants(0, Pace())
    assert not any(beat(roster, host, steps=second // 8, now=second) for second in range(100))
    other = join(roster, "other")
    assert beat(roster, host, steps=99 // 8, now=110) == [actor] and actor.alive
    assert [actor for actor, _ in turns.grants(110, Pace())] == other.actors * 2
    turns.redeem(actor, ticket, now=111)
    with pytest.raises(BadMessage, match="not asked for"):
        turns.redeem(actor, ticket, now=111)


def test_a_restarted_actor_gets_its_name_back():
    roster, _ = make_fleet()
    first, second = join(roster, "1", "box", actors=2), join(roster, "2", "box")
    assert (names(first), names(second)) == (["box", "box-2"], ["box-3"])
    roster.leave(first, now=0)
    assert names(join(roster, "3", "box", actors=2)) == ["box", "box-2"]
    assert [actor.restarts for actor in roster.actors.values()] == [1, 1, 0]


def test_names_outlast_the_learner_but_cannot_be_taken():
    roster, _ = make_fleet()
    assert names(join(roster, "2", "box", had=["box-3"])) == ["box-3"]
    assert names(join(roster, "1", "box", actors=2, had=["box", "box-2"])) == ["box", "box-2"]
    assert names(join(roster, "3", "box", had=["box-3", "../x"])) == ["box-4"]


def test_the_roster_is_bounded():
    roster, _ = make_fleet()
    for number in range(20):
        roster.leave(join(roster, str(number), f"gone{number}", actors=256), now=0)
    assert len(roster.actors) == MAX_ACTORS
    with pytest.raises(BadMessage, match="at most"):
        for number in range(17):
            join(roster, str(number), f"here{number}", actors=256)


@pytest.mark.parametrize(
    ("waits", "bottleneck", "setting"),
    [
        (None, "actors", "impala actor"),
        (Waits(learner=0.02, actors=0.7, ungranted=0.7, load=0.3), "learner", "--device"),
        (Waits(learner=0.6, actors=0.02, ungranted=0.0, load=0.3), "actors", "--procs"),
        (Waits(learner=0.6, actors=0.5, ungranted=0.1, load=0.3), "network", "--fleet.target-lag"),
        (Waits(learner=0.6, actors=0.5, ungranted=0.5, load=0.3), "lag window", "--fleet.target-lag"),
        (Waits(learner=0.3, actors=0.4, ungranted=0.4, load=1.0), "actors", "another machine"),
    ],
)
def test_the_bottleneck_comes_with_what_helps(waits, bottleneck, setting):
    name, advice = diagnose(waits, FleetConfig(target_lag=2))
    assert name == bottleneck and setting in advice
    name, advice = diagnose(waits, FleetConfig())
    assert name == bottleneck and "target-lag" not in advice


def test_a_share_follows_the_last_few_seconds():
    share = RecentShare()
    assert [share.update(second / 4, second) for second in range(30)][1:] == pytest.approx([0.25] * 29)
    assert [share.update(29 / 4 + second, 29 + second) for second in range(15)][-1] > 0.95


def test_a_flood_is_logged_at_a_bounded_rate(caplog):
    log = ThrottledLog()
    for _ in range(1000):
        log.write(logging.WARNING, "junk", "junk")
    log.write(logging.WARNING, "other", "other")
    assert caplog.messages == ["junk"] * 5 + ["other"]


def test_the_trend_fits_and_ends_with_the_latest():
    assert trend([0, 7, 3]) == "▁█▄"
    assert len(trend([0] * 999 + [1])) <= 40 and trend([0] * 999 + [1]).endswith("▁█")
