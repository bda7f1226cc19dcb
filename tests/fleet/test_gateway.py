"""Which weights the learner has a host wait for, with no sockets."""

import contextlib
import tomllib
from types import SimpleNamespace

import pytest

from impala.build.resolve import resolve
from impala.fleet.gateway import Gateway
from impala.fleet.lag_window import Pace
from impala.wire import messages
from impala.wire.server import Incoming
from tests.fixtures.record import exchange


@pytest.mark.parametrize(("missed", "waits"), [(0, False), (1, False), (2, True), (9, True)])
def test_a_host_that_sat_out_several_versions_waits_for_the_newest(missed, waits):
    config, spec, _ = resolve({"env": "CartPole-v1", "fleet": {"target_lag": 6}})
    sent = []
    server = SimpleNamespace(wake=None, send=lambda _, message, *__: sent.append(message) or True)
    with contextlib.closing(Gateway(server, config, SimpleNamespace(buffer=None, spec=spec), None)) as gateway:
        gateway.publish(20, b"")
        gateway.handle(Incoming(b"peer", messages.Hello(host="h", name="h", actors=1)), now=0)
        gateway.roster.hosts["h"].version = 20 - missed
        pulse = messages.Pulse(ready=True, steps=0, waited=0.0)
        gateway.handle(Incoming(b"peer", messages.Heartbeat(actors=[pulse], load=0.0)), now=0)
        gateway.serve(0, Pace())
    first = next(message for message in sent if isinstance(message, messages.Grant))
    assert first.min_version == 20 if waits else first.min_version <= 20 - missed


def test_weights_go_only_to_hosts_whose_turn_it_is():
    config, spec, _ = resolve({"env": "CartPole-v1"})
    supplied = []
    server = SimpleNamespace(wake=None, send=lambda peer, _, weights=b"": not weights or not supplied.append(peer))
    pulse = messages.Pulse(ready=True, steps=0, waited=0.0)
    with contextlib.closing(Gateway(server, config, SimpleNamespace(buffer=None, spec=spec), None)) as gateway:
        gateway.publish(0, b"weights")
        for name in "abcdef":
            hello, beat = messages.Hello(host=name, name=name, actors=1), messages.Heartbeat(actors=[pulse], load=0.0)
            for message in (hello, messages.Fetch(host=name), beat):
                gateway.handle(Incoming(name.encode(), message), now=0)
        gateway.serve(0, Pace())
    assert sorted(supplied) == [b"a", b"b"]


@pytest.mark.parametrize(
    ("settings", "protocol", "admitted"),
    [
        ({}, 1, True),
        ({"model": {"core": "lstm"}, "optim": {"lstm_segment": 0}}, 1, True),
        ({"model": {"core": "lstm"}, "fleet": {"unroll": 32}}, 1, True),
        ({"model": {"core": "lstm"}}, 1, False),
        ({"model": {"core": "lstm"}}, 2, True),
    ],
)
def test_an_actor_of_an_earlier_release_is_turned_away_only_from_a_run_that_it_cannot_play(
    settings, protocol, admitted
):
    config, spec, _ = resolve(settings)
    sent = []
    server = SimpleNamespace(wake=None, send=lambda _, message: sent.append(message) or True)
    with contextlib.closing(Gateway(server, config, SimpleNamespace(spec=spec), None)) as gateway:
        gateway.publish(0, b"")
        gateway.handle(Incoming(b"peer", messages.Hello(protocol=protocol, host="h", name="h", actors=1)), now=0)
    if not admitted:
        assert sent[0].remedy == "leave" and "upgrade" in sent[0].text
    elif protocol == 1:
        known = tomllib.loads(messages.decode(exchange(1)[1][1]).config)
        assert keys(tomllib.loads(sent[0].config)) <= keys(known)
    else:
        assert tomllib.loads(sent[0].config)["optim"]["lstm_segment"] == 32


def keys(config):
    return {*config} | {(name, key) for name, table in config.items() if isinstance(table, dict) for key in table}


def test_late_words_of_a_host_that_was_given_up_are_no_fault_and_a_strangers_are():
    config, spec, _ = resolve({"env": "CartPole-v1"})
    sent = []
    server = SimpleNamespace(wake=None, is_waking=False, send=lambda _, message: sent.append(message) or True)
    with contextlib.closing(Gateway(server, config, SimpleNamespace(spec=spec), None)) as gateway:
        gateway.publish(0, b"")
        gateway.handle(Incoming(b"peer", messages.Hello(host="h", name="h", actors=1)), now=0)
        gateway.expire(now=100)
        for peer, faults in ((b"peer", 0), (b"stranger", 1)):
            gateway.handle(Incoming(peer, messages.Heartbeat(actors=[], load=0.0)), now=100)
            assert (sent[-1].remedy, gateway.peers.refused.total()) == ("rejoin", faults)
