"""Light stand-ins for actors: they speak the real protocol, and answer each grant with a recorded unroll.

`learner.py` starts this as a process of its own, so that none of its work is counted as the learner's.
"""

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

from impala.actor.host import heartbeat_interval
from impala.wire import messages as wire
from impala.wire.keys import TOKEN_VARIABLE, derive_keys


class Host:
    """Like `impala actor`, it has two connections, fetches each version once, and holds grants that need a newer."""

    def __init__(self, swarm: "Swarm", name: str, actors: int) -> None:
        self.id = name
        self.control, self.download = swarm.connect(self), swarm.connect(self)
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
                self.control, self.download = (self._swarm.connect(self, message.port) for _ in range(2))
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
        self._stirred: set[zmq.Socket] = set()  # ZeroMQ signals only edges, and a send may swallow one.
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
        self._stirred.add(channel)

    def at(self, when: float, *call: object) -> None:
        heapq.heappush(self._due, (when, next(self._order), *call))

    def run(self) -> None:
        while True:
            wait = 0 if self._stirred else self._due[0][0] - time.monotonic() if self._due else 1
            self._stirred.update(key.data for key, _ in self._selector.select(wait))
            while self._due and self._due[0][0] <= time.monotonic():
                _, _, function, *arguments = heapq.heappop(self._due)
                function(*arguments)
            while self._stirred:
                channel = self._stirred.pop()
                while channel.EVENTS & zmq.POLLIN:
                    self._hosts[channel].handle(wire.decode(channel.recv_multipart(copy=False)[0].buffer))


if __name__ == "__main__":
    address, recording, hosts, actors, seconds = sys.argv[1:]
    swarm = Swarm(address, Path(recording), float(seconds))
    for number in range(int(hosts)):
        Host(swarm, f"host{number}", int(actors))
    swarm.run()
