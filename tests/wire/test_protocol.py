"""Both sides still speak the protocol as it was recorded. If one of these fails, raise `PROTOCOL`."""

import torch
import zmq

from impala.actor.factory import make_actor
from impala.spec import EnvSpec
from impala.wire import messages
from impala.wire.welcome import config_from_welcome
from tests.wire.recording import read_exchange, run_learner


def test_an_actor_can_play_for_the_recorded_learner():
    recorded = {}
    for _, header, payload in read_exchange():
        message = messages.decode(header)
        recorded[message.kind] = (message, payload)
    welcome, _ = recorded["welcome"]
    _, weights = recorded["weights"]
    delivery, payload = recorded["delivery"]

    parts = make_actor(config_from_welcome(welcome), EnvSpec.model_validate_json(welcome.spec), seed=1)
    parts.load_weights(weights)
    unroll = parts.codec.decode(delivery.signature, payload)
    logits, _ = parts.agent.policy_logits(unroll)
    torch.testing.assert_close(logits, unroll.logits, atol=1e-6, rtol=1e-4)


def test_a_learner_trains_on_what_the_recorded_actor_sent(tmp_path):
    heard = []

    def replay(address):
        with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.linger = 5000
            dealer.rcvtimeo = 30_000
            dealer.connect(f"tcp://{address}")
            for side, header, payload in read_exchange():
                if side == "host":
                    dealer.send_multipart([header, payload])
                else:
                    heard.append(messages.decode(dealer.recv_multipart()[0]).kind)

    assert run_learner(tmp_path, replay)["updates"] == 1
    assert sorted(heard) == ["ack", "grant", "weights", "welcome"]
