"""A3C, PPO, and what all the actor-critics share."""

import math
from statistics import fmean

import numpy as np
import pytest
import torch

from tests import toy_envs
from tests.algorithms.by_hand import rig_with_policy, terms, unroll_of
from tests.builders import Rig, toy

ACTOR_CRITICS = ["impala", "a3c", "ppo"]


@pytest.mark.parametrize(("pi", "reward", "loss"), [(0.9, 1, -1.2), (0.9, -1, 1.8), (0.1, 1, -0.2), (0.1, -1, 0.8)])
def test_ppo_takes_the_worse_of_the_clipped_and_the_plain_surrogate(pi, reward, loss):
    rig = rig_with_policy(pi, algo="ppo")
    assert terms(rig, unroll_of(rig, 0.5, [float(reward)]))["policy_loss"] == pytest.approx([loss])


def test_a3c_uses_the_n_step_return_with_no_correction():
    rig = rig_with_policy(0.2, value=4.0, algo="a3c", loss={"discount": 0.5})
    got = terms(rig, unroll_of(rig, 0.8, [1.0, 1.0], terminal=False))
    assert got["policy_loss"] == pytest.approx([-math.log(0.2) * (2.5 - 4), -math.log(0.2) * (3 - 4)])


@pytest.mark.parametrize("algo", ACTOR_CRITICS)
def test_kl_is_the_divergence_from_the_behaviour_policy(algo):
    rig = rig_with_policy(0.5, algo=algo)
    unroll = unroll_of(rig, 0.75, [0.0] * 4)
    unroll.action[3] = 1
    expected = 0.75 * math.log(0.75 / 0.5) + 0.25 * math.log(0.25 / 0.5)
    assert fmean(terms(rig, unroll)["kl"]) == pytest.approx(expected)


@pytest.mark.parametrize("algo", ACTOR_CRITICS)
@pytest.mark.parametrize("kind", ["box", "multi"])
def test_the_env_gets_actions_in_bounds_and_the_unroll_the_raw_sample(algo, kind):
    rig = Rig(toy("Target"), env_args={"kind": kind}, algo=algo, fleet={"envs": 1, "unroll": 200})
    rig.shake()
    toy_envs.GIVEN.clear()
    unroll = rig.unroll()
    raw = unroll.action[:-1][unroll.valid].numpy()
    expected = np.clip(2.5 + 2.5 * raw, 0, 5) if kind == "box" else raw + np.array([1, -1])
    np.testing.assert_allclose(np.array(toy_envs.GIVEN), expected, atol=1e-6)
    assert abs(raw).max() > 1

    log_prob = rig.agent.policy.log_prob(rig.agent(unroll).logits, unroll.action)
    behaviour_log_prob = rig.agent.policy.log_prob(unroll.logits, unroll.action)
    torch.testing.assert_close(log_prob, behaviour_log_prob, atol=1e-5, rtol=0)


def test_the_spread_of_box_actions_is_logged():
    rig = Rig(toy("Target"))
    rig.agent.policy.log_std.data[:] = torch.tensor([0.1, 0.2, 0.6]).log()
    assert rig.first_step(rig.unroll())["action_std"] == pytest.approx(0.3)
