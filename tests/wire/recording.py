"""A recording of one host's exchange with a learner, which pins what the present protocol means.

After raising `PROTOCOL`, delete the old recording and run `python -m tests.wire.recording`.
"""

import tempfile
import threading
import time
from pathlib import Path

import msgpack
import torch

from impala.actor.factory import make_actor
from impala.launch.learner import serve
from impala.launch.session import Request
from impala.spec import EnvSpec
from impala.wire import messages
from impala.wire.address import Address
from impala.wire.client import Link
from impala.wire.welcome import config_from_welcome

PATH = Path(__file__).parents[1] / f"fixtures/protocol-{messages.PROTOCOL}.msgpack"
SETTINGS = {
    "env": "CartPole-v1",
    "frames": 1,
    "max_time": 60,
    "model": {"separate_value": False, "core": "lstm", "core_size": 4, "width": 16, "precision": "fp32"},
    "optim": {"lstm_segment": 8},
    "fleet": {"envs": 2, "batch": 2, "unroll": 32, "target_lag": 1, "weights": "bf16"},
}


def read_exchange():
    """List who sent each message, its header and its payload."""
    return msgpack.unpackb(PATH.read_bytes())


def run_learner(folder, host):
    """Train for one update on loopback, while `host` is called on a thread with the learner's address."""
    threads = []

    def start_host(address):
        threads.append(threading.Thread(target=host, args=[address]))
        threads[0].start()

    summary = serve(Request(SETTINGS, folder, "cpu", time.monotonic()), Address("127.0.0.1", 0), None, start_host)
    threads[0].join()
    return summary


class RecordingHost:
    def __init__(self):
        self.exchange = []

    def play(self, address):
        self.link = Link(address, None)
        self.send(messages.Hello(host="recorded", name="box", actors=1))
        welcome, _ = self.expect(messages.Welcome)
        parts = make_actor(config_from_welcome(welcome), EnvSpec.model_validate_json(welcome.spec), welcome.seed)

        self.send(messages.Fetch(host="recorded"))
        self.send(messages.Heartbeat(actors=[messages.Pulse(ready=True, steps=0, waited=0.0)], load=0.5))
        _, weights = self.expect(messages.Weights)
        grant, _ = self.expect(messages.Grant)
        parts.load_weights(weights)
        list(parts.actor.play())

        delivery = messages.Delivery(actor=0, ticket=grant.ticket, version=0.0, signature=parts.codec.signature)
        self.send(delivery, parts.encode_unroll())
        self.link.close(linger=1)

    def send(self, message, payload=b""):
        self.exchange.append(["host", messages.encode(message), payload])
        self.link.send(message, payload)

    def expect(self, kind):
        while True:
            for _, header, payload in self.exchange:
                message = messages.decode(header)
                if isinstance(message, kind):
                    return message, payload
            self.link.wait([], 0.1)
            for message, payload in self.link.receive():
                self.exchange.append(["learner", messages.encode(message), payload])


if __name__ == "__main__" and not PATH.exists():
    torch.set_num_threads(1)
    recorder = RecordingHost()
    with tempfile.TemporaryDirectory() as scratch:
        run_learner(Path(scratch), recorder.play)
    PATH.write_bytes(msgpack.packb(recorder.exchange))
