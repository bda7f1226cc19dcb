"""The comparison of the actors' logits with the learner's."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from impala.errors import RunError
from impala.evaluation.agreement import check_agreement
from impala.learner.data.buffer import stored
from impala.stats import Progress
from impala.system.seeds import seeded
from tests.builders import Rig, cue, toy

ROUNDED = {"model": {"precision": "auto"}, "fleet": {"weights": "bf16"}}


class Restless(nn.Linear):
    """A torso that misbehaves in the way that the class's `fault` names."""

    fault = "none"

    def __init__(self, shape):
        super().__init__(shape[0], 16)
        self.gain = 1.0
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x = super().forward(x) * self.gain
        if self.fault == "random":
            return x * torch.rand(x.shape)
        if self.fault == "batch":
            return x - x.mean(0)
        return x


def rig_with(env, rounded, **settings):
    rounding = ROUNDED if rounded else {"model": {}, "fleet": {}}
    model = rounding["model"] | settings.pop("model", {})
    fleet = rounding["fleet"] | {"unroll": 24} | settings.pop("fleet", {})
    return Rig(env, model=model, fleet=fleet, **settings)


def restless_rig(rounded, env="CartPole-v1", **settings):
    return rig_with(env, rounded, model={"torso": f"{__name__}:Restless"}, **settings)


def check(rig):
    return check_agreement(rig.agent, stored(rig.unroll(), rig.spec, rig.device), rig.config)


def actors_torso(rig):
    return next(module for module in rig.acting_agent.modules() if isinstance(module, Restless))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Breakout", {"fleet": {"envs": 1, "batch": 1}}),
        ("Pendulum-v1", {"model": {"core": "lstm", "initial_std": 0.1}, "optim": {"lstm_segment": 7}}),
        (cue("Tree"), {}),
        (cue("Masked"), {"algo": "nstep-q", "model": {"core": "lstm"}}),
        (cue("Party"), {}),
        (cue("vector"), {"env_args": {"mode": "SameStep"}, "fleet": {"envs": 4, "batch": 4}}),
        (toy("Constant"), {"fleet": {"unroll": 1}}),
    ],
)
@pytest.mark.parametrize("bf16_side", ["learner", "actor"])
def test_rounding_raises_no_alarm_for_new_weights_or_for_large_logits(monkeypatch, env, settings, bf16_side):
    has_bf16 = iter([bf16_side == "learner", bf16_side == "actor"])  # The learner's agent is built first.
    monkeypatch.setattr("impala.nets.agent._has_bf16", lambda _: next(has_bf16, False))
    rig = rig_with(env, rounded=True, **settings)
    assert rig.agent.dtype != rig.acting_agent.dtype
    assert check(rig) < 1e-3

    rig.learner.update(stored(rig.unroll(), rig.spec, rig.device), Progress(frames=10**7))
    with torch.no_grad():
        for weights in rig.agent.policy.parameters():
            weights *= 1000 if weights.ndim > 1 else 1
    rig.send_weights()
    rig.unroll()  # Its first row was played with the earlier weights.
    assert check(rig) < 1


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("algo", ["impala", "sarsa"])
@pytest.mark.parametrize(("fault", "cause"), [("random", "draws random numbers"), ("batch", "other rows")])
def test_a_torso_that_acts_and_learns_differently_is_found_in_a_new_policy(monkeypatch, rounded, algo, fault, cause):
    monkeypatch.setattr(Restless, "fault", fault)
    with pytest.raises(RunError, match=f"disagree.*{cause}"):
        check(restless_rig(rounded, algo=algo))


@pytest.mark.parametrize(("rounded", "gain"), [(False, 1.02), (True, 1.3)])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_an_actor_with_other_code_is_found(env, rounded, gain):
    rig = restless_rig(rounded, env)
    actors_torso(rig).gain = gain
    with pytest.raises(RunError, match="other code"):
        check(rig)


def test_a_q_agents_actor_with_other_code_is_found_once_it_has_a_best_action():
    rig = restless_rig(rounded=True, algo="sarsa")
    rig.agent.policy.annealed.fill_(0.5)
    rig.send_weights()
    assert check(rig) < 1e-3
    actors_torso(rig).gain = -1.0
    with pytest.raises(RunError, match="other code"):
        check(rig)


class Unregistered(nn.Module):
    """Its layer is in a plain list, so no checkpoint holds it. It serves as a torso or as an encoder."""

    def __init__(self, _):
        super().__init__()
        self.layers = [nn.Linear(4, 16)]

    def forward(self, x):
        return self.layers[0](x)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("setting", ["torso", "encoder"])
def test_random_values_that_no_checkpoint_holds_are_found_even_if_the_actor_drew_the_same(setting, seed):
    with seeded(seed):  # As in a serial run.
        rig = rig_with("CartPole-v1", rounded=False, seed=seed, model={setting: f"{__name__}:Unregistered"})
    with pytest.raises(RunError, match="no checkpoint would hold"):
        check(rig)


def test_it_moves_no_generator_and_no_tensor():
    rig = restless_rig(rounded=True, algo="sarsa")
    batch = stored(rig.unroll(), rig.spec, rig.device)

    def everything():
        tensors = {name: value.tolist() for name, value in rig.learner.state().tensors.items()}
        return tensors, random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = everything()
    check_agreement(rig.agent, batch, rig.config)
    assert everything() == before
    assert all(isinstance(weights, nn.Parameter) for weights in rig.agent.parameters())
