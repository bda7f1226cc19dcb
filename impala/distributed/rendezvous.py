"""How ranks meet, whoever started them. A rank needs only its number, rank 0's address and the run's token.

    rank                      rank 0
    Join        ->
                <-  RankConfig     the rank builds its learner, and listens for actors
    RankInfo    ->
                <-  Connect        once all are ready; gloo and NCCL then connect through rank 0's store

These messages travel over ZeroMQ with CURVE, as the actors' do. So without the token, nobody can read a rank's job or
give it another. The store is open to anyone who can reach it, and holds nothing but gloo's and NCCL's addresses.
"""

import hmac
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import zmq
from torch import distributed
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils.monitor import recv_monitor_message

from impala.distributed.collectives import is_loopback
from impala.distributed.messages import Connect, Failure, Join, Message, RankConfig, RankInfo, decode, encode
from impala.errors import RunError, UsageError
from impala.system.processes import TOKEN_VARIABLE
from impala.wire.address import Address
from impala.wire.keys import derive_keys
from impala.wire.messages import Redirect

PATIENCE = timedelta(minutes=15)  # Of the other ranks with rank 0, which may be saving, or waiting for a callback.
WRONG_TOKEN = f"its token is not the first learner's; give every machine the same token file, or {TOKEN_VARIABLE}"

_ARRIVAL_SECONDS = 180.0
_POLL_MS = 100
_ZAP_DOMAIN = "impala"
_FAREWELL_MS = 2000  # For a last message to leave before its socket closes.
_MAX_BYTES_FROM_A_RANK = 2**20
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class WrongToken(UsageError):
    """Rank 0 is there, and has another token than this rank."""


class GroupAddresses(NamedTuple):
    """What a rank needs to connect to the group."""

    store: distributed.Store
    host: str  # This machine's address, as the other ranks can reach it.
    others: tuple[RankInfo, ...] = ()  # Of rank 1 and up. Only rank 0 knows them.

    def redirects(self) -> list[Redirect]:
        """Return where actors find each of the other ranks."""
        redirects = []
        for info in self.others:
            is_here = info.host == self.host or is_loopback(info.host)
            redirects.append(Redirect(host="" if is_here else info.host, port=info.port))
        return redirects


class RendezvousServer:
    """Rank 0's side. If all the ranks are on one machine, it and the store listen on loopback only."""

    def __init__(self, size: int, is_one_machine: bool) -> None:
        self.port = 0
        self._size = size
        self._host = "127.0.0.1" if is_one_machine else "0.0.0.0"
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.linger = _FAREWELL_MS
        self._socket.maxmsgsize = _MAX_BYTES_FROM_A_RANK
        self._authenticator: ThreadAuthenticator | None = None

    def listen(self, token: str | None) -> None:
        if token is not None:
            # CURVE alone admits any client key, so an authenticator checks it.
            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.configure_curve_callback(_ZAP_DOMAIN, _OneKey(token))
            self._authenticator.start()
            self._socket.curve_server = True
            self._socket.curve_secretkey = derive_keys(token, "learner").secret
            self._socket.zap_domain = _ZAP_DOMAIN.encode()
        self.port = self._socket.bind_to_random_port(f"tcp://{self._host}")

    def meet(self, config: RankConfig, should_give_up: Callable[[], bool]) -> GroupAddresses | None:
        """Give each rank its job, and wait until all are ready. Return None if `should_give_up` says so first."""
        arrivals = self._wait_for_ranks(config, should_give_up)
        if arrivals is None:
            return None
        others = tuple(sorted(arrivals.values(), key=lambda info: info.rank))
        # A rank on this machine may know it by a loopback address, which is of no use to the ranks elsewhere.
        outside_hosts = [info.leader_host for info in others if not is_loopback(info.leader_host)]
        known_as = outside_hosts[0] if outside_hosts else "127.0.0.1"
        host = route_to(known_as).own_host
        store = _open_store(host)
        for peer, info in arrivals.items():
            store_host = host if is_loopback(info.leader_host) else info.leader_host
            self._socket.send_multipart([peer, encode(Connect(store=Address(store_host, store.port)))])
        self.close()
        return GroupAddresses(store, host, others)

    def close(self) -> None:
        self._socket.close()
        if self._authenticator:
            self._authenticator.stop()  # Otherwise `term` would wait for its thread for ever.
            self._authenticator = None
        self._context.term()

    def _wait_for_ranks(self, config: RankConfig, should_give_up: Callable[[], bool]) -> dict[bytes, RankInfo] | None:
        arrivals: dict[bytes, RankInfo] = {}
        missing = set(range(1, self._size))
        deadline = time.monotonic() + _ARRIVAL_SECONDS
        while missing:
            if time.monotonic() > deadline:
                raise RunError(f"learner {min(missing)} has not come; any error is above")
            # Messages are read first, because a rank that has failed says why before it ends.
            if not self._socket.poll(_POLL_MS):
                if should_give_up():
                    return None
                continue
            peer, *frames = self._socket.recv_multipart()
            try:
                message = decode(b"".join(frames))
            except ValueError:
                continue  # It is not from a rank. An actor may have been given this port.
            match message:
                case Join():
                    self._socket.send_multipart([peer, encode(config)])
                case RankInfo() if message.rank in missing:
                    missing.remove(message.rank)
                    arrivals[peer] = message
                case Failure():
                    raise UsageError(f"learner {message.rank} cannot start: {message.text}")
        return arrivals


