"""Light stand-ins for actors: they speak the real protocol, and answer each grant with a recorded unroll.

They run in a process of their own, so that none of their work is counted as the learner's.
"""

import argparse
import heapq
import itertools
import os
import selectors
import sys
import time
from collections import deque
from pathlib import Path

import msgpack
import zmq

from impala.actor.relay import heartbeat_interval
from impala.system.processes import TOKEN_VARIABLE
from impala.wire import messages as wire
from impala.wire.keys import derive_keys


class Host:
    """Like `impala actor`, it has two connections, fetches each version once, and holds grants that need a newer."""

    def __init__(self, swarm: "Swarm", name: str, actors: int) -> None:
        self.id = name
        self.control = swarm.connect(self)
        self.download = swarm.connect(self)
        self.version = -1
        self.steps = [0] * actors
        self.free_at = [0.0] * actors
        self.held: deque[wire.Grant] = deque()
        self._swarm = swarm
        swarm.send(self.control, wire.Hello(host=name, name=name, actors=actors))

    def handle(self, message: wire.Message) -> None:
        match message:
            case wire.Welcome():
                self.timeout = message.timeout
                self._swarm.send(self.download, wire.Fetch(host=self.id))
                self.beat()
            case wire.Redirect():
                self.control = self._swarm.connect(self, message.port)
                self.download = self._swarm.connect(self, message.port)
                self._swarm.send(self.control, wire.Hello(host=self.id, name=self.id, actors=len(self.steps)))
            case wire.Weights():
                self.version = message.version
                self._swarm.send(self.download, wire.Fetch(host=self.id))
            case wire.Grant():
                self.held.append(message)
            case wire.Refusal():
                sys.exit(f"the learner refused {self.id}: {message.text}")
        while self.held and self.held[0].min_version <= self.version:
            grant = self.held.popleft()
            self.free_at[grant.actor] = max(time.monotonic(), self.free_at[grant.actor]) + self._swarm.seconds
            self._swarm.at(self.free_at[grant.actor], self.deliver, grant, self.version)

    def deliver(self, grant: wire.Grant, began_with: int) -> None:
        self.steps[grant.actor] += 1
        version = (began_with + self.version) / 2  # A real actor takes up weights at any step.
        delivery = wire.Delivery(
            actor=grant.actor, ticket=grant.ticket, version=version, signature=self._swarm.signature
        )
        self._swarm.send(self.control, delivery, next(self._swarm.payloads))

    def beat(self) -> None:
        pulses = [wire.Pulse(ready=True, steps=steps, waited=0.0) for steps in self.steps]
        self._swarm.send(self.control, wire.Heartbeat(actors=pulses, load=0.0))
        has_work = bool(self.held) or max(self.free_at) > time.monotonic()
        self._swarm.at(time.monotonic() + heartbeat_interval(self.timeout, has_work), self.beat)


class Swarm:
    def __init__(self, address: str, recording: Path, seconds: float) -> None:
        """`seconds` is how long an actor takes over an unroll."""
        self.seconds = seconds
        self.signature, payloads = msgpack.unpackb(recording.read_bytes())
        self.payloads = itertools.cycle(payloads)
        self._address = address
        self._keys = {role: derive_keys(os.environ[TOKEN_VARIABLE], role) for role in ("actor", "learner")}
        self._context = zmq.Context()
        self._context.max_sockets = 16384
        self._selector = selectors.DefaultSelector()
        self._to_read: set[zmq.Socket] = (
            set()
        )  # Sockets to read. ZeroMQ signals only edges, and a send may swallow one.
        self._hosts: dict[zmq.Socket, Host] = {}
        self._due: list[tuple] = []
        self._order = itertools.count()

    def connect(self, host: Host, port: int = 0) -> zmq.Socket:
        channel = self._context.socket(zmq.DEALER)
        channel.curve_publickey, channel.curve_secretkey = self._keys["actor"]
        channel.curve_serverkey = self._keys["learner"].public
        channel.connect(f"tcp://127.0.0.1:{port}" if port else f"tcp://{self._address}")
        self._selector.register(channel.FD, selectors.EVENT_READ, channel)
        self._hosts[channel] = host
        return channel

    def send(self, channel: zmq.Socket, message: wire.Message, payload: bytes = b"") -> None:
        channel.send_multipart([wire.encode(message), payload], copy=False)
        self._to_read.add(channel)

    def at(self, when: float, *call: object) -> None:
        heapq.heappush(self._due, (when, next(self._order), *call))

    def run(self) -> None:
        while True:
            self._to_read.update(key.data for key, _ in self._selector.select(self._seconds_to_wait()))
            while self._due and self._due[0][0] <= time.monotonic():
                _, _, function, *arguments = heapq.heappop(self._due)
                function(*arguments)
            while self._to_read:
                channel = self._to_read.pop()
                while channel.EVENTS & zmq.POLLIN:
                    header, _ = channel.recv_multipart(copy=False)
                    self._hosts[channel].handle(wire.decode(header.buffer))

    def _seconds_to_wait(self) -> float:
        if self._to_read:
            return 0
        if self._due:
            return self._due[0][0] - time.monotonic()
        return 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connect", required=True, metavar="HOST:PORT")
    parser.add_argument("--recording", type=Path, required=True)
    parser.add_argument("--hosts", type=int, required=True)
    parser.add_argument("--actors", type=int, required=True, help="for each host")
    parser.add_argument("--unroll-seconds", type=float, required=True)
    options = parser.parse_args()
    swarm = Swarm(options.connect, options.recording, options.unroll_seconds)
    for number in range(options.hosts):
        Host(swarm, f"host{number}", options.actors)
    swarm.run()


if __name__ == "__main__":
    main()
