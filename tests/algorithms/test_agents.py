"""The agents other than IMPALA, the LSTM, and the mistakes that published versions of them often make."""

import math

import numpy as np
import pytest
import torch
from torch import distributions

from impala.algorithms.q_learning import action_values
from impala.algorithms.registry import ALGORITHMS
from impala.nets.cores import LSTM
from impala.nets.heads import Gaussian, MultiCategorical
from tests import toy_envs
from tests.algorithms.test_impala import metrics, rig_with_policy, unroll_of
from tests.builders import Rig, toy

Q_AGENTS = [name for name, algorithm in ALGORITHMS.items() if algorithm.epsilon_greedy]
ACTOR_CRITICS = [name for name in ALGORITHMS if name not in Q_AGENTS]


def q_rig(algo, **settings):
    """An agent, and its target network, for which action 0 is worth 1 and action 1 is worth 3."""
    rig = rig_with_policy(0.5, value=2.0, algo=algo, **settings)
    rig.agent.policy.linear.bias.data[:] = torch.tensor([-1.0, 1.0])
    rig.trainer.algorithm.begin_batch(0)
    return rig


@pytest.mark.parametrize(
    ("algo", "targets"),
    [("nstep-q", [1 + 0.5 * (1 + 0.5 * 3), 1 + 0.5 * 3]), ("one-step-q", [2.5, 2.5]), ("sarsa", [2.5, 1 + 0.5 * 1])],
)
def test_q_targets_and_sarsa_keeps_the_last_transition(algo, targets):
    rig = q_rig(algo)
    unroll = unroll_of(rig, 0.5, [1.0, 1.0], terminal=False)
    unroll.action[:, 0] = torch.tensor([0, 1, 0])
    got = metrics(rig, unroll, discount=0.5)
    assert got["value_target"] == pytest.approx(targets)
    assert got["loss"] == pytest.approx([0.5 * (targets[0] - 1) ** 2, 0.5 * (targets[1] - 3) ** 2])


@pytest.mark.parametrize(("double", "target"), [(True, 1), (False, 3)])
def test_double_q_lets_the_agent_choose_and_the_target_network_value(double, target):
    rig = q_rig("one-step-q")
    rig.agent.policy.linear.bias.data.neg_()
    assert metrics(rig, unroll_of(rig, 0.5, [0.0], terminal=False), discount=1, double=double)["value_target"] == [
        target
    ]


def test_the_target_network_is_copied_by_frames_and_saved():
    rig = q_rig("nstep-q", loss={"target_frames": 1000})
    algorithm, unroll = rig.trainer.algorithm, unroll_of(rig, 0.5, [0.0])
    rig.agent.value.linear.bias.data += 10
    algorithm.begin_batch(999)
    resumed = Rig(toy("Counter"), algo="nstep-q", model={"scale_value": False})
    resumed.trainer.restore(rig.trainer.state())
    resumed.trainer.algorithm.begin_batch(999)
    assert action_values(resumed.trainer.algorithm.target, unroll)[0, 0].tolist() == [1, 3]
    algorithm.begin_batch(1003)  # Not a multiple.
    assert action_values(algorithm.target, unroll)[0, 0].tolist() == [11, 13]


