"""Which rank a new host plays for."""

import pytest

from impala.distributed.balancer import Balancer
from impala.wire.messages import Hello, Redirect


@pytest.fixture
def balancer():
    """Three ranks. Ranks 1 and 2 listen on the ports of those numbers."""
    balancer = Balancer()
    balancer.set_addresses([Redirect(host="", port=1), Redirect(host="b", port=2)])
    return balancer


def rank_for(balancer, host, actors=1, now=0.0):
    redirect = balancer.direct(Hello(host=host, name="box", actors=actors), own_actors=2, now=now)
    return redirect.port if redirect else 0


def test_hosts_go_to_the_rank_with_the_fewest_actors_counting_those_on_their_way(balancer):
    assert rank_for(balancer, "a", actors=4) == 1
    assert rank_for(balancer, "b") == 2
    assert rank_for(balancer, "c") == 2
    assert rank_for(balancer, "d") == 0


def test_a_host_that_could_not_reach_its_rank_stays_and_no_longer_counts_there(balancer, caplog):
    assert rank_for(balancer, "a", actors=4) == 1
    balancer.note_actors([2, 0, 2])

    assert rank_for(balancer, "a", now=9) == 0
    assert "box could not stay with the learner on port 1" in caplog.text
    assert rank_for(balancer, "b", now=9) == 1
    assert rank_for(balancer, "a", now=100) == 1
