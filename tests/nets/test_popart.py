import pytest
import torch

from impala.errors import UsageError
from impala.nets.all_reduce import AllReduce
from impala.nets.popart import ValueHead
from impala.optim.adam import Adam
from impala.spec import TASK, Actions, EnvSpec, Input
from impala.unroll import Unroll
from tests.builders import Rig

FEATURES = 5


def value_head(tasks=1, adaptive=True, centred=False):
    return ValueHead(FEATURES, tasks, AllReduce(), adaptive=adaptive, centred=centred, around_zero=False)


def minibatch(steps, column_tasks, tasks=1):
    inputs = {"observation": Input(kind="vector", shape=(1,), dtype="float32")}
    spec = EnvSpec(inputs=inputs, actions=Actions(kind="Discrete", sizes=(2,)), tasks=tasks)
    unroll = Unroll.zeros(spec, steps, len(column_tasks), 0)
    if tasks > 1:
        unroll.observation[TASK][:] = torch.tensor(column_tasks)
    return unroll


def rescale(head, unroll, target):
    with head.learning_from(unroll):
        head.rescale(target)


@pytest.mark.parametrize("offset", [0, 4, 40])  # With the largest, the floor decides the first scales.
def test_the_statistics_are_those_of_all_targets_so_far_with_a_floor_of_a_tenth_of_the_mean(offset):
    head = value_head()
    unroll = minibatch(7, [0, 0])
    mean = 0.0
    variance = 0.0
    for seen in range(5):
        target = torch.randn(7, 2) * (seen + 1) + offset
        rescale(head, unroll, target)
        mean_square = (seen * (variance + mean**2) + target.double().square().mean().item()) / (seen + 1)
        mean = (seen * mean + target.double().mean().item()) / (seen + 1)
        variance = max(mean_square - mean**2, (0.1 * mean) ** 2)
        assert head.mean.item() == pytest.approx(mean, abs=1e-4)
        assert head.scale.item() == pytest.approx(variance**0.5, rel=1e-4)


@pytest.mark.parametrize("tasks", [1, 2])
def test_only_valid_transitions_count(tasks):
    head = value_head(tasks)
    unroll = minibatch(3, [0, 0], tasks)
    unroll.first[:, 1] = True  # An idle column.
    unroll.first[3, 0] = True  # A reset.
    rescale(head, unroll, torch.tensor([[1.0, 50], [5, 50], [90, 50]]))
    assert head.mean[0] == 3
    assert head.scales[0] == 2


def test_each_task_keeps_its_values_and_an_absent_one_is_left_alone():
    head = value_head(tasks=3)
    torch.nn.init.normal_(head.linear.weight)
    unroll = minibatch(3, [2, 0], tasks=3)
    features = torch.randn(4 * 2, FEATURES)
    unit_deviation = torch.tensor([[-1.0], [0], [1]]) * 1.5**0.5
    target = unit_deviation * torch.tensor([1000, 0.1])

    rescale(head, unroll, target)
    before = head(features, unroll)
    rescale(head, unroll, 7 * target)
    assert head.scales.tolist() == pytest.approx([0.5, 1, 5000])
    torch.testing.assert_close(head(features, unroll), before, rtol=1e-4, atol=0)


def test_with_several_tasks_targets_that_are_not_one_for_each_step_are_refused():
    with pytest.raises(UsageError, match="a target for each step"):
        rescale(value_head(tasks=2), minibatch(3, [1, 0], tasks=2), torch.ones(6))


def test_a_centred_value_reaches_a_far_mean_return_in_a_hundred_steps():
    head = value_head(adaptive=False, centred=True)
    optimizer = Adam(dict(head.named_parameters()), eps=1e-6)
    unroll = minibatch(0, [0])
    for _ in range(100):
        head.zero_grad()
        error = (head(torch.zeros(1, FEATURES), unroll) + 1.5).square()
        error.backward()
        optimizer.step(torch.tensor(1e-3))
    assert error < 0.01


def test_rescaling_leaves_a_q_agents_action_values_as_they_were():
    rig = Rig("CartPole-v1", algo="nstep-q")
    unroll = rig.unroll()
    rig.update(unroll)
    before = rig.agent.action_values(unroll)
    scale = rig.agent.value.scale
    with rig.agent.learning_from(unroll):
        rig.agent.value.rescale(torch.tensor([-3000.0, 9000.0]))
    assert rig.agent.value.scale > 50 * scale
    torch.testing.assert_close(rig.agent.action_values(unroll), before)


@pytest.mark.parametrize("where", ["in a gradient step", "between steps"])
def test_a_new_scale_leaves_the_policy_and_the_values_as_they_were(where):
    rig = Rig("CartPole-v1", frames=1000)
    unroll = rig.unroll()
    rig.update(unroll)
    before = rig.agent(unroll)
    scale = rig.agent.value.scale
    if where == "between steps":
        rig.agent.value.rescale(torch.tensor([-3000.0, 9000.0]))
    else:
        unroll.reward.mul_(100)
        rig.update(unroll, frames=1000)  # At the run's last frame, the learning rate is zero.
    assert rig.agent.value.scale > 10 * scale
    assert before.value.abs().max() > 0
    torch.testing.assert_close(rig.agent(unroll), before, rtol=1e-4, atol=1e-4)
