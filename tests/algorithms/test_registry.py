"""What must hold for every algorithm, a user's included."""

import copy

import pytest
import torch

import impala
from impala.algorithms.registry import ALGORITHMS
from impala.errors import UsageError
from tests.algorithms.by_hand import rig_with_policy, terms
from tests.builders import Rig, cue, toy


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize(("ending", "target"), [("terminated", 7), ("truncated", 7 + 0.5 * 2)])
def test_every_algorithm_bootstraps_at_a_time_limit_and_only_there(algo, ending, target):
    env_args = {"lengths": [1], "endings": [ending]}
    rig = rig_with_policy(0.5, 2.0, algo=algo, env_args=env_args, fleet={"envs": 1}, loss={"discount": 0.5})
    rig.learner.algorithm.begin_batch(0)
    rig.send_weights()
    assert terms(rig, rig.unroll())["value_target"][0] == pytest.approx(target)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_algorithm_trains_every_weight_with_an_lstm_and_curiosity(algo):
    rig = Rig("CartPole-v1", algo=algo, curiosity="icm", model={"core": "lstm"}, fleet={"unroll": 16})
    trained = {name: value for name, value in rig.learner.step.nets.named_parameters() if value.requires_grad}
    before = copy.deepcopy(trained)
    for frames in range(2):
        rig.update(rig.unroll(), frames)
    assert [name for name, value in trained.items() if value.equal(before[name])] == []
    assert {"algorithm.agent.core.from_state.weight", "icm.ahead.0.weight"} < set(trained)


def test_curiosity_adds_to_valid_rewards_only_and_never_to_scores():
    rig = Rig(toy("Counter"), curiosity="icm", icm={"env_reward_weight": 0}, loss={"discount": 0})
    unroll = rig.unroll()
    _, got = rig.loss(unroll)
    assert (got["curiosity_bonus"] > 0).equal(unroll.valid)
    torch.testing.assert_close(got["value_target"][unroll.valid], got["curiosity_bonus"][unroll.valid])
    assert set(rig.episodes(unroll)[0]) == {(7.0, 3)}


class RewardRegression(impala.Algorithm):
    """Uses the value head as the manual describes it, and reports the scale that it is given."""

    def loss(self, unroll, moves):
        _, value, _ = self.agent(unroll)
        self.agent.value.rescale(moves.reward)
        scale = self.agent.value.scale
        return ((value[:-1] - moves.reward) / scale).square(), {"scale": scale.expand_as(moves.reward)}


@pytest.mark.parametrize(("env", "deviations"), [(cue("Cue"), [2]), (f"{cue('Large')},{cue('Small')}", [2, 30])])
def test_a_users_loss_gets_the_scale_of_each_columns_task(env, deviations):
    fleet = {"envs": 2, "batch": 2, "unroll": 4}
    rig = Rig(env, algo=f"{__name__}:RewardRegression", fleet=fleet, optim={"segment": 4})
    unroll = rig.unroll()
    unroll.first[1:] = False
    unroll.reward[1:] = torch.tensor([[1.0], [-1], [1], [-1]]) * torch.tensor(deviations)
    assert rig.first_step(unroll)["scale"] == pytest.approx(sum(deviations) / len(deviations))
    assert rig.agent.value.scales.tolist() == pytest.approx(deviations)


class OneNumber(impala.Algorithm):
    def loss(self, unroll, moves):
        return self.agent(unroll).value.mean(), {}


def test_a_loss_of_the_wrong_shape_is_refused_by_name():
    rig = Rig(toy("Counter"), algo=f"{__name__}:OneNumber")
    with pytest.raises(UsageError, match=r"'loss' should be a tensor with a value for each step"):
        rig.update(rig.unroll())
