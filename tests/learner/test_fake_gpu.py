"""The learner's step as a GPU would run it, on fake tensors."""

import contextlib
from types import SimpleNamespace
from typing import get_args
from unittest import mock

import pytest
import torch

from impala.algorithms.impala import Impala
from impala.algorithms.registry import ALGORITHMS
from impala.config.defaults import merge
from impala.config.layers import preset_layer
from impala.config.schema import OptimConfig
from impala.learner.cuda_graph import Graphed
from impala.learner.data.buffer import stored
from impala.nets.encoders import TORSOS
from tests.builders import Rig, cue, toy
from tests.fake_gpu import fake_learner, watched_update

SMALL = {"atari": {"screen_size": 36}, "fleet": {"unroll": 4, "envs": 3, "batch": 3}, "optim": {"passes": 1}}
LSTM = {"model": {"core": "lstm"}, "optim": {"lstm_segment": 2}}
AGENTS = {
    **{algo: {"algo": algo} for algo in ALGORITHMS},
    **{f"{algo}, lstm": merge(LSTM, {"algo": algo}) for algo in ALGORITHMS},
    **{torso: {"model": {"torso": torso}} for torso in TORSOS},
    **{name: {"optim": {"name": name}} for name in get_args(OptimConfig.model_fields["name"].annotation)},
    "paper": preset_layer("paper"),
    "icm": {"curiosity": "icm"},
    "box": merge(LSTM, {"env": toy("Target"), "curiosity": "icm"}),
    "multi": merge(LSTM, {"env": toy("Target"), "env_args": {"kind": "multi"}}),
    "dict": {"env": toy("Sights"), "env_args": {"form": "both"}},
    "masked tree": merge(LSTM, {"env": cue("Tree"), "curiosity": "icm"}),
    "tasks": {"env": f"{cue('Large')},{cue('Small')}", "algo": "nstep-q"},
}


@pytest.mark.parametrize("settings", AGENTS.values(), ids=AGENTS)
def test_an_update_stays_on_the_device_and_is_the_same_every_time(settings):
    with fake_learner(merge(settings, SMALL), "cuda") as learner:
        watched_update(*learner)
    with fake_learner(merge(settings, SMALL), "meta") as (trainer, batch):
        _, second, third = (watched_update(trainer, batch, frames) for frames in range(3))
    assert second.calls == third.calls and len(second.calls) > 100


@pytest.mark.parametrize("device", ["cuda", "meta"])
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda loss: loss * loss.sum().item(), "a host read"),
        (lambda loss: loss if loss.sum() > 0 else -loss, "a host read"),
        (lambda loss: loss.cpu(), "a host read"),
        (lambda loss: loss + torch.zeros(loss.shape), "a device mismatch"),
        (lambda loss: loss + torch.zeros(loss.shape).to(loss.device), "an upload that waits"),
    ],
)
def test_a_mistake_in_a_loss_is_caught(monkeypatch, device, mistake, words):
    loss = Impala.loss
    monkeypatch.setattr(Impala, "loss", lambda *given: (mistake(loss(*given)[0]), {}))
    with fake_learner(SMALL, device) as learner, pytest.raises(AssertionError, match=words):
        watched_update(*learner)


@pytest.mark.parametrize(
    ("settings", "most"),
    [({}, 2329), ({"model": {"core": "lstm"}}, 11_222), (preset_layer("gpu") | {"model": {"core": "lstm"}}, 11_222)],
)
def test_an_update_takes_few_operations(settings, most):
    with fake_learner(settings, "meta") as learner:
        assert len(watched_update(*learner).calls) <= most


def test_a_graph_is_captured_once_for_each_shape_and_replayed_on_new_picks(monkeypatch):
    """A stand-in for CUDA's: capturing changes no tensor, and a replay calls again with what was captured."""
    plain, rig = (Rig("CartPole-v1", optim={"minibatch": 20, "segment": 8}) for _ in range(2))
    captures, results = [], []

    def train(buffer, picks):
        if captures and captures[-1].replay is None:
            metrics = results[0]._replace(values=torch.zeros_like(results[0].values))
            captures[-1].replay = lambda: metrics.values.copy_(graphed._in_place(buffer, picks).values)
            return metrics
        results.append(rig.trainer._gather_and_step(buffer, picks))
        return results[-1]

    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: captures.append(SimpleNamespace(replay=None)) or captures[-1])
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    for name in ("stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: contextlib.nullcontext())
    batch = stored(plain.unroll(), plain.spec, plain.device)
    graphed = rig.trainer._train = Graphed(train, rig.trainer.step.nets, rig.trainer.timer)
    addresses = [buffer.data_ptr() for buffer in rig.trainer.step.nets.buffers()]
    for frames in range(3):
        for trainer in (plain.trainer, rig.trainer):
            list(trainer.update(batch, frames * 100_000))
        assert rig.trainer.metrics() == plain.trainer.metrics()
    torch.testing.assert_close(rig.trainer.state(), plain.trainer.state(), atol=0, rtol=0)
    assert len(captures) == 2 and [buffer.data_ptr() for buffer in rig.trainer.step.nets.buffers()] == addresses
