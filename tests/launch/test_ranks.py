"""What `--learners` refuses before anything is started."""

import socket

import pytest
import torch

from impala.errors import UsageError
from impala.launch.ranks import open_ranks
from impala.wire.address import Address

REFUSALS = [
    (["--learners", 3], "3 learners cannot share a --fleet.batch of 16"),
    (["--learners", 2, "--serial"], "cannot go with --learners"),
    (["--learners", 2, "--optim.cuda-graph"], "is for one learner"),
]


@pytest.fixture
def torchrun(monkeypatch):
    """Set the variables that torchrun gives to one of two processes, each on a machine of its own."""

    def pretend(rank):
        variables = {"TORCHELASTIC_RUN_ID": "test", "RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}
        for name, value in (variables | {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}).items():
            monkeypatch.setenv(name, str(value))

    return pretend


@pytest.mark.parametrize(("flags", "why"), REFUSALS)
def test_what_cannot_be_shared_is_refused(cli, tmp_path, flags, why):
    code, _, error = cli("train", "--env", "CartPole-v1", "--run", "run", *flags)
    assert code == 2
    assert why in error
    assert not (tmp_path / "run").exists()


def test_each_rank_needs_a_gpu_and_a_port_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with open_ranks(4, cluster=None, private_network=False) as ranks:
        ranks.check(torch.device("cpu"), Address("127.0.0.1", 65532))
        with pytest.raises(UsageError, match="4 learners need a GPU each, and this machine has 2"):
            ranks.check(torch.device("cuda"))
        with pytest.raises(UsageError, match="each learner takes the next port"):
            ranks.check(torch.device("cpu"), Address("127.0.0.1", 65533))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("command", [["train"], ["learner", "--insecure"]], ids=["train", "learner"])
def test_under_torchrun_several_machines_need_a_private_network(cli, tmp_path, torchrun, command, rank):
    torchrun(rank)
    code, _, error = cli(*command, "--env", "CartPole-v1", "--learners", 2, "--run", "run")
    assert code == 2
    assert "say --private-network" in error
    assert not (tmp_path / "run").exists()


def test_torchrun_must_have_started_as_many_processes_as_there_are_learners(cli, torchrun):
    torchrun(rank=0)
    code, _, error = cli("train", "--env", "CartPole-v1", "--learners", 4, "--private-network")
    assert code == 2
    assert "say --learners 2" in error


def test_learners_on_a_ray_cluster_need_a_private_network(cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as head:
        address = f"127.0.0.1:{head.getsockname()[1]}"
        code, _, error = cli("train", "--env", "CartPole-v1", "--learners", 2, "--ray", address, "--run", "run")
    assert code == 2
    assert "say --private-network" in error
    assert not (tmp_path / "run").exists()
