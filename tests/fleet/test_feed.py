"""The fleet's feed on a real socket, with a host whose messages the test writes."""

import contextlib

import pytest
import torch

from impala.build.factories import make_fleet_feed, make_server
from impala.errors import Diverged
from impala.learner.timing import StageTimer
from impala.wire import messages
from impala.wire.address import Address
from tests.builders import Rig, played
from tests.end_to_end.harness import TOKEN, Puppet, until


@pytest.fixture
def rig():
    return Rig("CartPole-v1", fleet={"unroll": 8, "target_lag": 1, "timeout": 60})


@pytest.fixture
def server(rig):
    with contextlib.closing(make_server(Address("127.0.0.1", 0), TOKEN, rig.config, rig.agent)) as server:
        yield server


@pytest.fixture
def feed(rig, server):
    feed = make_fleet_feed(server, rig.config, rig.agent, rig.device, StageTimer(), first_version=40)
    yield feed
    feed.close(run_is_over=False)


def test_versions_go_on_from_the_first_and_weights_that_have_diverged_are_not_sent(rig, server, feed):
    def deliver(grant):
        delivery = messages.Delivery(actor=0, ticket=grant.ticket, version=40.0, signature=rig.codec.signature)
        puppet.link.send(delivery, rig.codec.encode(played(rig.actor)))
        return until(feed.take)

    def fetch_version():
        puppet.link.send(messages.Fetch(host=puppet.id))
        weights, _ = puppet.expect(messages.Weights)
        return weights.version

    feed.publish(rig.learner.weights())
    puppet = Puppet(str(server.address))
    with contextlib.closing(puppet.link):
        puppet.expect(messages.Welcome)
        grant = puppet.ask_for_work()
        assert fetch_version() == 40
        batch = deliver(grant)
        assert (batch.lag, batch.actors, batch.stats[0].actor) == (0, 1, "puppet")

        bias = rig.agent.policy.linear.bias.data
        bias.fill_(torch.nan)
        feed.publish(rig.learner.weights())
        puppet.link.send(messages.Fetch(host=puppet.id))
        grant, _ = puppet.expect(messages.Grant)  # The batch was released all the same.
        assert deliver(grant).lag == 1

        bias.zero_()
        feed.publish(rig.learner.weights())
        assert fetch_version() == 42


def test_first_weights_that_have_diverged_are_an_error_because_actors_would_have_none(rig, feed):
    rig.agent.policy.linear.bias.data.fill_(torch.nan)
    with pytest.raises(Diverged):
        feed.publish(rig.learner.weights())