class RendezvousClient:
    """The side of every other rank."""

    def __init__(self, leader: Address, rank: int, token: str | None) -> None:
        self._rank = rank
        self._route = route_to(leader.host)
        self._leader = Address(self._route.other_host, leader.port)
        self._was_admitted = False
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.linger = 0
        self._socket.reconnect_ivl = 3_600_000  # Never, in effect: -1 would also discard what is received and unread.
        if token is not None:
            keys = derive_keys(token, "actor")
            self._socket.curve_publickey = keys.public
            self._socket.curve_secretkey = keys.secret
            self._socket.curve_serverkey = derive_keys(token, "learner").public
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | _HANDSHAKE_FAILED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        self._monitor = self._socket.get_monitor_socket(events)
        self._socket.connect(f"tcp://{self._leader}")

    def fetch_config(self) -> RankConfig:
        reply = self._ask(Join())
        assert isinstance(reply, RankConfig)
        return reply

    def report_failure(self, text: str) -> None:
        """Tell rank 0 why this rank cannot start."""
        self._socket.linger = _FAREWELL_MS
        self._socket.send(encode(Failure(rank=self._rank, text=text)))

    def meet(self, actors_port: int) -> GroupAddresses:
        """Say that this rank is ready, and wait until all are."""
        info = RankInfo(rank=self._rank, host=self._route.own_host, leader_host=self._leader.host, port=actors_port)
        reply = self._ask(info)
        assert isinstance(reply, Connect)
        try:
            store = distributed.TCPStore(reply.store.host, reply.store.port, timeout=PATIENCE)
        except RuntimeError as error:
            raise RunError(f"cannot reach the first learner's store at {reply.store}; check any firewall") from error
        return GroupAddresses(store, route_to(reply.store.host).own_host)

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close()
        self._context.term()

    def _ask(self, message: Message) -> Message:
        self._socket.send(encode(message))
        deadline = time.monotonic() + PATIENCE.total_seconds()
        while time.monotonic() < deadline:
            # Events are read first and acted on last, because rank 0 closes the socket right after its last answer.
            events = self._read_events()
            if self._socket.poll(_POLL_MS):
                return decode(self._socket.recv())
            if events & zmq.EVENT_CLOSED and not events & (_HANDSHAKE_FAILED | zmq.EVENT_DISCONNECTED):
                raise RunError(f"cannot reach the first learner at {self._leader}; it has ended, or a firewall is shut")
            if events and not self._was_admitted:
                raise WrongToken(f"learner {self._rank} cannot start: {WRONG_TOKEN}")
            if events:
                raise RunError("the first learner has ended before the training began")
        raise RunError(f"the first learner does not answer at {self._leader}; check any firewall")

    def _read_events(self) -> int:
        """Return the bits of whichever events have shown that the connection is lost."""
        events = 0
        while self._monitor.poll(0):
            event = recv_monitor_message(self._monitor)["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._was_admitted = True
            else:
                events |= event
        return events


class Route(NamedTuple):
    own_host: str
    other_host: str


def route_to(host: str) -> Route:
    """Return the IPv4 addresses of both ends of the way to a host. Nothing is sent."""
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))
            return Route(probe.getsockname()[0], probe.getpeername()[0])
    except OSError as error:
        raise RunError(f"there is no IPv4 route to the first learner at {host}: {error.strerror}") from None


class _OneKey:
    """Admits only the client key that follows from the token."""

    def __init__(self, token: str) -> None:
        self._key = derive_keys(token, "actor").public

    def callback(self, domain: str, key: bytes) -> bool:
        return hmac.compare_digest(key, self._key)


def _open_store(host: str) -> distributed.TCPStore:
    # TCPStore listens on every interface, whichever host it is given, unless it gets a socket that is bound already.
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    return distributed.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
