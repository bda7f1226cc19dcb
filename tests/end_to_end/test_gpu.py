"""The CUDA path. `make test FLAGS="-m gpu"` runs these alone; without a GPU they are skipped, and say so.

With IMPALA_TEST_DEVICE=cpu the CPU stands in, which tries the tests themselves.
"""

import itertools
import os
import shutil

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

import impala
from impala.build.factories import make_loader, weights_snapshot
from impala.config.defaults import merge
from impala.distributed.collectives import Group
from impala.learner.data.buffer import Batch, stored
from impala.wire.tensors import WeightsCodec
from tests.builders import Rig, played

pytestmark = pytest.mark.gpu

DEVICE = os.environ.get("IMPALA_TEST_DEVICE", "cuda")
SMALL = {"fleet": {"unroll": 16}, "optim": {"minibatch": 24, "segment": 8, "lstm_segment": 8}}
AGENTS = {
    "defaults": {},
    "lstm": {"model": {"core": "lstm"}},
    "deep-rmsprop": {"model": {"torso": "deep"}, "optim": {"name": "rmsprop", "eps": 0.01}},
    "ppo-box": {"algo": "ppo", "env": "Pendulum-v1"},
    "nstep-q": {"algo": "nstep-q"},
    "icm": {"curiosity": "icm"},
}
each_agent = pytest.mark.parametrize("settings", AGENTS.values(), ids=AGENTS)
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="the CPU cannot stand in for this")


