"""How ranks get their job, on real sockets."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from impala.distributed.collectives import Group
from impala.distributed.messages import RankConfig, RankInfo
from impala.distributed.rendezvous import GroupAddresses, RendezvousClient, RendezvousServer, WrongToken
from impala.errors import RunError, UsageError
from impala.learner.interface import Roles
from impala.wire.address import Address
from impala.wire.messages import Redirect

TOKEN = "a-token-for-the-tests"
SECRET = "an-api-key-of-the-env"
JOB = RankConfig(
    size=2,
    config='env = "my_env:make"',
    secrets=f'api_key = "{SECRET}"',
    spec="{}",
    roles=Roles(),
    first_version=3,
    device="cpu",
    threads=1,
    listen=Address("127.0.0.1", 0),
    local_actors=[0, 0],
)


class Leader:
    """Rank 0 of two, which waits in a thread."""

    def __init__(self, token, threads):
        self.server = RendezvousServer(size=2, is_one_machine=True)
        self.server.listen(token)
        self.give_up = threading.Event()
        self.addresses = threads.submit(self._meet)

    def _meet(self):
        with contextlib.closing(self.server):
            return self.server.meet(JOB, self.give_up.is_set)


@pytest.fixture
def leader(request):
    with ThreadPoolExecutor() as threads:
        leader = Leader(getattr(request, "param", TOKEN), threads)
        yield leader
        leader.give_up.set()


def client(port, token=TOKEN):
    return contextlib.closing(RendezvousClient(Address("127.0.0.1", port), rank=1, token=token))


def listening():
    return {link.laddr for link in psutil.Process().net_connections() if link.status == "LISTEN"}


def relay(listener, port):
    """Pass one connection on to a port, and return all that came back from there."""

    def copy(source, target):
        seen = b""
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                seen += data
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
        return seen

    near, _ = listener.accept()
    with near, socket.create_connection(("127.0.0.1", port)) as far, ThreadPoolExecutor() as threads:
        threads.submit(copy, near, far)
        return copy(far, near)


def test_ranks_of_one_machine_meet_and_connect_on_loopback_only_and_the_store_holds_no_job(leader):
    before = listening()
    assert {address.ip for address in before if address.port == leader.server.port} == {"127.0.0.1"}
    with client(leader.server.port) as rank:
        assert rank.fetch_config() == JOB
        theirs = rank.meet(actors_port=47001)
    ours = leader.addresses.result()
    assert ours.redirects() == [Redirect(host="", port=47001)]

    def connect(rank, addresses):
        group = Group(rank, 2)
        group.connect(addresses.store, addresses.host, torch.device("cpu"), patience=30)
        count = torch.ones(())
        group.sum(count)
        return group, count.item()

    with ThreadPoolExecutor() as threads:
        connected = list(threads.map(connect, [0, 1], [ours, theirs]))
    assert [count for _, count in connected] == [2, 2]
    opened = listening() - before
    assert ours.store.port in {address.port for address in opened}
    assert {address.ip for address in opened} == {"127.0.0.1"}
    stored = b"".join(ours.store.get(key) for key in ours.store.list_keys())
    assert stored and SECRET.encode() not in stored and b"my_env" not in stored


@pytest.mark.parametrize(("leader", "is_readable"), [(TOKEN, False), (None, True)], indirect=["leader"])
def test_under_a_token_the_job_cannot_be_read_on_its_way(leader, is_readable):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        traffic = threads.submit(relay, listener, leader.server.port)
        with client(listener.getsockname()[1], None if is_readable else TOKEN) as rank:
            assert rank.fetch_config() == JOB
        leader.give_up.set()
    assert (SECRET.encode() in traffic.result()) == is_readable
    assert (b"my_env" in traffic.result()) == is_readable


@pytest.mark.parametrize("token", ["another-token-altogether", None])
def test_a_rank_without_the_token_gets_no_job_and_does_not_disturb_the_others(leader, token):
    with client(leader.server.port, token) as rank, pytest.raises(WrongToken, match="the same token"):
        rank.fetch_config()
    with client(leader.server.port) as rank:
        assert rank.fetch_config() == JOB


@pytest.mark.parametrize("leader", ["another-token-altogether", None], indirect=True)
def test_a_rank_takes_no_job_from_a_leader_without_its_token(leader):
    with client(leader.server.port) as rank, pytest.raises(WrongToken):
        rank.fetch_config()


def test_rank_0_says_why_another_rank_cannot_start(leader):
    with client(leader.server.port) as rank:
        rank.fetch_config()
        rank.report_failure("no module named my_env")
    with pytest.raises(UsageError, match="learner 1 cannot start: no module named my_env"):
        leader.addresses.result()


def test_no_rank_waits_for_a_leader_that_has_given_up(leader):
    with client(leader.server.port) as rank:
        rank.fetch_config()
        leader.give_up.set()
        assert leader.addresses.result() is None
        with pytest.raises(RunError, match="the first learner has ended"):
            rank.meet(actors_port=47001)
    with client(leader.server.port) as late, pytest.raises(RunError, match="cannot reach the first learner"):
        late.fetch_config()


def test_actors_are_sent_to_another_host_only_for_a_rank_on_another_machine():
    hosts = ["10.0.0.1", "127.0.0.1", "10.0.0.2"]
    others = [RankInfo(rank=rank, host=host, leader_host="", port=rank) for rank, host in enumerate(hosts, start=1)]
    addresses = GroupAddresses(store=None, host="10.0.0.1", others=tuple(others))
    assert [redirect.host for redirect in addresses.redirects()] == ["", "", "10.0.0.2"]
