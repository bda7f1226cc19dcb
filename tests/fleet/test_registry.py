import pytest

from impala.wire.messages import MAX_ACTORS, BadMessage
from tests.fleet.builders import beat, join, make_fleet


@pytest.fixture
def registry():
    registry, _ = make_fleet()
    return registry


def names(host):
    return [actor.name for actor in host.actors]


def test_a_restarted_actor_gets_its_name_back(registry):
    first = join(registry, "1", "box", actors=2)
    second = join(registry, "2", "box")
    assert names(first) == ["box", "box-2"]
    assert names(second) == ["box-3"]

    registry.leave(first, now=0)
    assert names(join(registry, "3", "box", actors=2)) == ["box", "box-2"]
    assert [actor.restarts for actor in registry.actors.values()] == [1, 1, 0]


def test_names_outlast_the_learner_but_cannot_be_taken(registry):
    assert names(join(registry, "2", "box", had=["box-3"])) == ["box-3"]
    assert names(join(registry, "1", "box", actors=2, had=["box", "box-2"])) == ["box", "box-2"]
    assert names(join(registry, "3", "box", had=["box-3", "../x"])) == ["box-4"]


def test_the_records_of_actors_that_left_are_bounded(registry):
    for number in range(20):
        host = join(registry, str(number), f"gone{number}", actors=256)
        registry.leave(host, now=0)
    assert len(registry.actors) == MAX_ACTORS


def test_a_full_learner_takes_no_more(registry):
    for number in range(MAX_ACTORS // 256):
        join(registry, str(number), f"here{number}", actors=256)
    with pytest.raises(BadMessage, match="at most"):
        join(registry, "one more")


def test_steps_played_add_up_over_actors_and_over_connections(registry):
    host = join(registry, "h", actors=2)
    beat(registry, host, steps=1, now=1, played=4)
    beat(registry, host, steps=3, now=2, played=12)
    assert registry.steps_played == 2 * 12

    registry.leave(host, now=3)
    beat(registry, join(registry, "h", actors=2), steps=4, now=4, played=4)
    assert registry.steps_played == 2 * 12 + 2 * 4