@pytest.fixture(autouse=True)
def without_tensor_floats(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def rig_on(device, *layers):
    return Rig(device=device, **merge({"env": "Pong"}, SMALL, *layers))


def flat(tensors):
    return torch.cat([tensor.detach().cpu().flatten() for tensor in tensors])


@each_agent
def test_an_update_matches_the_cpus(settings):
    cpu, gpu = (rig_on(device, settings) for device in ("cpu", DEVICE))
    unroll, before = cpu.unroll(), flat(cpu.agent.parameters())
    metrics = [list(rig.steps(unroll)) for rig in (cpu, gpu)]
    for step in (metrics[0][0], metrics[1][0]):
        step.pop("ratio_clipped", None)  # With no lag, the last bit decides it.
    assert metrics[1][0] == pytest.approx(metrics[0][0], rel=1e-2, abs=1e-4)
    moved = [flat(rig.agent.parameters()) - before for rig in (cpu, gpu)]
    assert (moved[1] - moved[0]).norm() < 0.1 * moved[0].norm()


@each_agent
def test_a_bfloat16_step_goes_the_same_way(settings):
    exact, halved = rig_on("cpu", settings), rig_on(DEVICE, settings, {"model": {"precision": "auto"}})
    if DEVICE == "cuda" and halved.agent.dtype != torch.bfloat16:
        pytest.skip("this GPU has no bfloat16")
    unroll, before = exact.unroll(), flat(exact.agent.parameters())
    metrics = [next(rig.steps(unroll)) for rig in (exact, halved)]
    assert metrics[1]["loss"] == pytest.approx(metrics[0]["loss"], rel=0.1, abs=0.01)
    assert cosine_similarity(*(flat(p.grad for p in rig.agent.parameters()) for rig in (exact, halved)), 0) > 0.9
    assert cosine_similarity(*(flat(rig.agent.parameters()) - before for rig in (exact, halved)), 0) > 0.6


@needs_cuda
@each_agent
def test_an_update_never_waits_for_the_gpu(settings):
    rig = rig_on(DEVICE, settings, {"model": {"precision": "auto"}})
    batch = stored(rig.unroll(), rig.spec, rig.device)
    list(rig.trainer.update(batch, frames=0))  # The first also loads kernels.
    torch.cuda.set_sync_debug_mode("error")
    try:
        list(rig.trainer.update(batch, frames=10**6))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert rig.trainer.metrics()["grad_norm"] > 0


@each_agent
def test_a_graph_trains_as_the_plain_step_does(settings):
    """With new data and a new rate at each update, and minibatches of two shapes."""
    rigs = [
        rig_on(DEVICE, settings, {"frames": 8, "optim": {"cuda_graph": on, "minibatch": 12}}) for on in (False, True)
    ]
    stores = [make_loader(rig.config, rig.trainer, rig.device).buffer for rig in rigs]
    for frames in range(5):
        unroll, before = rigs[0].unroll(), flat(rigs[0].agent.parameters())
        rigs[1].trainer.restore(rigs[0].trainer.state())  # Or rounding errors would grow from update to update.
        for rig, buffer in zip(rigs, stores, strict=True):
            buffer.write(range(3), unroll)
            list(rig.trainer.update(Batch(buffer, np.arange(3)), frames))
        plain, graphed = (flat(rig.agent.parameters()) - before for rig in rigs)
        assert (graphed - plain).norm() < 0.1 * plain.norm()
        torch.testing.assert_close(*(rig.agent.value.scale for rig in rigs), rtol=0.01, atol=0)


def test_a_compiled_step_matches_the_cpus():
    if not shutil.which(os.environ.get("CXX", "g++")):
        pytest.skip("there is no C++ compiler")
    cpu, gpu = rig_on("cpu"), rig_on(DEVICE, {"model": {"compile": True}})
    unroll = cpu.unroll()
    assert next(gpu.steps(unroll))["grad_norm"] == pytest.approx(next(cpu.steps(unroll))["grad_norm"], rel=1e-2)


@pytest.mark.parametrize("overlap", [False, True], ids=["defaults", "overlap"])
def test_unrolls_and_weights_cross_unchanged(overlap):
    rig = rig_on(DEVICE, {"fleet": {"overlap_copies": overlap}})
    loader, sent = make_loader(rig.config, rig.trainer, rig.device), played(rig.actor)
    loader.load(range(3, 6), rig.codec.signature, rig.codec.encode(sent))
    got = loader.buffer.gather(*loader.buffer.pick([(np.zeros(3, int), np.arange(3, 6))], steps=16))
    assert got.observation["observation"].device.type == DEVICE
    torch.testing.assert_close(got.tensors(), sent.restacked(rig.spec).tensors(), atol=0, rtol=0, check_device=False)
    assert weights_snapshot(rig.config, rig.agent)()() == WeightsCodec(rig.agent, halved=False).snapshot(rig.agent)()


def test_a_run_moves_from_the_gpu_to_the_cpu_and_back(cli, run):
    updates = [0]
    for device, frames in ((DEVICE, "7k"), ("cpu", "14k"), (DEVICE, "21k")):
        flags = "--env", "CartPole-v1", "--serial", "--run", run.path, "--device", device, "--frames", frames
        assert cli("train", *flags)[0] == 0
        assert (run.summary["hardware"]["device"] == "cpu") == (device == "cpu")
        updates.append(run.summary["updates"])
        policy = impala.load_policy(run.path)
        assert policy.act(policy.make_env().reset(seed=0)[0]) in (0, 1)
    assert max(after - before for before, after in itertools.pairwise(updates)) < updates[-1] / 2


@pytest.mark.parametrize(
    "options",
    [[], ["--fleet.overlap-copies"], ["--optim.cuda-graph", "--fleet.overlap-copies"]],
    ids=["plain", "overlap", "graph"],
)
def test_a_cuda_learner_with_cpu_actors_learns(train, run, options):
    flags = "--device", DEVICE, "--actors", 2, *options
    assert train("--env", "CartPole-v1", "--frames", "500k", "--stop-at-score", 200, *flags).wait() == 0
    assert run.summary["status"] == "solved"
    assert (run.summary["hardware"]["device"] == "cpu") == (DEVICE == "cpu")


def test_an_update_through_nccl_with_one_rank_is_the_plain_one():
    exact = {"optim": {"name": "rmsprop", "eps": 0.01}, "model": {"scale_value": True}}
    plain, ranked = rig_on(DEVICE, exact), rig_on(DEVICE, exact)
    before, unroll = flat(plain.agent.parameters()), plain.unroll()
    ranked.trainer.join(Group(torch.distributed.HashStore(), 0, 1, "127.0.0.1", ranked.device, patience=30))
    for rig in (plain, ranked):
        list(rig.steps(unroll))
    assert cosine_similarity(*(flat(rig.agent.parameters()) - before for rig in (plain, ranked)), dim=0) > 0.99


def test_two_learners_on_nccl_learn_from_real_actors(train, run):
    if DEVICE == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL between ranks needs two GPUs")
    command = train(
        "--env", "CartPole-v1", "--learners", 2, "--actors", 2, "--device", DEVICE, "--stop-at-score", 100, afresh=True
    )
    assert command.wait() == 0 and run.summary["status"] == "solved"
