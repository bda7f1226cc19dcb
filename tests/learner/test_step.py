"""One gradient step: its rewards, its gradient and its metrics."""

import math

import pytest
import torch

from impala.errors import Diverged
from tests.algorithms.by_hand import rig_with_policy, terms, unroll_of


@pytest.mark.parametrize(("option", "targets"), [(False, [2, 1]), (True, [1, 1])])
def test_a_reward_can_end_the_return(option, targets):
    rig = rig_with_policy(0.5, loss={"reward_ends_return": option, "discount": 1, "lam": 1})
    assert terms(rig, unroll_of(rig, 0.5, [1.0, 1.0]))["value_target"] == pytest.approx(targets)


def test_an_invalid_transition_has_no_gradient():
    rig = rig_with_policy(0.3)
    unroll = unroll_of(rig, 0.5, [1.0])
    unroll.first[1] = True
    assert rig.first_step(unroll)["grad_norm"] == 0


@pytest.mark.parametrize("cleared", [False, True], ids=["as usual", "after a user's zero_grad"])
@pytest.mark.parametrize("limit", [1e-3, 1e3])
def test_a_long_gradient_is_cut_to_the_limit_and_a_short_one_is_left(cleared, limit):
    rig = rig_with_policy(0.3, optim={"max_grad_norm": limit})
    if cleared:
        rig.agent.zero_grad()
    norm = rig.first_step(unroll_of(rig, 0.5, [1.0]))["grad_norm"]
    used = torch.cat([parameter.grad.flatten() for parameter in rig.agent.parameters()])
    assert 1e-3 < norm < 1e3
    assert used.norm().item() == pytest.approx(min(norm, limit))


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    rig = rig_with_policy(0.5)
    with pytest.raises(Diverged, match="not finite"):
        rig.update(unroll_of(rig, 0.5, [math.nan]))
    assert all(tensor.isfinite().all() for tensor in rig.learner.state().tensors.values())


def test_explained_variance_is_the_share_of_the_targets_variance_that_the_value_has(monkeypatch):
    rig = rig_with_policy(0.5, loss={"discount": 0})
    forward = rig.agent.forward
    value = torch.tensor([[5.0], [5.0], [7.0], [7.0], [0.0]])
    monkeypatch.setattr(rig.agent, "forward", lambda *inputs: forward(*inputs)._replace(value=value))
    metrics = rig.first_step(unroll_of(rig, 0.5, [0.0, 1.0, 2.0, 3.0]))
    assert metrics["explained_variance"] == pytest.approx(1 - 0.25 / 1.25, rel=1e-4)
