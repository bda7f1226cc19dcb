"""The built-in Atari games."""

import gymnasium
import numpy as np
import pytest
import torch

from impala.actor.loop import Actor
from impala.config.schema import AtariConfig
from impala.envs.atari.emulator import Emulator
from impala.envs.atari.ids import games, parse_atari_id
from impala.envs.atari.single import AtariEnv
from impala.envs.atari.vector import AtariEnvs
from impala.envs.factory import describe, identify, make_envs
from impala.errors import UsageError
from tests.builders import Rig, played
from tests.envs.builders import config_of, envs_of, spec_of, take_steps


@pytest.mark.parametrize(
    ("typed", "name", "sticky"),
    [
        ("ALE/Pong-v5", "ALE/Pong-v5", 0.25),
        ("ale_py:ALE/Pong-v5", "ALE/Pong-v5", 0.25),
        ("ALE/Pong", "ALE/Pong-v5", 0.25),
        ("pong-v5", "ALE/Pong-v5", 0.25),
        ("PongNoFrameskip-v4", "PongNoFrameskip-v4", 0),
        ("PongNoFrameskip-v0", "PongNoFrameskip-v0", 0.25),
        ("ALE/PongNoFrameskip-v4", "PongNoFrameskip-v4", 0),
        ("ale_py:PongNoFrameskip-v4", "PongNoFrameskip-v4", 0),
        ("PongDeterministic-v4", "PongDeterministic-v4", 0),
        ("PONG", "PongNoFrameskip-v4", 0),
        ("space_invaders", "SpaceInvadersNoFrameskip-v4", 0),
    ],
)
def test_every_spelling_implies_the_usual_id_and_its_settings(typed, name, sticky):
    assert identify(typed) == ("atari", {"env": name, "atari": {"frame_skip": 4, "sticky": sticky}})


@pytest.mark.parametrize("env", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_100_steps_are_400_frames(env):
    envs = envs_of(**identify(env)[1])
    envs.reset()
    before = envs.games[0].info()["frame_number"]
    take_steps(envs, 100)
    assert envs.games[0].info()["frame_number"] - before == 400


def test_every_game_is_known_by_its_rom_and_its_name():
    assert len(games()) == 104
    for name, rom in games().items():
        assert parse_atari_id(rom).rom == parse_atari_id(f"ALE/{name}-v5").rom == rom


def test_the_retired_space_invaders_id_skips_three():
    assert parse_atari_id("SpaceInvadersDeterministic-v4").frame_skip == 3


def test_gymnasiums_blackjack_is_not_the_atari_game():
    assert parse_atari_id("Blackjack-v1") is None


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("Brekout", "Breakout"),
        ("ALE/Pnog-v5", "ALE/Pong-v5"),
        ("PongNoFrameSkp-v4", "PongNoFrameskip-v4"),
        ("Pong-v4", "random number of frames"),
        ("combat", "unknown env"),
    ],
)
def test_a_wrong_id_names_the_nearest(typed, hint):
    with pytest.raises(UsageError, match=hint):
        spec_of(typed)


@pytest.mark.parametrize(("life_loss_terminal", "zeros"), [(True, 5), (False, 1)])
def test_a_game_of_breakout_is_five_lives_and_one_score(life_loss_terminal, zeros):
    rig = Rig("Breakout", atari={"life_loss_terminal": life_loss_terminal}, fleet={"unroll": 600, "envs": 1})
    unroll = rig.unroll()
    transitions = unroll.transitions(0.99)
    end = int((~transitions.valid[:, 0]).nonzero()[0])
    assert (transitions.discount[: end + 1] == 0).sum() == zeros
    assert rig.episodes(unroll)[0][0] == (transitions.reward[:end].sum(), end)


def test_an_unknown_info_key_is_refused_before_any_actor_starts():
    with pytest.raises(UsageError, match="no 'x_pos'; --log-info takes lives"):
        spec_of("Pong", log_info=["x_pos"])


def test_scores_are_raw():
    rig = Rig("SpaceInvaders", fleet={"unroll": 300, "envs": 1})
    assert rig.unroll().reward.max() >= 5


