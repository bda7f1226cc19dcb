"""The learner's socket. One thread uses it; any may call `wake`."""

import contextlib
import errno
import hmac
import math
import socket
import time
from collections.abc import Iterator
from typing import NamedTuple

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from impala.errors import UsageError
from impala.wire.address import Address
from impala.wire.keys import derive_keys
from impala.wire.messages import MAX_HEADER_BYTES, BadMessage, Message, decode, encode

_PAUSE = 2.0  # Seconds; far longer than any caller waits in `receive`.
_MESSAGES_A_POLL = 64
_FAREWELL_MS = 1000


class Incoming(NamedTuple):
    peer: bytes | None  # None where there is nobody to answer.
    message: Message | BadMessage
    payload: memoryview = memoryview(b"")


class Server:
    def __init__(self, address: Address, token: str | None, max_payload: int) -> None:
        self.bytes_received = self.bytes_sent = 0
        self._max_payload = max_payload
        self._heard: set[int] = set()  # The open connections that have carried a message, by descriptor.
        self._looked_at, self._woke_at = math.inf, -math.inf
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._context = zmq.Context()
        self._context.linger = 0

        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.router_mandatory = True  # Or it drops what it cannot send, in silence.
        self._socket.rcvhwm = 8
        self._socket.backlog = 1024
        self._socket.tcp_keepalive = 1  # Not ZMTP heartbeats: with a full queue those abort the process.
        self._socket.tcp_keepalive_idle = 30
        # Past this size ZeroMQ drops the connection unread. Below it, the sender can be told why it is refused.
        self._socket.maxmsgsize = 2 * max(max_payload, MAX_HEADER_BYTES)
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._doorman = self._context.socket(zmq.REP)
        self._actor_key = b""
        if token is not None:
            self._demand(token)

        self._poller = zmq.Poller()
        for source in (self._socket, self._monitor, self._doorman, self._alarm):
            self._poller.register(source, zmq.POLLIN)
        try:
            self.address = self._bind(address)
        except UsageError:
            self.close()
            raise

    @property
    def is_waking(self) -> bool:
        """Whether this process has just been continued after a stop, so that what it hears is stale, or yet to come."""
        self._note_pause()
        return self._looked_at < self._woke_at + _PAUSE

    def receive(self, timeout: float) -> Iterator[Incoming]:
        """Wait until something happens, and yield what has arrived."""
        ready = dict(self._poller.poll(int(timeout * 1000)))
        self._note_pause()
        if self._alarm.fileno() in ready:
            self._alarm.recv(4096)
        if self._doorman in ready:
            self._answer_door()
        for _ in range(_MESSAGES_A_POLL):
            if not self._socket.poll(0):
                break
            yield self._read()
        while self._monitor in ready and self._monitor.poll(0):
            descriptor = int(recv_monitor_message(self._monitor)["value"])
            if descriptor not in self._heard:
                why = "a wrong or missing token, an oversized frame, or not an actor"
                yield Incoming(None, BadMessage("connection", f"a connection closed before any message: {why}"))
            self._heard.discard(descriptor)

    def send(self, peer: bytes, message: Message, payload: bytes = b"") -> bool:
        """Return whether the peer is still there to take it. Never blocks."""
        header = encode(message)
        try:
            # Bytes cannot change, so every peer's queue may share the one payload.
            self._socket.send_multipart([peer, header, payload], zmq.NOBLOCK, copy=False)
        except zmq.ZMQError as error:
            if error.errno not in (errno.EHOSTUNREACH, errno.EAGAIN):
                raise
            return False
        self.bytes_sent += len(header) + len(payload)
        return True

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._bell.send(b"!")

    def close(self) -> None:
        self._socket.disable_monitor()
        self._socket.close(linger=_FAREWELL_MS)
        self._context.destroy()
        self._alarm.close()
        self._bell.close()

    def _note_pause(self) -> None:
        if (now := time.monotonic()) > self._looked_at + _PAUSE:
            self._woke_at = now
        self._looked_at = now

    def _demand(self, token: str) -> None:
        """CURVE alone admits any client key; the ZAP handler, and enforcing its domain, make it fail closed."""
        self._actor_key = z85.decode(derive_keys(token, "actor").public)
        self._doorman.bind("inproc://zeromq.zap.01")
        self._socket.curve_server = True
        self._socket.curve_secretkey = derive_keys(token, "learner").secret
        self._socket.zap_domain = b"impala"
        with contextlib.suppress(zmq.ZMQError):  # Only in builds with the draft API; the others always enforce.
            self._socket.set(zmq.ZAP_ENFORCE_DOMAIN, 1)

    def _answer_door(self) -> None:
        version, request, _domain, _address, _identity, mechanism, *keys = self._doorman.recv_multipart()
        admitted = mechanism == b"CURVE" and hmac.compare_digest(b"".join(keys), self._actor_key)
        self._doorman.send_multipart([version, request, b"200" if admitted else b"400", b"", b"", b""])

    def _bind(self, address: Address) -> Address:
        found = address.resolve()
        if not found:
            raise UsageError(f"cannot listen on {address}: unknown host; use 0.0.0.0 for every interface")
        self._socket.ipv6 = found[0].is_ipv6
        try:
            self._socket.bind(f"tcp://{found[0]}")
        except zmq.ZMQError as error:
            in_use = error.errno == errno.EADDRINUSE
            remedy = "stop what listens there, or --listen on another port" if in_use else "check --listen"
            raise UsageError(f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}; {remedy}") from None
        return address._replace(port=int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]))

    def _read(self) -> Incoming:
        peer = self._socket.recv()
        frames, count = [], 0
        while self._socket.rcvmore:
            frame = self._socket.recv(copy=False)
            self.bytes_received += len(frame)
            if (count := count + 1) <= 2:
                frames.append(frame)
        try:
            self._heard.add(int(frames[0].get(zmq.SRCFD)))
            message = decode(frames[0].buffer)
            if count != 2:
                raise BadMessage("malformed", f"a message has 2 frames, not {count}")
            if len(frames[1]) > self._max_payload:
                raise BadMessage("oversized", f"{len(frames[1])} bytes are over the limit of {self._max_payload}")
        except BadMessage as bad:
            return Incoming(peer, bad)
        return Incoming(peer, message, frames[1].buffer)
