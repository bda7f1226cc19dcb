"""An Atari game is treated as one, whoever builds it."""

import gymnasium
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers import MaxAndSkipObservation

from impala.build.resolve import resolve
from impala.envs.atari.detect import atari_frame_skip
from impala.envs.factory import check_env, describe, make_envs
from impala.errors import UsageError
from tests.builders import cue
from tests.envs.builders import config_of, envs_of, named, take_steps


class EnvPool(VectorEnv):
    """Answers as EnvPool 1.2.5 does. Its frames are numbered, oldest first, and the second step costs a life."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    single_observation_space = Box(0, 255, (4, 84, 84), np.uint8)
    single_action_space = Discrete(4)

    def __init__(self, num_envs=1, is_atari=True):
        self.num_envs = num_envs
        self.config = {"num_envs": num_envs, "frame_skip": 4, "stack_num": 4, "episodic_life": False}
        if is_atari:
            self.config |= {"noop_max": 30, "task": "breakout"}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.show()

    def step(self, actions):
        self.t += 1
        frames, info = self.show()
        no = np.zeros(self.num_envs, bool)
        return frames, np.zeros(self.num_envs, np.float32), no, no, info

    def show(self):
        frames = np.broadcast_to(np.arange(4, dtype=np.uint8)[:, None, None], (self.num_envs, 4, 84, 84))
        return frames, {"lives": np.full(self.num_envs, 5 if self.t < 2 else 4)}


@pytest.fixture(scope="module")
def plain():
    return resolve({"env": "Breakout"})


@pytest.mark.parametrize(
    "asked",
    [
        {"env": cue("wrapped_breakout")},
        {"env": "Breakout", "env_wrapper": "gymnasium:Wrapper"},
        {"env": named(EnvPool)},
        {"env": named(lambda num_envs: VectorWrapper(EnvPool(num_envs)))},
    ],
)
def test_the_game_keeps_the_recipe_and_suits_the_built_in_games_encoder(asked, plain):
    config, spec, _ = resolve(asked)
    assert config.model_copy(update={"env": plain.config.env, "env_wrapper": []}) == plain.config
    assert spec.frame_skip == 4
    assert spec.input_differences(plain.spec) == []


def test_a_run_cannot_go_on_from_single_frames_to_whole_stacks(plain):
    with pytest.raises(UsageError, match="no wrapper versus whole stacks"):
        check_env(config_of(cue("wrapped_breakout")), plain.spec)


def test_envpools_newest_frame_comes_first_and_a_lost_life_ends_the_return():
    envs = envs_of(EnvPool, count=2)
    assert envs.reset().observation["observation"][0, 0, 0].tolist() == [3, 2, 1, 0]
    for loses_life in (False, True, False):
        step = take_steps(envs, 1)
        assert step.terminal.tolist() == [loses_life] * 2
        assert not step.last.any()


def test_a_wrapped_games_newest_frame_comes_first_and_a_lost_life_ends_the_return():
    envs = envs_of(cue("wrapped_breakout"))
    assert envs.reset().observation["observation"].any((0, 1, 2)).tolist() == [True, False, False, False]
    steps = (take_steps(envs, 1, action=1) for _ in range(100))
    lost_life = next(step for step in steps if step.terminal)
    assert not lost_life.last


def test_a_run_that_did_not_know_the_game_goes_on_as_it_was():
    stored = describe(config_of(lambda: EnvPool(is_atari=False)))
    assert not stored.is_atari
    config = config_of(EnvPool)
    envs = make_envs(config, check_env(config, stored), 1, seed=0)
    assert envs.spec.frame_skip == 1
    assert envs.reset().observation["observation"][0, 0, 0].tolist() == [0, 1, 2, 3]
    assert not take_steps(envs, 2).terminal.any()


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_the_skips_of_a_vector_envs_games_and_of_their_wrappers_multiply(mode):
    env = gymnasium.make_vec("ALE/Pong-v5", 1, mode, wrappers=[lambda game: MaxAndSkipObservation(game, 2)])
    assert atari_frame_skip(env) == 8
    env.close()


def test_the_skip_of_ale_pys_vector_env_is_measured():
    assert atari_frame_skip(AtariVectorEnv("pong", 1, num_threads=1, frameskip=3)) == 3
