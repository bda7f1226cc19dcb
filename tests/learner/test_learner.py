"""How a learner cuts up a batch, and what it says about its own tensors."""

from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
from torch import nn

from impala.algorithms.impala import Impala
from impala.build.resolve import resolve
from impala.errors import Diverged
from impala.learner.divergence import check_sound
from impala.learner.interface import Roles
from impala.learner.learner import make_learner
from impala.stats import Progress, WarmUp
from impala.unroll import Unroll
from tests.builders import Rig, toy


def step_numbers(minibatch):
    return minibatch.observation["observation"][:-1, :, 1]


def test_each_pass_trains_on_every_transition_once():
    optim = {"segment": 5, "minibatch": 12, "passes": 2}
    rig = Rig(toy("Counter"), env_args={"lengths": [99]}, fleet={"unroll": 12}, optim=optim)
    minibatches = rig.minibatches(rig.unroll())
    assert [tuple(minibatch.valid.shape) for minibatch in minibatches] == [(4, 3)] * 6
    steps = torch.cat([step_numbers(minibatch).flatten() for minibatch in minibatches])
    assert sorted(steps.tolist()) == sorted(list(range(12)) * 6)


@pytest.mark.parametrize(("steps", "asked", "length"), [(101, 64, 51), (101, 16, 15), (37, 32, 19), (128, 20, 16)])
def test_an_unroll_of_any_length_is_trained_on_whole_in_segments_near_the_length_asked_for(steps, asked, length):
    fleet = {"unroll": steps, "envs": 1, "batch": 1}
    rig = Rig(toy("Counter"), env_args={"lengths": [999]}, fleet=fleet, optim={"segment": asked, "passes": 1})
    [minibatch] = rig.minibatches(rig.unroll())
    seen = step_numbers(minibatch)
    assert len(seen) == length
    assert set(seen.flatten().tolist()) == set(range(steps))
    assert seen.numel() - steps < seen.shape[1]


@pytest.mark.parametrize(("stop_after", "steps"), [(99, 12), (5, 5)])
def test_an_update_steps_on_every_minibatch_unless_it_is_stopped(stop_after, steps):
    rig = Rig("CartPole-v1", optim={"minibatch": 128, "segment": 8, "passes": 4})
    calls = iter(range(1, 100))
    rig.learner.update(rig.batch(rig.unroll()), Progress(), lambda: next(calls) == stop_after)
    assert {int(count) for count in rig.learner.step.optimizer.state["steps"].values()} == {steps}


def test_the_progress_sets_the_learning_rate():
    rig = Rig("CartPole-v1", frames=600, optim={"lr": 0.008}, fleet={"unroll": 4})
    batch = rig.batch(rig.unroll())
    assert rig.learner.update(batch, Progress(frames=300)).means()["lr"] == pytest.approx(0.004)
    warming_up = Progress(frames=300, warm_up=WarmUp(start=300, length=30, lr=0.001))
    assert rig.learner.update(batch, warming_up).means()["lr"] == pytest.approx(0.001)


@pytest.mark.parametrize("algo", ["impala", "nstep-q"])
def test_idle_columns_change_nothing_that_is_learned(algo):
    """This covers the normaliser, the centring, PopArt and curiosity at once."""
    settings = {
        "algo": algo,
        "curiosity": "icm",
        "model": {"center_features": True},
        "fleet": {"unroll": 16},
        "optim": {"minibatch": 999, "segment": 16, "name": "rmsprop"},
    }
    plain = Rig("CartPole-v1", **settings)
    padded = Rig("CartPole-v1", **settings)
    unroll = plain.unroll()
    idle = Unroll.zeros(plain.spec, 16, 5, 0, infos=unroll.info.shape[-1])
    idle = replace(idle, first=~idle.first, real=~idle.real)
    joined = {}
    for name, value in unroll.tensors().items():
        column_axis = 0 if name in ("previous_action", "state") else 1
        joined[name] = torch.cat([value, idle.tensors()[name]], column_axis)

    plain.update(unroll)
    padded.update(Unroll.from_tensors(joined))
    torch.testing.assert_close(padded.learner.state().tensors, plain.learner.state().tensors, rtol=1e-3, atol=1e-4)


class MisleadingNames(Impala):
    def __init__(self, agent, settings):
        super().__init__(agent, settings)
        self.head_for_torsos = nn.Linear(2, 2)


def misleading_torso(shape):
    value = nn.Sequential(OrderedDict(linear=nn.Linear(8, 8)))
    return nn.Sequential(OrderedDict(policy=nn.Linear(shape[0], 8), value=value))


@pytest.fixture
def misleading_plan():
    model = {"torso": f"{__name__}:misleading_torso", "separate_value": False}
    return resolve(
        {"env": "CartPole-v1", "optim": {"name": "muon"}, "algo": f"{__name__}:MisleadingNames", "model": model}
    )


def test_muon_takes_layers_by_their_role_whatever_their_names_and_a_resumed_run_keeps_its_own(misleading_plan):
    learner = make_learner(*misleading_plan)
    matrices = ("algorithm.agent.torsos.0.policy.weight", "algorithm.agent.torsos.0.value.linear.weight")
    assert learner.state().roles.muon == matrices
    assert set(learner.step.optimizer.state["momentum"]) == set(matrices)

    stored = Roles(muon=(*matrices, "algorithm.head_for_torsos.weight"))
    assert set(make_learner(*misleading_plan, roles=stored).step.optimizer.state["momentum"]) == set(stored.muon)


def test_only_the_value_heads_weights_may_be_enormous(misleading_plan):
    learner = make_learner(*misleading_plan)
    state = learner.state()
    learner.agent.value.linear.weight.data.fill_(1e5)
    check_sound(state.tensors, state.roles.bounded)
    check_sound(learner.weights().tensors, learner.weights().bounded)

    learner.agent.torsos.get_parameter("0.value.linear.weight").data.fill_(1e5)
    with pytest.raises(Diverged, match="has grown to 1e\\+05"):
        check_sound(state.tensors, state.roles.bounded)
    with pytest.raises(Diverged, match="has grown to 1e\\+05"):
        check_sound(learner.weights().tensors, learner.weights().bounded)


def test_a_tensor_of_any_role_that_is_not_finite_is_a_divergence():
    with pytest.raises(Diverged, match="scale is not finite"):
        check_sound({"empty": torch.zeros(0), "scale": torch.tensor([1, torch.inf])}, bounded=())
