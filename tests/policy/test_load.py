"""`load_policy` and the methods of a `Policy`."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.vector.utils import concatenate, create_empty_array

import impala
from impala.policy.load import Policy
from tests.builders import cue, toy
from tests.policy.checkpoints import saved, trained, untrained


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"algo": "nstep-q"}),
        ("Pendulum-v1", {"model": {"core": "lstm"}}),
        (toy("Target"), {"env_args": {"kind": "multi"}}),
        (toy("Match"), {"env_args": {"form": "discrete"}, "model": {"core": "lstm"}}),
        (toy("Sights"), {"env_args": {"form": "both"}}),
    ],
)
def test_a_policy_loads_without_its_env_and_treats_a_batch_as_separate_episodes(tmp_path, monkeypatch, env, settings):
    path = saved(untrained(env, **settings), tmp_path / "agent")
    space = impala.load_policy(path).make_env().observation_space
    space.seed(0)
    monkeypatch.delattr(env.replace(":", ".") if ":" in env else "gymnasium.make")
    together = impala.load_policy(path)
    alone = [impala.load_policy(path) for _ in range(3)]
    rewards = np.float32([0, 1, -1])
    for step in range(4):
        observations = [space.sample() for _ in alone]
        batch = concatenate(space, observations, create_empty_array(space, 3))
        for method in (Policy.value, Policy.probabilities, partial(Policy.act, greedy=True)):
            singly = [method(*given) for given in zip(alone, observations, rewards, strict=True)]
            np.testing.assert_allclose(method(together, batch, rewards), singly, atol=1e-5)
        together.reset(where=np.arange(3) == step % 3)
        alone[step % 3].reset()


def test_the_value_and_the_probabilities_are_those_of_the_task(tmp_path):
    run = trained(tmp_path, toy("Match"), frames=15_000, loss={"discount": 0}, env_args={"pay": 5})
    policy = impala.load_policy(run)
    assert policy.value(np.eye(3)) == pytest.approx([5] * 3, abs=0.3)
    assert policy.probabilities(np.eye(3)) == pytest.approx(np.eye(3), abs=0.05)


def test_a_q_agent_explores_with_an_epsilon_of_one_percent():
    policy = Policy(untrained("CartPole-v1", algo="sarsa"))
    assert sorted(policy.probabilities(np.ones(4))) == pytest.approx([0.005, 0.995], abs=1e-6)


def test_a_seed_repeats_the_actions_and_loading_moves_no_generator():
    checkpoint = untrained("CartPole-v1")
    before = torch.get_rng_state()
    policy = Policy(checkpoint)
    assert torch.get_rng_state().equal(before)

    def actions(seed):
        policy.reset(seed)
        return policy.act(np.zeros((40, 4))).tolist()

    assert actions(1) == actions(1) != actions(2)


def test_a_mask_is_heeded_by_a_policy_that_was_trained_without_one():
    policy = Policy(untrained(cue("Cue")))
    assert {policy.act(0, mask=[0, 0, 1]) for _ in range(20)} == {2}
    assert policy.probabilities(0, mask=[0, 0, 1]).tolist() == [0, 0, 1]


def test_a_flat_mask_is_read_in_the_order_of_the_env_that_gave_it(monkeypatch):
    policy = Policy(untrained("tests.policy.envs:TwoHands"))
    monkeypatch.setattr("tests.policy.envs.TwoHands.order", ("right", "left"))
    observation, _ = policy.make_env().reset()
    assert policy.act(observation) == {"left": 0, "right": 2}


def test_a_policy_that_was_trained_with_a_mask_refuses_to_act_without_one():
    policy = Policy(untrained(cue("Masked")))
    for method in (policy.act, policy.probabilities):
        with pytest.raises(ValueError, match="pass the env's mask as mask="):
            method(0)
    assert policy.probabilities(0, mask=None).all()
    assert np.isfinite(policy.value(0))


@pytest.mark.parametrize("method", [Policy.act, Policy.value, Policy.probabilities])
@pytest.mark.parametrize("number", [np.nan, np.inf, -1e30])
def test_numbers_that_training_would_refuse_are_refused(method, number):
    policy = Policy(untrained("CartPole-v1", model={"core": "lstm"}))
    for observation in ([0, number, 0, 0], [[0, 0, 0, 0], [0, 0, number, 0]]):
        with pytest.raises(ValueError, match="observation of CartPole-v1 is NaN, infinite or enormous"):
            method(policy, np.array(observation))
    with pytest.raises(ValueError, match="reward of CartPole-v1 is NaN, infinite or enormous"):
        method(policy, np.zeros(4), number)


@pytest.mark.parametrize(
    ("env", "observation", "message"),
    [
        ("CartPole-v1", np.zeros(5), r"should have the shape \(4,\)"),
        ("CartPole-v1", np.zeros((0, 4)), r"should have the shape \(4,\)"),
        (cue("Cue"), 3, "it holds 3"),
        (cue("Cue"), [0, -1], "it holds -1"),
        (cue("Cue"), 1.5, "from 1.5 to 1.5"),
        (cue("Cue"), np.nan, "nan"),
    ],
)
def test_an_observation_outside_the_space_is_refused(env, observation, message):
    with pytest.raises(ValueError, match=message):
        Policy(untrained(env)).act(observation)


def test_a_recurrent_policy_refuses_a_batch_of_another_size_until_it_is_reset():
    policy = Policy(untrained("CartPole-v1", model={"core": "lstm"}))
    policy.act(np.zeros((2, 4)))
    with pytest.raises(ValueError, match="remembers 2 episodes and was given 3"):
        policy.act(np.zeros((3, 4)))
    policy.reset()
    assert len(policy.act(np.zeros((3, 4)))) == 3


def test_env_chooses_among_the_tasks(tmp_path):
    path = saved(untrained(f"{cue('Large')},{cue('Small')}"), tmp_path / "agent")
    assert type(impala.load_policy(path).make_env()).__name__ == "Large"
    assert type(impala.load_policy(path, env=cue("Small")).make_env()).__name__ == "Small"
    with pytest.raises(ValueError, match="is not among the tasks"):
        impala.load_policy(path, env=cue("Cue"))


def test_a_function_that_is_not_the_users_own_needs_trust(tmp_path, monkeypatch):
    path = saved(untrained(cue("three")), tmp_path / "agent")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="trust=True"):
        impala.load_policy(path)
    assert impala.load_policy(path, trust=True).make_env().num_envs == 3


def test_a_secret_is_needed_again_only_to_build_the_env(tmp_path):
    path = saved(untrained("tests.policy.envs:Locked", env_args={"api_key": "sesame"}), tmp_path / "agent")
    assert impala.load_policy(path).act(np.ones(1)) in (0, 1)
    with pytest.raises(ValueError, match="'api_key' holds a secret"):
        impala.load_policy(path).make_env()
    assert impala.load_policy(path, env_args={"api_key": "sesame"}).make_env().is_open