def test_restacked_frames_are_the_last_four_of_the_same_game():
    rig = Rig("Breakout", fleet={"unroll": 7, "envs": 2})
    config = AtariConfig(max_game_frames=100)
    actor = Actor(AtariEnvs("breakout", config, rig.spec, [3, 4]), rig.agent, steps=7, segments=1, seed=0)
    twin = Emulator("breakout", config, seed=4)
    twin.start()
    blank = np.zeros((84, 84), np.uint8)
    frames = [blank] * 3 + [twin.frame().copy()]
    resets = 0
    for _ in range(10):
        unroll = played(actor).restacked(rig.spec)
        for t in range(1, 8):
            if twin.is_over():
                twin.start()
                frames = [blank] * 3
                resets += 1
            else:
                twin.step(int(unroll.action[t - 1, 1]))
            frames.append(twin.frame().copy())
            newest_first = np.stack(frames[-4:][::-1], -1)
            assert unroll.observation["observation"][t, 1].equal(torch.from_numpy(newest_first))
    assert resets >= 2


def test_a_time_limit_gives_the_same_transitions_as_in_any_env():
    """Three-step episodes, on the built-in game and on Gymnasium's own single env of the same game."""

    def single():
        return gymnasium.wrappers.TimeLimit(gymnasium.make("ALE/Freeway-v5", obs_type="grayscale"), 3)

    def flags(step):
        return [step.first.item(), step.terminal.item(), step.last.item()]

    first = [True, False, False]
    middle = [False, False, False]
    last = [False, False, True]
    # Up to 30 frames go to the no-ops at the start, so the limit falls in the third step of 64 frames.
    for envs in (envs_of("Freeway", atari={"frame_skip": 64, "max_game_frames": 180}), envs_of(single)):
        rows = [flags(envs.reset())]
        rows += [flags(take_steps(envs, 1)) for _ in range(7)]
        assert rows == [first, middle, middle, last] * 2


def test_modes_and_difficulties_are_played_with_the_usual_preprocessing():
    def mean_screen(**settings):
        env = AtariEnv("freeway", AtariConfig(**settings))
        env.reset(seed=0)
        return np.mean([env.step(0)[0][-1] for _ in range(60)], 0)

    usual = mean_screen()
    same_mode_error = abs(usual - mean_screen(mode=0, difficulty=0)).mean()
    assert same_mode_error < 1
    assert abs(usual - mean_screen(mode=7)).mean() > 1.5 * same_mode_error
    with pytest.raises(UsageError, match="freeway has no mode 9; choose from 0, 1, 2"):
        mean_screen(mode=9)


@pytest.mark.parametrize(
    ("env", "arguments"), [("ALE/Pong-ram-v5", {}), ("Pong", {"obs_type": "ram", "difficulty": 1})]
)
def test_the_agent_can_see_the_ram(env, arguments):
    envs = envs_of(env, env_args=arguments)
    assert str(envs.spec) == "observation: float32 vector 128, 6 actions"
    assert envs.spec.frame_skip == 4
    start = envs.reset().observation["observation"].copy()
    assert (take_steps(envs, 8).observation["observation"] != start).any()


@pytest.mark.parametrize("mode", [None, 0])
@pytest.mark.parametrize("fire", [True, False])
def test_the_ball_is_served_only_with_fire_on_reset(fire, mode):
    env = AtariEnv("breakout", AtariConfig(fire_on_reset=fire, mode=mode))
    env.reset(seed=0)
    for _ in range(60):
        info = env.step(0)[-1]
    assert info["lives"] == 5 - fire


def assert_paddles_agree(grey, colour):
    grey_place = np.flatnonzero(grey[76, 5:-5]).mean() / 74
    colour_place = np.flatnonzero(colour[382, 20:-20, 0]).mean() / 280
    assert colour_place == pytest.approx(grey_place, abs=0.05)


def test_one_game_renders_what_the_agent_sees():
    env = AtariEnv("breakout", AtariConfig(sticky=0.25), "rgb_array")
    env.reset(seed=1)
    env.action_space.seed(0)
    for _ in range(100):
        observation = env.step(env.action_space.sample())[0]
    assert_paddles_agree(observation[-1], env.render())
    with pytest.raises(ValueError, match="not in"):
        env.step(99)


def test_a_tall_screen_is_rendered_whole():
    env = AtariEnv("king_kong", AtariConfig(), "rgb_array")
    assert env.render().shape == (500, 320, 3)


def test_a_batch_renders_its_first_game():
    config = config_of("Breakout", atari={"sticky": 0.25})
    envs = make_envs(config, describe(config), 2, seed=0, render=True)
    envs.reset()
    for action in np.random.default_rng(0).integers(4, size=(100, 2)):
        step = envs.step(action)
    assert_paddles_agree(step.observation["observation"][0], envs.render())


@pytest.mark.parametrize("game", ["Pong", "BeamRider", "Enduro"])
def test_an_atari_step_travels_in_under_500_bytes(game):
    rig = Rig(game, fleet={"envs": 2})
    played(rig.actor)
    assert len(rig.codec.encode(played(rig.actor))) / (2 * 128) < 500