def test_each_env_keeps_one_epsilon_which_the_learners_frames_anneal():
    rig = q_rig("sarsa", loss={"anneal_frames": 1000}, fleet={"envs": 600, "batch": 600, "unroll": 3})

    def epsilons(frames):
        rig.trainer.algorithm.begin_batch(frames)
        rig.send_weights()
        of_each_step = 2 * rig.unroll().logits[1:, :, 0].exp()
        assert of_each_step.equal(of_each_step[:1].expand(3, -1))
        return of_each_step[0]

    start, halfway, final, later = (epsilons(frames) for frames in (0, 500, 1000, 5000))
    assert start.tolist() == pytest.approx([1] * 600) and final.equal(later)
    torch.testing.assert_close(halfway, (1 + final) / 2)
    shares = [final.isclose(torch.tensor(value), atol=1e-5).float().mean() for value in (0.1, 0.01, 0.5)]
    assert shares == pytest.approx([0.4, 0.3, 0.3], abs=0.06)


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize(("ending", "target"), [("terminated", 7), ("truncated", 7 + 0.5 * 2)])
def test_every_agent_bootstraps_at_a_time_limit_and_only_there(algo, ending, target):
    rig = rig_with_policy(0.5, 2.0, algo=algo, env_args={"lengths": [1], "endings": [ending]}, fleet={"envs": 1})
    rig.trainer.algorithm.begin_batch(0)
    rig.send_weights()
    assert metrics(rig, rig.unroll(), discount=0.5, reward_clip="none")["value_target"][0] == pytest.approx(target)


@pytest.mark.parametrize(("pi", "reward", "loss"), [(0.9, 1, -1.2), (0.9, -1, 1.8), (0.1, 1, -0.2), (0.1, -1, 0.8)])
def test_ppo_takes_the_worse_of_the_clipped_and_the_plain_surrogate(pi, reward, loss):
    rig = rig_with_policy(pi, algo="ppo")
    assert metrics(rig, unroll_of(rig, 0.5, [float(reward)]))["policy_loss"] == pytest.approx([loss])


def test_a3c_uses_the_n_step_return_with_no_correction():
    rig = rig_with_policy(0.2, value=4.0, algo="a3c")
    got = metrics(rig, unroll_of(rig, 0.8, [1.0, 1.0], terminal=False), discount=0.5)
    assert got["policy_loss"] == pytest.approx([-math.log(0.2) * (2.5 - 4), -math.log(0.2) * (3 - 4)])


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

    policy = rig.agent.policy
    log_ratio = policy.log_prob(rig.agent(unroll).logits, unroll.action) - policy.log_prob(unroll.logits, unroll.action)
    assert log_ratio.abs().max() < 1e-5


def test_the_heads_agree_with_torchs_distributions():
    logits, generator = torch.randn(5, 3, 6), torch.Generator()
    head = Gaussian(1, 3)
    action, normal = head.sample(logits, generator), distributions.Normal(logits[..., :3], logits[..., 3:].exp())
    torch.testing.assert_close(head.log_prob(logits, action), normal.log_prob(action).sum(-1))
    torch.testing.assert_close(head.entropy(logits), normal.entropy().sum(-1))

    head = MultiCategorical(1, (2, 4))
    action = head.sample(logits, generator)
    first, second = (distributions.Categorical(logits=part) for part in logits.split([2, 4], -1))
    expected = first.log_prob(action[..., 0]) + second.log_prob(action[..., 1])
    torch.testing.assert_close(head.log_prob(logits, action), expected)
    torch.testing.assert_close(head.entropy(logits), first.entropy() + second.entropy())


@pytest.mark.parametrize(
    ("env", "env_args"),
    [
        (toy("Counter"), {"lengths": [7, 4], "endings": ["terminated", "truncated"]}),
        ("Pendulum-v1", {"max_episode_steps": 13}),
        ("impala/Waypoints-v0", {}),
    ],
)
def test_with_an_lstm_the_learners_logits_equal_the_behaviour_logits(env, env_args):
    rig = Rig(env, env_args=env_args, model={"core": "lstm"}, fleet={"unroll": 30})
    rig.shake()
    unrolls = [rig.unroll() for _ in range(5)]
    for unroll in unrolls:
        torch.testing.assert_close(rig.agent(unroll).logits, unroll.logits, atol=1e-5, rtol=1e-5)
        for minibatch in rig.minibatches(unroll):
            torch.testing.assert_close(rig.agent(minibatch).logits, minibatch.logits, atol=1e-5, rtol=1e-5)
    unrolls[1].state.zero_()
    assert not rig.agent(unrolls[1]).logits.allclose(unrolls[1].logits, atol=1e-4)


