"""How a host and its actors talk: messages over a socket pair, and weights in memory that all of them share."""

import mmap
import os
import socket
import tempfile
import time
from collections.abc import Iterator

import msgpack

from impala.wire.messages import MAX_ACTORS_A_HOST, MAX_PAYLOAD_BYTES, Message, decode, encode

_SERIAL, _VERSION, _SIZE, _OVER, _STEPS = range(5)
_COUNTERS_BYTES = 8 * (_STEPS + MAX_ACTORS_A_HOST)


class Pipe:
    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._unpacker = msgpack.Unpacker(max_buffer_size=MAX_PAYLOAD_BYTES)

    def send(self, message: Message, payload: bytes = b"") -> None:
        self.socket.sendall(msgpack.packb([encode(message), payload]))

    def receive(self) -> Iterator[tuple[Message, bytes]]:
        """Yield messages until the other side closes or, on a socket that does not block, has no more for now."""
        while True:
            for header, payload in self._unpacker:
                yield decode(header), payload
            try:
                data = self.socket.recv(2**18)
            except (BlockingIOError, ConnectionError):
                return
            if not data:
                return
            self._unpacker.feed(data)


class SharedWeights:
    """The newest weights, and a step counter for each actor.

    It has no lock that a frozen process could hold. The serial number is odd during a write, and a reader that sees
    it change discards what it read.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            descriptor = _anonymous_file()
            os.ftruncate(descriptor, _COUNTERS_BYTES)
        self.descriptor = descriptor
        self._counters = memoryview(mmap.mmap(descriptor, _COUNTERS_BYTES)).cast("q")
        self._seen = 0

    def post(self, version: int, weights: bytes) -> None:
        self._counters[_SERIAL] += 1
        os.pwrite(self.descriptor, weights, _COUNTERS_BYTES)
        self._counters[_VERSION], self._counters[_SIZE] = version, len(weights)
        self._counters[_SERIAL] += 1

    def news(self) -> tuple[int, bytes] | None:
        """Return the version and the weights if they have changed since the last call, waiting out any write."""
        while (serial := self._counters[_SERIAL]) != self._seen:
            if serial % 2:
                time.sleep(0.0002)
                continue
            version = self._counters[_VERSION]
            weights = os.pread(self.descriptor, self._counters[_SIZE], _COUNTERS_BYTES)
            if self._counters[_SERIAL] == serial:
                self._seen = serial
                return version, weights
        return None

    @property
    def is_over(self) -> bool:
        return bool(self._counters[_OVER])

    def end(self) -> None:
        """Have every actor stop at its next step."""
        self._counters[_OVER] = 1

    def note_closing(self, actor: int) -> None:
        self._counters[_STEPS + actor] = -1

    def is_closing(self, actor: int) -> bool:
        return self._counters[_STEPS + actor] < 0

    def count_step(self, actor: int) -> None:
        self._counters[_STEPS + actor] += 1

    def steps(self, actor: int) -> int:
        return max(0, self._counters[_STEPS + actor])


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):  # Unlike /dev/shm, it is not held to 64 MB in a container.
        return os.memfd_create("impala-weights")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
