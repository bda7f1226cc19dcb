"""Vector envs, in each autoreset mode."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from impala.build.resolve import resolve
from impala.envs.base import UnsupportedEnv
from impala.envs.factory import check_env, describe, make_envs
from impala.errors import UsageError
from tests.builders import Rig, cue
from tests.envs.builders import Spaces, config_of, envs_of, take_steps

MODES = ["NextStep", "SameStep", "Disabled"]


@pytest.mark.parametrize("mode", MODES)
def test_a_vector_env_gives_the_transitions_that_plain_ones_would(mode):
    unroll = Rig(cue("vector"), env_args={"mode": mode}, fleet={"envs": 6, "unroll": 24}).unroll()
    transitions = unroll.transitions(0.5)
    was_right = unroll.observation["observation"][:-1, :, 0] == transitions.action
    assert (transitions.reward == was_right)[transitions.valid].all()
    assert transitions.reward.sum() > 10
    assert not transitions.reward[~transitions.valid].any()
    # Sub-env 1 has episodes of two steps and a time limit, and sub-env 2 of three and an end.
    ended = unroll.length[1:] > 0
    assert transitions.discount[:, 1][ended[:, 1]].unique().tolist() == [0.5]
    assert transitions.discount[:, 2][ended[:, 2]].unique().tolist() == [0]


@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
def test_a_sub_envs_idle_column_is_not_real(mode):
    envs = envs_of(cue("vector"), count=4, env_args={"mode": mode})
    assert envs.env_of_column.tolist() == [0, 1, 0, 1]
    rows = [envs.reset().real.tolist()]
    rows += [take_steps(envs, 1).real.tolist() for _ in range(3)]
    # Sub-env 0 ends an episode at each step, and sub-env 1 at every second one. Then both of its columns are real.
    assert rows == [[1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1], [1, 0, 1, 1]]


def test_an_actor_holds_whole_groups():
    assert resolve({"env": cue("three")}).config.fleet.envs == 15
    assert resolve({"env": cue("Party")}).config.fleet.envs == 15
    assert envs_of(cue("three"), count=5).env_of_column.tolist() == [0, 1, 2, 3, 4, 5]
    assert Rig(cue("three"), fleet={"envs": 6, "unroll": 4}).unroll().valid.any(0).all()


class Scripted(VectorEnv):
    """One sub-env whose episodes pay 5, 1 and 1."""

    num_envs = 1
    single_observation_space = Discrete(4)
    single_action_space = Discrete(2)

    def __init__(self, resets_at_once, final_key=None, stated=None):
        self.resets_at_once = resets_at_once
        self.final_key = final_key
        self.metadata = {"autoreset_mode": stated} if stated else {}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.array([0]), {}

    def step(self, actions):
        reward = (5, 1, 1, 0)[self.t]
        self.t = (self.t + 1) % 4
        has_ended = self.t == 3
        info = {self.final_key: np.array([3])} if has_ended and self.final_key else {}
        if has_ended and self.resets_at_once:
            self.t = 0
        return np.array([self.t]), np.array([reward]), np.array([has_ended]), np.array([False]), info


def total_reward(envs, steps):
    envs.reset()
    return sum(take_steps(envs, 1).reward.sum() for _ in range(steps))


@pytest.mark.parametrize("final_key", ["final_obs", "final_observation", "terminal_observation", None])
def test_resetting_within_a_step_without_saying_so_ends_the_run(final_key):
    envs = envs_of(lambda: Scripted(resets_at_once=True, final_key=final_key))
    with pytest.raises(UnsupportedEnv, match=r"states no autoreset mode.*SAME_STEP"):
        total_reward(envs, 4)


def test_every_episode_scores_in_full_once_the_mode_is_stated_or_is_the_default():
    assert total_reward(envs_of(lambda: Scripted(True, "final_obs", AutoresetMode.SAME_STEP)), 9) == 3 * 7
    assert total_reward(envs_of(lambda: Scripted(resets_at_once=False)), 12) == 3 * 7


def test_a_run_from_before_that_check_goes_on():
    config = config_of(lambda: Scripted(resets_at_once=True, final_key="final_obs"))
    stored = describe(config).model_copy(update={"strict": False})
    assert total_reward(make_envs(config, stored, 1, seed=0), 6) == 7 + 2


def pool(num_envs=1, seed=42):
    """Keeps its settings as EnvPool does."""
    env = SyncVectorEnv([Spaces] * num_envs)
    env.config = {"num_envs": num_envs, "num_threads": 0, "seed": seed, "env_seed": []}
    return env


@pytest.mark.parametrize(
    ("factory", "env_args"),
    [
        (lambda: pool(), {}),
        (lambda num_envs: pool(num_envs), {}),
        (lambda num_envs, seed: pool(num_envs, 0), {}),
        (pool, {"seed": 7}),
    ],
)
def test_an_envpool_whose_seed_never_changes_is_refused_for_a_new_run_only(factory, env_args):
    config = config_of(factory, env_args=env_args)
    with pytest.raises(UsageError, match="parameters num_envs and seed"):
        describe(config)

    stored = describe(config_of(pool))
    assert check_env(config, stored).is_vector