@pytest.mark.parametrize(("unroll", "asked", "steps"), [(30, 8, 6), (30, 0, 30), (30, 99, 30), (31, 8, 8)])
def test_an_lstm_trains_on_segments_from_the_state_that_the_actor_had(unroll, asked, steps):
    settings = {"model": {"core": "lstm"}, "fleet": {"unroll": unroll}, "optim": {"lstm_segment": asked}}
    rig = Rig("Breakout", atari={"max_game_frames": 200, "screen_size": 36}, **settings)
    rig.shake()
    for minibatch in [minibatch for _ in range(3) for minibatch in rig.minibatches(rig.unroll())]:
        assert len(minibatch.valid) == steps
        with torch.no_grad():
            torch.testing.assert_close(rig.agent(minibatch).logits, minibatch.logits, atol=1e-5, rtol=1e-5)


def test_the_lstms_gradients_match_finite_differences():
    core = LSTM(2, 3).double()
    first = torch.zeros(5, 2, dtype=torch.bool)
    first[[0, 3], [0, 1]] = True

    def run(inputs, state, weight):
        return torch.func.functional_call(core, {"from_state.weight": weight}, (inputs, first, state))

    given = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 2, 2), (2, 6), (12, 3))]
    assert torch.autograd.gradcheck(run, given)


def test_the_lstm_is_torchs_own_and_forgets_at_an_episodes_start():
    core = Rig("CartPole-v1", model={"core": "lstm", "core_size": 5}).agent.core
    reference = torch.nn.LSTM(core.from_input.in_features, 5)
    order = torch.arange(20).view(4, 5)[[0, 1, 3, 2]].flatten()
    weights = core.from_input.weight, core.from_state.weight, core.from_input.bias, torch.zeros(20)
    reference.load_state_dict({name: value[order] for name, value in zip(reference.state_dict(), weights, strict=True)})
    inputs, first = torch.randn(9, 2, core.from_input.in_features), torch.zeros(9, 2, dtype=torch.bool)
    first[4] = True
    torch.testing.assert_close(core(inputs, first, torch.randn(2, 10))[0][4:], reference(inputs[4:])[0])


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_agent_trains_every_weight_with_an_lstm_and_curiosity(algo):
    rig = Rig("CartPole-v1", algo=algo, curiosity="icm", model={"core": "lstm"})
    trained = {name: value for name, value in rig.trainer.step.nets.named_parameters() if value.requires_grad}
    before = {name: value.clone() for name, value in trained.items()}
    for frames in range(2):
        list(rig.steps(rig.unroll(), frames))
    assert [name for name, value in trained.items() if value.equal(before[name])] == []
    assert {"algorithm.agent.core.from_state.weight", "icm.ahead.0.weight"} < set(trained)


def test_curiosity_adds_to_valid_rewards_only_and_never_to_scores():
    rig = Rig(toy("Counter"), curiosity="icm", icm={"env_reward_weight": 0}, loss={"discount": 0})
    unroll = rig.unroll()
    _, got = rig.loss(unroll)
    assert (got["curiosity_bonus"] > 0).equal(unroll.valid)
    torch.testing.assert_close(got["value_target"][unroll.valid], got["curiosity_bonus"][unroll.valid])
    assert set(rig.episodes(unroll)[0]) == {(7.0, 3)}


def test_a_torsos_buffers_travel_with_its_weights():
    rig = Rig("CartPole-v1", model={"torso": toy("restless_torso")})
    list(rig.steps(rig.unroll(), frames=0))
    rig.send_weights()
    ours, theirs = rig.agent.torsos[0][1], rig.acting_agent.torsos[0][1]
    assert ours.running_mean.any() and ours.running_mean.equal(theirs.running_mean)
    assert theirs.num_batches_tracked == ours.num_batches_tracked > 0
