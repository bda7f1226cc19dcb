"""A host's link to the learner: two connections to the one port, so that a grant never queues behind weights."""

import socket
from collections.abc import Iterable, Iterator
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from impala.wire.address import Address
from impala.wire.keys import derive_keys
from impala.wire.messages import MAX_PAYLOAD_BYTES, BadMessage, Fetch, Message, decode, encode

# The events of a connection that was made and then ended. One that was never made has only EVENT_CLOSED.
_BROKEN = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_DISCONNECTED
)
_ZMTP_SIGNATURE = b"\xff"


class LinkLost(Exception):
    """The link is of no more use, so make a new one. `rejected` means that a learner is there, and refused the keys."""

    def __init__(self, why: str, rejected: bool = False) -> None:
        super().__init__(why)
        self.rejected = rejected


class Link:
    """One attempt at a connection. It never reconnects, so nothing that was queued for one learner reaches the next."""

    def __init__(self, address: Address, token: str | None, fetches_weights: bool = True) -> None:
        self._address = address
        self._has_heard = False
        self._context = zmq.Context()
        self._context.linger = 0
        self._monitors: list[zmq.Socket[bytes]] = []
        self._control = self._connect(token)
        # A learner would count a second connection that stays silent as a refusal.
        self._download = self._connect(token) if fetches_weights else self._control

    def send(self, message: Message, payload: bytes = b"") -> None:
        connection = self._download if isinstance(message, Fetch) else self._control
        try:
            connection.send_multipart([encode(message), payload], zmq.NOBLOCK)
        except zmq.Again:
            raise LinkLost("the learner has stopped reading") from None

    def wait(self, others: Iterable[int], timeout: float) -> None:
        """Return once the link or one of the other descriptors has something to read, or after `timeout` seconds."""
        sources: list[Any] = [self._control, self._download, *self._monitors, *others]
        zmq.zmq_poll([(source, zmq.POLLIN) for source in sources], int(timeout * 1000))

    def receive(self) -> Iterator[tuple[Message, bytes]]:
        """Yield what has arrived. Only then raise LinkLost if it has broken, because a goodbye may come first."""
        events = [recv_monitor_message(monitor)["event"] for monitor in self._monitors if monitor.poll(0)]
        for connection in (self._download, self._control):
            while connection.poll(0):
                yield self._read(connection)
        if events:
            raise self._explain_loss(events)

    def close(self, linger: float = 0) -> None:
        """Close it, after waiting up to `linger` seconds for what was sent to leave."""
        self._control.disable_monitor()
        self._download.disable_monitor()
        self._control.close(linger=int(linger * 1000))
        self._context.destroy()

    def _connect(self, token: str | None) -> "zmq.Socket[bytes]":
        connection = self._context.socket(zmq.DEALER)
        connection.ipv6 = self._address.is_ipv6
        connection.reconnect_ivl = 3_600_000  # Not -1, which would also discard what is received and still unread.
        connection.maxmsgsize = MAX_PAYLOAD_BYTES
        connection.tcp_keepalive = 1
        connection.tcp_keepalive_idle = 30  # An idle download connection must keep its place in a NAT's table.
        if token is not None:
            own_keys = derive_keys(token, "actor")
            connection.curve_publickey = own_keys.public
            connection.curve_secretkey = own_keys.secret
            connection.curve_serverkey = derive_keys(token, "learner").public
        self._monitors.append(connection.get_monitor_socket(_BROKEN | zmq.EVENT_CLOSED))
        connection.connect(f"tcp://{self._address}")
        return connection

    def _read(self, connection: "zmq.Socket[bytes]") -> tuple[Message, bytes]:
        header, *payload = connection.recv_multipart()
        self._has_heard = True
        try:
            return decode(header), b"".join(payload)
        except BadMessage as bad:
            raise LinkLost(f"it sent a bad message ({bad})") from None

    def _explain_loss(self, events: list[int]) -> LinkLost:
        if not any(event & _BROKEN for event in events):
            return LinkLost("nothing listens there; check that the learner runs, its --listen, and any firewall")
        if self._has_heard:
            return LinkLost("the connection closed")
        if self._speaks_zeromq():
            return LinkLost("it refused the connection", rejected=True)
        return LinkLost("something accepts the connection but is not a learner; check the port and any tunnel")

    def _speaks_zeromq(self) -> bool:
        """A wrong token and a tunnel with no learner behind it look alike to ZeroMQ. Only a learner greets first."""
        try:
            with socket.create_connection(self._address, timeout=2) as probe:
                return probe.recv(1) == _ZMTP_SIGNATURE
        except OSError:
            return False
