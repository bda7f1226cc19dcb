"""The CUDA path. `make test FLAGS="-m gpu"` runs these alone; without a GPU they are skipped, and say so."""

import itertools

import pytest
import torch

import impala
from impala.runtime.decoding import uploading
from impala.wiring.parts import codecs, weights_encoder
from tests.builders import Rig, played

pytestmark = pytest.mark.gpu

SMALL = {"fleet": {"unroll": 16}, "optim": {"minibatch": 24, "segment": 8}}


@pytest.fixture(autouse=True)
def without_tensor_floats(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model": {"core": "lstm"}},
        {"model": {"compile": True}},
        {"algo": "ppo"},
        {"algo": "nstep-q"},
        {"curiosity": "icm"},
    ],
    ids=str,
)
def test_an_update_matches_the_cpus(settings):
    cpu, gpu = (Rig("Pong", device, **SMALL, **settings) for device in ("cpu", "cuda"))
    unroll = cpu.unroll()
    before = torch.nn.utils.parameters_to_vector(p.contiguous() for p in cpu.agent.parameters()).detach()
    figures = [list(rig.trainer.update(unroll, frames=0)) for rig in (cpu, gpu)]
    assert figures[1][0] == pytest.approx(figures[0][0], rel=1e-2, abs=1e-4)
    moved = [torch.cat([p.detach().cpu().flatten() for p in rig.agent.parameters()]) - before for rig in (cpu, gpu)]
    assert (moved[1] - moved[0]).norm() < 0.1 * moved[0].norm()


@pytest.mark.parametrize("settings", [{}, {"algo": "ppo"}, {"model": {"core": "lstm"}}], ids=str)
def test_nothing_waits_for_the_gpu_until_an_update_is_queued(monkeypatch, settings):
    rig = Rig("Pong", "cuda", **SMALL, **settings)
    unroll, step, steps = rig.unroll(), rig.trainer._step, []
    count = len(list(rig.trainer.update(unroll, frames=0)))  # The first also loads kernels.

    def counted(*arguments):
        steps.append(step(*arguments))
        if len(steps) == count:
            torch.cuda.set_sync_debug_mode("default")
        return steps[-1]

    monkeypatch.setattr(rig.trainer, "_step", counted)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(rig.trainer.update(unroll, frames=0))) == count
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_overlapped_copies_carry_the_same_bytes():
    rig, cuda = Rig("Pong", "cuda", fleet={"unroll": 16, "overlap_copies": True}), torch.device("cuda")
    sent = played(rig.actor)
    received = uploading(rig.codec, cuda)(rig.codec.signature, rig.codec.encode(sent))
    assert received.observation["observation"].is_cuda
    torch.testing.assert_close(received.tensors(), sent.tensors(), atol=0, rtol=0, check_device=False)
    assert codecs(rig.config, rig.agent, cuda).snapshot()() == weights_encoder(rig.config, rig.agent)()


def test_a_run_moves_from_the_gpu_to_the_cpu_and_back(cli, run):
    updates = [0]
    for device, frames in (("cuda", "4k"), ("cpu", "8k"), ("cuda", "12k")):
        flags = "--env", "CartPole-v1", "--serial", "--run", run.path, "--device", device, "--frames", frames
        assert cli("train", *flags)[0] == 0
        assert (run.summary["hardware"]["device"] == "cpu") == (device == "cpu")
        updates.append(run.summary["updates"])
        policy = impala.load_policy(run.path)
        assert policy.act(policy.make_env().reset(seed=0)[0]) in (0, 1)
    assert max(after - before for before, after in itertools.pairwise(updates)) < updates[-1] / 2


@pytest.mark.parametrize("overlap", ["false", "true"])
def test_a_cuda_learner_with_cpu_actors_learns(train, run, overlap):
    flags = "--device", "cuda", "--fleet.overlap-copies", overlap, "--actors", 2
    assert train("--env", "CartPole-v1", "--frames", "500k", "--stop-at-score", 200, *flags).wait(200) == 0
    assert run.summary["status"] == "solved"
    assert run.summary["hardware"]["device"] != "cpu"
