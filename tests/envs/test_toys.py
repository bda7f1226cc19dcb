"""The small envs that come with the package."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import impala.envs.gym_family  # noqa: F401 - it registers the envs


@pytest.mark.parametrize("name", ["Waypoints", "Recall", "Rooms"])
def test_the_built_in_envs_pass_gymnasiums_checker(name):
    check_env(gymnasium.make(f"impala/{name}-v0", render_mode="rgb_array").unwrapped)


def test_random_play_solves_rooms_about_once_in_10000():
    env = gymnasium.make("impala/Rooms-v0").unwrapped
    chances = np.zeros((env.observation_space.n, env.observation_space.n))
    for index, cell in enumerate(env._floor):
        for action in range(4):
            env._at = cell
            arrival = index if cell == env._goal else env.step(action)[0]
            chances[index, arrival] += 0.25
    solved = np.linalg.matrix_power(chances, 50)[0, env._index[env._goal]]
    assert 1 / solved == pytest.approx(10_000, rel=0.2)
