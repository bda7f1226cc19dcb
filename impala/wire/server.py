"""The learner's socket. One thread uses it, and any thread may call `wake`."""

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

_PAUSE_SECONDS = 2.0  # A longer gap between polls means that the process was stopped. No caller waits nearly as long.
_MESSAGES_PER_POLL = 64
_GOODBYE_LINGER_MS = 1000
_SILENT_CONNECTION = (
    "a connection closed before any message: a wrong or missing token, an oversized frame, or not an actor. "
    "An actor of an older release does not find the token by itself; upgrade it"
)


class Incoming(NamedTuple):
    peer: bytes | None  # It is None if there is nobody to answer.
    message: Message | BadMessage
    payload: memoryview = memoryview(b"")


class Server:
    """Listens for hosts. With a token, it encrypts every connection, and admits only hosts that have the token."""

    def __init__(self, address: Address, token: str | None, max_payload: int) -> None:
        self.bytes_received = 0
        self.bytes_sent = 0
        self.is_encrypted = token is not None
        self._max_payload = max_payload
        self._heard: set[int] = set()  # The open connections that have carried a message, by descriptor.
        self._polled_at = math.inf
        self._woke_at = -math.inf
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)

        self._context = zmq.Context()
        self._context.linger = 0
        self._socket = self._make_socket()
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._authenticator = self._context.socket(zmq.REP)
        self._actor_key = b""
        if token is not None:
            self._require_token(token)

        self._poller = zmq.Poller()
        for source in (self._socket, self._monitor, self._authenticator, self._wake_reader):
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
        return self._polled_at < self._woke_at + _PAUSE_SECONDS

    def receive(self, timeout: float) -> Iterator[Incoming]:
        """Wait up to `timeout` seconds until something happens, and yield what has arrived."""
        ready = dict(self._poller.poll(int(timeout * 1000)))
        self._note_pause()
        if self._wake_reader.fileno() in ready:
            self._wake_reader.recv(4096)
        if self._authenticator in ready:
            self._authenticate()
        for _ in range(_MESSAGES_PER_POLL):
            if not self._socket.poll(0):
                break
            yield self._read()
        if self._monitor in ready:
            yield from self._silent_disconnections()

    def send(self, peer: bytes, message: Message, payload: bytes = b"") -> bool:
        """Return whether the peer is still there to take the message. It never blocks."""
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
        """End the wait in `receive`."""
        with contextlib.suppress(BlockingIOError):
            self._wake_writer.send(b"!")

    def close(self) -> None:
        self._socket.disable_monitor()
        self._socket.close(linger=_GOODBYE_LINGER_MS)
        self._context.destroy()
        self._wake_reader.close()
        self._wake_writer.close()

    def _make_socket(self) -> "zmq.Socket[bytes]":
        router = self._context.socket(zmq.ROUTER)
        router.router_mandatory = True  # Otherwise it silently drops what it cannot send.
        router.rcvhwm = 8
        router.backlog = 1024
        router.tcp_keepalive = 1  # ZMTP's own heartbeats would abort the process when a queue is full.
        router.tcp_keepalive_idle = 30
        # Past this size ZeroMQ drops the connection unread. Below it, the sender can be told why it is refused.
        router.maxmsgsize = 2 * max(self._max_payload, MAX_HEADER_BYTES)
        return router

    def _require_token(self, token: str) -> None:
        """CURVE alone admits any client key. A ZAP handler, with its domain enforced, admits only the actors' key."""
        self._actor_key = z85.decode(derive_keys(token, "actor").public)
        self._authenticator.bind("inproc://zeromq.zap.01")
        self._socket.curve_server = True
        self._socket.curve_secretkey = derive_keys(token, "learner").secret
        self._socket.zap_domain = b"impala"
        with contextlib.suppress(zmq.ZMQError):  # Only builds with the draft API have it. The others always enforce.
            self._socket.set(zmq.ZAP_ENFORCE_DOMAIN, 1)

    def _authenticate(self) -> None:
        """Answer one ZAP request."""
        version, request, _domain, _address, _identity, mechanism, *keys = self._authenticator.recv_multipart()
        is_admitted = mechanism == b"CURVE" and hmac.compare_digest(b"".join(keys), self._actor_key)
        status = b"200" if is_admitted else b"400"
        self._authenticator.send_multipart([version, request, status, b"", b"", b""])

    def _bind(self, address: Address) -> Address:
        """Return the address with the port that was bound, which differs if 0 was asked for."""
        found = address.resolve()
        if not found:
            raise UsageError(f"cannot listen on {address}: unknown host; use 0.0.0.0 for every interface")
        self._socket.ipv6 = found[0].is_ipv6
        try:
            self._socket.bind(f"tcp://{found[0]}")
        except zmq.ZMQError as error:
            is_in_use = error.errno == errno.EADDRINUSE
            remedy = "stop what listens there, or --listen on another port" if is_in_use else "check --listen"
            raise UsageError(f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}; {remedy}") from None
        endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        return address._replace(port=int(endpoint.rpartition(":")[2]))

    def _note_pause(self) -> None:
        now = time.monotonic()
        if now > self._polled_at + _PAUSE_SECONDS:
            self._woke_at = now
        self._polled_at = now

    def _read(self) -> Incoming:
        peer = self._socket.recv()
        frames = []
        count = 0
        while self._socket.rcvmore:
            frame = self._socket.recv(copy=False)
            self.bytes_received += len(frame)
            count += 1
            if count <= 2:  # ZeroMQ does not limit how many frames a message has, so the rest are not kept.
                frames.append(frame)

        self._heard.add(int(frames[0].get(zmq.SRCFD)))
        try:
            message = decode(frames[0].buffer)
            if count != 2:
                raise BadMessage("malformed", f"a message has 2 frames, not {count}")
            if len(frames[1]) > self._max_payload:
                raise BadMessage("oversized", f"{len(frames[1])} bytes are over the limit of {self._max_payload}")
        except BadMessage as bad:
            return Incoming(peer, bad)
        return Incoming(peer, message, frames[1].buffer)

    def _silent_disconnections(self) -> Iterator[Incoming]:
        while self._monitor.poll(0):
            descriptor = int(recv_monitor_message(self._monitor)["value"])
            if descriptor not in self._heard:
                yield Incoming(None, BadMessage("connection", _SILENT_CONNECTION))
            self._heard.discard(descriptor)
