"""The learner's update as a GPU would run it, on fake tensors. `test_fake_gpu.py` runs these in their own process."""

import pytest
import torch

from impala.algorithms.impala import Impala
from impala.config.defaults import merge
from impala.nets.user_modules import UserCore
from tests.builders import toy
from tests.fake_gpu import fake_learner, watched_update
from tests.gpu_agents import AGENTS

SMALL = {"atari": {"screen_size": 36}, "fleet": {"unroll": 4, "envs": 3, "batch": 3}, "optim": {"passes": 1}}


@pytest.mark.parametrize("settings", AGENTS.values(), ids=AGENTS)
def test_an_update_stays_on_the_device_and_is_the_same_every_time(monkeypatch, settings):
    monkeypatch.setattr(UserCore, "_try_memory", lambda *_: None)  # It needs real numbers, and is no part of an update.
    with fake_learner(merge(settings, SMALL), "cuda") as (learner, batch):
        watched_update(learner, batch)
    with fake_learner(merge(settings, SMALL), "meta") as (learner, batch):
        watched_update(learner, batch, frames=0)
        second = watched_update(learner, batch, frames=1)
        third = watched_update(learner, batch, frames=2)
    assert second == third
    assert len(second) > 100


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
    monkeypatch.setattr(Impala, "loss", lambda self, unroll, transitions: (mistake(transitions.reward), {}))
    settings = merge(SMALL, {"env": toy("Counter")})
    with fake_learner(settings, device) as (learner, batch), pytest.raises(AssertionError, match=words):
        watched_update(learner, batch)


@pytest.mark.parametrize(("settings", "most"), [({}, 3666), ({"model": {"core": "lstm"}}, 9474)])
def test_an_update_takes_no_more_operations_than_the_manual_says(settings, most):
    with fake_learner(settings, "meta") as (learner, batch):
        assert len(watched_update(learner, batch)) <= most


@pytest.mark.parametrize(("precision", "is_allowed"), [("auto", True), ("fp32", False)])
def test_fp32_rules_out_tf32(precision, is_allowed):
    backends = (torch.backends.cudnn, torch.backends.cuda.matmul)
    for backend in backends:
        backend.allow_tf32 = True
    with fake_learner({"env": toy("Counter"), "model": {"precision": precision}}, "cuda"):
        assert [backend.allow_tf32 for backend in backends] == [is_allowed] * 2
        assert (torch.backends.cudnn.conv.fp32_precision == "tf32") == is_allowed
