"""The learner's side of the protocol, with no sockets."""

import threading

import pytest

from impala.build.factories import make_loader
from impala.errors import RunError, UsageError
from impala.fleet.gateway import Gateway
from impala.fleet.lag_window import Pace
from impala.learner.timing import StageTimer
from impala.wire import messages
from impala.wire.server import Incoming
from tests.builders import Rig, played

READY = messages.Heartbeat(actors=[messages.Pulse(ready=True, steps=0, waited=0.0)], load=0.0)


class FakeServer:
    is_encrypted = True
    is_waking = False

    def __init__(self):
        self.sent = []
        self.woken = threading.Semaphore(0)

    def send(self, peer, message, payload=b""):
        self.sent.append((peer.decode(), message))
        return True

    def wake(self):
        self.woken.release()


class Learner:
    """A gateway, and what it has sent. Each host has one actor, and its name is also its id and its peer."""

    def __init__(self, rig, target_lag):
        fleet = rig.config.fleet.model_copy(update={"target_lag": target_lag})
        config = rig.config.model_copy(update={"fleet": fleet})
        loader = make_loader(config, rig.agent, rig.device, StageTimer())
        self.signature = rig.codec.signature
        self.server = FakeServer()
        self.arrivals = []
        self.gateway = Gateway(self.server, config, loader, self.arrivals.append)
        self.gateway.publish(0, b"weights")

    def hear(self, host, message, payload=b"", now=0):
        self.gateway.handle(Incoming(host.encode(), message, memoryview(payload)), now)

    def serve(self):
        self.gateway.serve(0, Pace())

    def join(self, host):
        self.hear(host, messages.Hello(host=host, name=host, actors=1))
        self.hear(host, messages.Fetch(host=host))
        self.hear(host, READY)

    def sent(self, kind):
        return [message for _, message in self.server.sent if isinstance(message, kind)]

    def deliver(self, host, payload):
        """Deliver on the newest grant, and wait until the learner has dealt with it."""
        ticket = self.sent(messages.Grant)[-1].ticket
        self.hear(host, messages.Delivery(actor=0, ticket=ticket, version=0.0, signature=self.signature), payload)
        self.serve()
        assert self.server.woken.acquire(timeout=30)
        self.serve()


@pytest.fixture(scope="module")
def rig():
    return Rig("CartPole-v1", fleet={"unroll": 8})


@pytest.fixture
def start(rig):
    started = []

    def start(target_lag=None):
        started.append(Learner(rig, target_lag))
        return started[-1]

    yield start
    for learner in started:
        learner.gateway.close()


@pytest.mark.parametrize(("missed", "waits"), [(0, False), (1, False), (2, True), (9, True)])
def test_a_host_that_sat_out_several_versions_waits_for_the_newest(rig, start, missed, waits):
    learner = start(target_lag=1)
    learner.gateway.publish(20 - missed, b"weights")
    learner.join("h")
    learner.serve()
    learner.deliver("h", rig.codec.encode(played(rig.actor)))

    learner.gateway.publish(20, b"weights")
    learner.gateway.release([entry.slot for entry in learner.arrivals[0].entries])
    learner.serve()
    _, second = learner.sent(messages.Grant)
    if waits:
        assert second.min_version == 20
    else:
        assert second.min_version <= 20 - missed


def test_weights_go_only_to_hosts_whose_turn_it_is(start):
    learner = start()
    for host in "abcdef":
        learner.join(host)
    learner.serve()
    supplied = [host for host, message in learner.server.sent if isinstance(message, messages.Weights)]
    assert sorted(supplied) == ["a", "b"]


def test_late_messages_of_a_host_that_was_given_up_are_no_fault_and_a_strangers_are(start):
    learner = start()
    learner.join("late")
    learner.gateway.expire(now=100)
    for host, faults in (("late", 0), ("stranger", 1)):
        learner.hear(host, READY, now=100)
        assert learner.sent(messages.Refusal)[-1].remedy == "rejoin"
        assert learner.gateway.connections.refused.total() == faults


def test_bad_unrolls_in_a_row_restart_an_actor_and_then_stop_it(rig, start):
    learner = start(target_lag=1)
    learner.join("h")
    learner.serve()
    for _ in range(4):
        learner.deliver("h", b"junk")
    learner.deliver("h", rig.codec.encode(played(rig.actor)))
    learner.gateway.release([entry.slot for entry in learner.arrivals[0].entries])
    learner.serve()

    for _ in range(20):
        learner.deliver("h", b"junk")
    orders = learner.sent(messages.Failure)
    assert [order.verdict for order in orders] == ["restarting", "restarting", "restarting", "crashed"]
    assert orders[-1].text.startswith("20 unrolls in a row were refused")
    assert learner.gateway.connections.refused == {"malformed": 24}
    assert learner.gateway.credits.untrained == 0


def test_the_run_fails_only_when_its_last_actor_has_crashed(start):
    learner = start()
    learner.join("a")
    learner.join("b")
    crash = messages.Failure(actor=0, text="Traceback\nKeyError: 3", verdict="crashed")
    learner.hear("a", crash)
    with pytest.raises(RunError, match="the last, b, with: KeyError: 3"):
        learner.hear("b", crash)


def test_an_unfit_actor_is_counted_and_an_unsupported_env_ends_the_run(start):
    learner = start()
    learner.join("a")
    learner.hear("a", messages.Failure(actor=0, text="it has other actions", verdict="unfit"))
    assert learner.gateway.connections.refused == {"unfit": 1}

    learner.join("b")
    learner.join("c")
    with pytest.raises(UsageError, match="a mask appeared"):
        learner.hear("b", messages.Failure(actor=0, text="a mask appeared", verdict="unsupported"))
