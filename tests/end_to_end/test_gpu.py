"""The CUDA path. `pytest -m gpu` runs these tests alone. Without a GPU they are skipped, and say so.

With IMPALA_TEST_DEVICE=cpu the CPU stands in for the GPU, which checks the tests themselves.
"""

import contextlib
import itertools
import os
import shutil

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

import impala
from impala.build.factories import make_loader
from impala.config.defaults import merge
from impala.distributed.collectives import Group, GroupAllReduce
from impala.learner.data.buffer import Batch
from impala.learner.learner import make_learner
from impala.learner.timing import StageTimer
from impala.stats import Progress
from impala.wire.tensors import weights_codec
from tests.builders import Rig, played
from tests.gpu_agents import AGENTS

pytestmark = pytest.mark.gpu

DEVICE = os.environ.get("IMPALA_TEST_DEVICE", "cuda")
SMALL = {"fleet": {"unroll": 16}, "optim": {"minibatch": 24, "segment": 8, "lstm_segment": 8}}
BFLOAT16 = {"model": {"precision": "auto"}}
each_agent = pytest.mark.parametrize("settings", AGENTS.values(), ids=AGENTS)
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="the CPU cannot stand in for this")


def rig_on(device, settings, *layers):
    return Rig(device=device, **merge({"env": "Pong"}, settings, SMALL, *layers))


def loader_of(rig):
    return make_loader(rig.config, rig.agent, rig.device, StageTimer())


def weights(agent):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in agent.parameters()])


def gradients(agent):
    return torch.cat([parameter.grad.cpu().flatten() for parameter in agent.parameters()])


@each_agent
def test_an_update_matches_the_cpus(settings):
    cpu = rig_on("cpu", settings)
    gpu = rig_on(DEVICE, settings)
    unroll = cpu.unroll()
    before = weights(cpu.agent)

    expected = cpu.first_step(unroll)
    got = gpu.first_step(unroll)
    for metrics in (expected, got):
        metrics.pop("ratio_clipped", None)  # With no lag, the last bit decides it.
    assert got == pytest.approx(expected, rel=1e-2, abs=1e-4)

    cpu.update(unroll)
    gpu.update(unroll)
    assert (weights(gpu.agent) - weights(cpu.agent)).norm() < 0.1 * (weights(cpu.agent) - before).norm()


@each_agent
def test_a_bfloat16_step_goes_the_same_way(settings):
    exact = rig_on("cpu", settings)
    halved = rig_on(DEVICE, settings, BFLOAT16)
    if DEVICE == "cuda" and halved.agent.dtype != torch.bfloat16:
        pytest.skip("this GPU has no bfloat16")
    unroll = exact.unroll()
    before = weights(exact.agent)
    assert halved.first_step(unroll)["loss"] == pytest.approx(exact.first_step(unroll)["loss"], rel=0.1, abs=0.01)
    assert cosine_similarity(gradients(exact.agent), gradients(halved.agent), dim=0) > 0.9
    assert cosine_similarity(weights(exact.agent) - before, weights(halved.agent) - before, dim=0) > 0.6


@needs_cuda
@each_agent
def test_an_update_never_waits_for_the_gpu(settings):
    rig = rig_on(DEVICE, settings, BFLOAT16)
    batch = rig.batch(rig.unroll())
    rig.learner.update(batch, Progress())  # The first update also loads kernels.
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = rig.learner.update(batch, Progress(frames=10**6))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics.means()["grad_norm"] > 0


@each_agent
def test_a_graph_trains_as_the_plain_step_does(settings):
    """Each update has new data and a new learning rate, and its minibatches have two shapes."""
    plain = rig_on(DEVICE, settings, {"frames": 8, "optim": {"cuda_graph": False, "minibatch": 12}})
    graphed = rig_on(DEVICE, settings, {"frames": 8, "optim": {"cuda_graph": True, "minibatch": 12}})
    buffers = {rig: loader_of(rig).buffer for rig in (plain, graphed)}
    for frames in range(5):
        unroll = plain.unroll()
        before = weights(plain.agent)
        graphed.learner.restore(plain.learner.state())  # Otherwise rounding errors would grow from update to update.
        for rig, buffer in buffers.items():
            buffer.write(range(unroll.width), unroll)
            rig.learner.update(Batch(buffer, np.arange(unroll.width)), Progress(frames=frames))
        assert (weights(graphed.agent) - weights(plain.agent)).norm() < 0.1 * (weights(plain.agent) - before).norm()
        torch.testing.assert_close(graphed.agent.value.scale, plain.agent.value.scale, rtol=0.01, atol=0)


