"""A host's link to the learner: two connections to the one port, so that a grant never queues behind weights."""

import socket
from collections.abc import Iterable, Iterator
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from impala.wire.address import Address
from impala.wire.keys import derive_keys
from impala.wire.messages import MAX_PAYLOAD_BYTES, BadMessage, Fetch, Message, decode, encode

_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_ZMTP_SIGNATURE = b"\xff"


class LinkLost(Exception):
    """The link is of no more use; make a new one. `rejected` means that a learner is there, and refused the keys."""

    def __init__(self, why: str, rejected: bool = False) -> None:
        super().__init__(why)
        self.rejected = rejected


class Link:
    """One attempt at a connection. It never reconnects, so nothing queued for one learner reaches the next."""

    def __init__(self, address: Address, token: str | None) -> None:
        self._address = address
        self._greeted = False
        self._context = zmq.Context()
        self._context.linger = 0
        self._monitors: list[zmq.Socket[bytes]] = []
        self._control, self._download = self._connect(token), self._connect(token)

    def send(self, message: Message, payload: bytes = b"") -> None:
        try:
            channel = self._download if isinstance(message, Fetch) else self._control
            channel.send_multipart([encode(message), payload], zmq.NOBLOCK)
        except zmq.Again:
            raise LinkLost("the learner has stopped reading") from None

    def wait(self, others: Iterable[int], timeout: float) -> None:
        """Return once the link or one of the other descriptors has something to read."""
        sources: list[Any] = [self._control, self._download, *self._monitors, *others]
        zmq.zmq_poll([(source, zmq.POLLIN) for source in sources], int(timeout * 1000))

    def receive(self) -> Iterator[tuple[Message, bytes]]:
        """Yield what has arrived, and only then report a broken connection: the last words may be a goodbye."""
        events = [recv_monitor_message(monitor)["event"] for monitor in self._monitors if monitor.poll(0)]
        for channel in (self._download, self._control):
            while channel.poll(0):
                header, *payload = channel.recv_multipart()
                self._greeted = True
                try:
                    message = decode(header)
                except BadMessage as bad:
                    raise LinkLost(f"it sent a bad message ({bad})") from None
                yield message, b"".join(payload)
        if any(event & (_HANDSHAKE_FAILED | zmq.EVENT_DISCONNECTED) for event in events):
            if self._greeted:
                raise LinkLost("the connection closed")
            if self._speaks_zeromq():
                raise LinkLost("it refused the connection", rejected=True)
            raise LinkLost("something accepts the connection but is not a learner; check the port and any tunnel")
        if events:
            raise LinkLost("nothing listens there; check that the learner runs, its --listen, and any firewall")

    def close(self, linger: float = 0) -> None:
        for channel in (self._control, self._download):
            channel.disable_monitor()
        self._control.close(linger=int(linger * 1000))
        self._context.destroy()

    def _connect(self, token: str | None) -> "zmq.Socket[bytes]":
        channel = self._context.socket(zmq.DEALER)
        channel.ipv6 = self._address.is_ipv6
        channel.reconnect_ivl = 3_600_000  # Not -1, which would also discard what is received and still unread.
        channel.maxmsgsize = MAX_PAYLOAD_BYTES
        channel.tcp_keepalive = 1
        channel.tcp_keepalive_idle = 30  # An idle download connection must keep its place in a NAT's table.
        if token is not None:
            channel.curve_publickey, channel.curve_secretkey = derive_keys(token, "actor")
            channel.curve_serverkey = derive_keys(token, "learner").public
        self._monitors.append(channel.get_monitor_socket(_HANDSHAKE_FAILED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED))
        channel.connect(f"tcp://{self._address}")
        return channel

    def _speaks_zeromq(self) -> bool:
        """A wrong token and a tunnel with no learner behind it look alike to ZeroMQ. Only a learner greets first."""
        try:
            with socket.create_connection(self._address, timeout=2) as probe:
                return probe.recv(1) == _ZMTP_SIGNATURE
        except OSError:
            return False
