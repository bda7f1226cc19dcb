"""Where trials with `--device cuda` go on Ray. A stand-in keeps Ray's table of nodes, because there is no GPU."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from impala.cli import sweep
from impala.errors import UsageError
from impala.launch.ray import Cluster

pytestmark = pytest.mark.extended


@pytest.fixture
def nodes(monkeypatch):
    import ray

    table = []

    def init(address, num_cpus=0, num_gpus=0, **_):
        table.append({"Alive": True, "Resources": {"CPU": num_cpus, "GPU": num_gpus}})

    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "nodes", lambda: table)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(Cluster, "code", lambda _: [])
    with mock.patch.dict(os.environ):
        yield table


def capacity(address, device):
    with contextlib.ExitStack() as stack:
        return sweep._placement(Cluster(address), device, stack).capacity()


@pytest.mark.parametrize(("device", "trials"), [("cuda", 3), ("auto", 8)])
def test_a_private_cluster_has_this_machines_gpus(nodes, monkeypatch, device, trials):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(sweep.machine, "cores", lambda: 8)
    assert capacity("local", device) == trials


def test_a_trial_needs_a_living_node_with_both_a_gpu_and_a_cpu(nodes):
    nodes.append({"Alive": True, "Resources": {"CPU": 8.0}})
    nodes.append({"Alive": True, "Resources": {"GPU": 2.0}})
    nodes.append({"Alive": False, "Resources": {"CPU": 8.0, "GPU": 2.0}})
    with pytest.raises(UsageError, match="no Ray node has both"):
        capacity("auto", "cuda")

    nodes.append({"Alive": True, "Resources": {"CPU": 2.0, "GPU": 4.0}})
    assert capacity("auto", "cuda") == 2