def test_a_compiled_step_matches_the_cpus():
    if not shutil.which(os.environ.get("CXX", "g++")):
        pytest.skip("there is no C++ compiler")
    cpu = rig_on("cpu", {})
    gpu = rig_on(DEVICE, {"model": {"compile": True}})
    unroll = cpu.unroll()
    assert gpu.first_step(unroll)["grad_norm"] == pytest.approx(cpu.first_step(unroll)["grad_norm"], rel=1e-2)


@pytest.mark.parametrize("overlap", [False, True], ids=["defaults", "overlap"])
def test_unrolls_and_weights_cross_unchanged(overlap):
    rig = rig_on(DEVICE, {"fleet": {"overlap_copies": overlap}})
    loader = loader_of(rig)
    sent = played(rig.actor)
    loader.load(range(3, 6), rig.codec.signature, rig.codec.encode(sent))
    [index] = loader.buffer.pick([(np.zeros(3, int), np.arange(3, 6))], steps=16)
    got = loader.buffer.gather(index)
    assert got.observation["observation"].device.type == DEVICE
    torch.testing.assert_close(got.tensors(), sent.restacked(rig.spec).tensors(), atol=0, rtol=0, check_device=False)

    codec = weights_codec(rig.config, rig.agent, overlap=overlap and DEVICE == "cuda")
    rig.parts.load_weights(codec.encode(rig.learner.weights().tensors))
    assert weights(rig.acting_agent).equal(weights(rig.agent))


def test_a_run_moves_from_the_gpu_to_the_cpu_and_back(cli, run):
    updates = [0]
    for device, frames in ((DEVICE, "7k"), ("cpu", "14k"), (DEVICE, "21k")):
        flags = ["--env", "CartPole-v1", "--serial", "--run", run.path, "--device", device, "--frames", frames]
        assert cli("train", *flags)[0] == 0
        assert (run.summary["hardware"]["device"] == "cpu") == (device == "cpu")
        updates.append(run.summary["updates"])
        policy = impala.load_policy(run.path)
        observation, _ = policy.make_env().reset(seed=0)
        assert policy.act(observation) in (0, 1)
    assert max(after - before for before, after in itertools.pairwise(updates)) < updates[-1] / 2


@pytest.mark.parametrize(
    "options",
    [[], ["--fleet.overlap-copies"], ["--optim.cuda-graph", "--fleet.overlap-copies"]],
    ids=["plain", "overlap", "graph"],
)
def test_a_cuda_learner_with_cpu_actors_learns(train, run, options):
    flags = ["--device", DEVICE, "--actors", 2, *options]
    assert train("--env", "CartPole-v1", "--frames", "500k", "--stop-at-score", 200, *flags).wait() == 0
    assert run.summary["status"] == "solved"
    assert (run.summary["hardware"]["device"] == "cpu") == (DEVICE == "cpu")


def test_an_update_through_nccl_with_one_rank_is_the_plain_one():
    rig = rig_on(DEVICE, {"optim": {"name": "rmsprop", "eps": 0.01}, "model": {"scale_value": True}})
    before = weights(rig.agent)
    batch = rig.batch(rig.unroll())
    with contextlib.closing(Group(rank=0, size=1)) as group:
        ranked = make_learner(rig.config, rig.spec, rig.device, all_reduce=GroupAllReduce(group))
        group.connect(torch.distributed.HashStore(), "127.0.0.1", rig.device, patience=30)
        for learner in (rig.learner, ranked):
            learner.update(batch, Progress()).means()
    assert cosine_similarity(weights(rig.agent) - before, weights(ranked.agent) - before, dim=0) > 0.99


def test_two_learners_on_nccl_learn_from_real_actors(train, run):
    if DEVICE == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL between ranks needs two GPUs")
    flags = ["--env", "CartPole-v1", "--learners", 2, "--actors", 2, "--device", DEVICE, "--stop-at-score", 100]
    assert train(*flags, afresh=True).wait() == 0
    assert run.summary["status"] == "solved"
