"""The Q agents, and the mistakes that published versions of them often make."""

import pytest
import torch

from tests.algorithms.by_hand import rig_with_policy, terms, unroll_of
from tests.builders import Rig, toy


def q_rig(algo, **settings):
    """Return an agent, and its target network, for which action 0 is worth 1 and action 1 is worth 3."""
    rig = rig_with_policy(0.5, value=2.0, algo=algo, **settings)
    rig.agent.policy.linear.bias.data[:] = torch.tensor([-1.0, 1.0])
    rig.learner.algorithm.begin_batch(0)
    return rig


@pytest.mark.parametrize(
    ("algo", "targets"),
    [("nstep-q", [1 + 0.5 * (1 + 0.5 * 3), 1 + 0.5 * 3]), ("one-step-q", [2.5, 2.5]), ("sarsa", [2.5, 1 + 0.5 * 1])],
)
def test_each_agent_has_its_own_target_and_keeps_the_last_transition(algo, targets):
    rig = q_rig(algo, loss={"discount": 0.5})
    unroll = unroll_of(rig, 0.5, [1.0, 1.0], terminal=False)
    unroll.action[:, 0] = torch.tensor([0, 1, 0])
    got = terms(rig, unroll)
    assert got["value_target"] == pytest.approx(targets)
    assert got["loss"] == pytest.approx([0.5 * (targets[0] - 1) ** 2, 0.5 * (targets[1] - 3) ** 2])


@pytest.mark.parametrize(("double", "target"), [(True, 1), (False, 3)])
def test_double_q_lets_the_agent_choose_and_the_target_network_value(double, target):
    rig = q_rig("one-step-q", loss={"discount": 1, "double": double})
    rig.agent.policy.linear.bias.data.neg_()
    assert terms(rig, unroll_of(rig, 0.5, [0.0], terminal=False))["value_target"] == [target]


def test_the_target_network_is_copied_by_frames_and_saved():
    rig = q_rig("nstep-q", loss={"target_frames": 1000})
    algorithm = rig.learner.algorithm
    unroll = unroll_of(rig, 0.5, [0.0])
    rig.agent.value.linear.bias.data += 10
    algorithm.begin_batch(999)

    resumed = Rig(toy("Counter"), algo="nstep-q", model={"scale_value": False}).learner
    resumed.restore(rig.learner.state())
    resumed.algorithm.begin_batch(999)
    assert resumed.algorithm.target.action_values(unroll)[0, 0].tolist() == [1, 3]

    algorithm.begin_batch(1003)  # Frames seldom land on a multiple of the interval.
    assert algorithm.target.action_values(unroll)[0, 0].tolist() == [11, 13]


def test_each_env_keeps_one_epsilon_which_the_learners_frames_anneal():
    rig = q_rig("sarsa", loss={"anneal_frames": 1000}, fleet={"envs": 600, "batch": 600, "unroll": 3})

    def epsilons(frames):
        rig.learner.algorithm.begin_batch(frames)
        rig.send_weights()
        of_each_step = 2 * rig.unroll().logits[1:, :, 0].exp()  # The worse of two actions has a probability of ε/2.
        assert of_each_step.equal(of_each_step[:1].expand(3, -1))
        return of_each_step[0]

    assert epsilons(0).tolist() == pytest.approx([1] * 600)
    halfway = epsilons(500)
    final = epsilons(1000)
    assert final.equal(epsilons(5000))
    torch.testing.assert_close(halfway, (1 + final) / 2)
    shares = [final.isclose(torch.tensor(value), atol=1e-5).float().mean() for value in (0.1, 0.01, 0.5)]
    assert shares == pytest.approx([0.4, 0.3, 0.3], abs=0.06)
