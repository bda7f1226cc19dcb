import random
from collections import Counter, deque
from statistics import fmean

import pytest

from impala.fleet.lag_window import Pace
from impala.wire.messages import BadMessage
from tests.fleet.builders import beat, join, make_fleet


def granted(credits, now):
    return [actor for actor, _ in credits.grants(now, Pace())]


@pytest.mark.parametrize(
    ("actors", "envs", "batch", "lag"), [(256, 8, 8, 2), (30, 2, 8, 4), (5, 3, 8, 1), (4, 16, 4, 1)]
)
def test_the_window_bounds_the_lag_and_every_actor_gets_turns(actors, envs, batch, lag):
    registry, credits = make_fleet(envs=envs, batch=batch, target_lag=lag)
    join(registry, "h", actors=actors)
    chance = random.Random(0)
    version = 0
    playing = []
    delivered = deque()  # The version of each unroll.
    lags = []
    turns = Counter()

    while version < 2000:
        for actor, ticket in credits.grants(0, Pace()):
            playing.append((actor, ticket, version))
        assert len(playing) * envs + len(delivered) <= max(lag * batch, batch - 1 + envs)
        if len(delivered) >= batch and (not playing or chance.random() < 0.3):
            lags += [version - delivered.popleft() for _ in range(batch)]
            credits.release(batch)
            version += 1
        else:
            actor, ticket, granted_version = playing.pop(chance.randrange(len(playing)))
            credits.redeem(actor, ticket, now=0)
            delivered += [granted_version] * envs
            turns[actor.name] += 1

    assert fmean(lags) <= max(lag, envs / batch)
    assert len(turns) == actors
    assert min(turns.values()) >= 0.7 * max(turns.values())


def test_a_lone_actor_gets_its_next_grant_ahead():
    registry, credits = make_fleet(target_lag=8)
    host = join(registry, "h")
    assert granted(credits, now=0) == host.actors * 2


def test_the_grants_of_a_silent_host_go_to_another():
    registry, credits = make_fleet()
    silent = join(registry, "silent")
    granted(credits, now=0)
    other = join(registry, "other")
    other.note_message(now=5)
    assert not granted(credits, now=5)

    assert registry.silent_hosts(now=11) == [silent]
    registry.leave(silent, now=11)
    assert granted(credits, now=11) == other.actors * 2


def test_a_slow_actor_keeps_its_grants_and_a_stuck_one_lends_them():
    registry, credits = make_fleet()
    host = join(registry, "h")
    (actor, ticket), _ = credits.grants(0, Pace())
    for second in range(100):
        assert not beat(registry, host, steps=second // 8, now=second)

    other = join(registry, "other")
    assert beat(registry, host, steps=99 // 8, now=110) == [actor]
    assert actor.alive
    assert granted(credits, now=110) == other.actors * 2

    credits.redeem(actor, ticket, now=111)
    with pytest.raises(BadMessage, match="not asked for"):
        credits.redeem(actor, ticket, now=111)
