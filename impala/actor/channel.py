"""How a host and its actors talk: messages over a socket pair, and weights in memory that all of them share."""

import mmap
import os
import socket
import tempfile
import time
from collections.abc import Iterator

import msgpack

from impala.wire.messages import MAX_ACTORS_A_HOST, MAX_PAYLOAD_BYTES, Message, decode, encode

# The shared memory opens with these 64-bit counters, and the weights follow them.
_SERIAL = 0
_VERSION = 1
_SIZE = 2
_IS_OVER = 3
_STEPS = 4  # From here, one for each actor: its batched steps, or _CLOSING.
_PLAYED = _STEPS + MAX_ACTORS_A_HOST  # From here, one for each actor: the steps of its envs.
_COUNTERS_BYTES = 8 * (_PLAYED + MAX_ACTORS_A_HOST)
_CLOSING = -1


class Pipe:
    """Messages over one end of a socket pair."""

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
    """The newest weights, which the host writes, and step counters, which each actor writes.

    There is no lock, because a frozen process could hold one for ever. Instead the serial number is odd during a
    write, and a reader that sees it change discards what it read.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        """The host gives no descriptor, and passes the one that it gets to its actors."""
        if descriptor is None:
            descriptor = _anonymous_file()
            os.ftruncate(descriptor, _COUNTERS_BYTES)
        self.descriptor = descriptor
        self._counters = memoryview(mmap.mmap(descriptor, _COUNTERS_BYTES)).cast("q")
        self._last_serial = 0

    def write(self, version: int, weights: bytes) -> None:
        self._counters[_SERIAL] += 1
        os.pwrite(self.descriptor, weights, _COUNTERS_BYTES)
        self._counters[_VERSION] = version
        self._counters[_SIZE] = len(weights)
        self._counters[_SERIAL] += 1

    def read_if_new(self) -> tuple[int, bytes] | None:
        """Return the version and the weights if they have changed since the last call. It waits out any write."""
        while True:
            serial = self._counters[_SERIAL]
            if serial == self._last_serial:
                return None
            if serial % 2:
                time.sleep(0.0002)
                continue
            version = self._counters[_VERSION]
            weights = os.pread(self.descriptor, self._counters[_SIZE], _COUNTERS_BYTES)
            if self._counters[_SERIAL] == serial:
                self._last_serial = serial
                return version, weights

    @property
    def is_over(self) -> bool:
        return bool(self._counters[_IS_OVER])

    def end(self) -> None:
        """Have every actor stop at its next step."""
        self._counters[_IS_OVER] = 1

    def note_closing(self, actor: int) -> None:
        self._counters[_STEPS + actor] = _CLOSING

    def is_closing(self, actor: int) -> bool:
        """Say whether an actor has stopped playing, and is closing its envs."""
        return self._counters[_STEPS + actor] == _CLOSING

    def count_step(self, actor: int, played: int) -> None:
        """Count a batched step, in which `played` envs took a step."""
        self._counters[_STEPS + actor] += 1
        self._counters[_PLAYED + actor] += played

    def steps(self, actor: int) -> int:
        return max(0, self._counters[_STEPS + actor])

    def played(self, actor: int) -> int:
        return self._counters[_PLAYED + actor]


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):  # Unlike /dev/shm, this is not limited to 64 MB in a container.
        return os.memfd_create("impala-weights")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
