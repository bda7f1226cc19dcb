import gymnasium
import numpy as np
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv

from impala.actor.loop import Actor
from impala.build.resolve import resolve
from impala.config.schema import AtariConfig, Config
from impala.envs.atari.ids import games, parse_atari_id
from impala.envs.atari.vector import AtariEnvs
from impala.envs.factory import make_envs
from impala.envs.gym import GymEnvs
from impala.errors import UsageError
from impala.spec import Reading
from tests.builders import Rig, played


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
def test_100_steps_are_400_frames_under_every_id(typed, name, sticky):
    config = resolve({"env": typed}).config
    assert (config.env, config.atari.frame_skip, config.atari.sticky) == (name, 4, sticky)
    envs = make_envs(config, 1, seed=0)
    envs.reset()
    before = envs.info["frame_number"][0]
    for _ in range(100):
        envs.step(np.zeros(1, np.int64))
    assert envs.info["frame_number"][0] - before == 400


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
        resolve({"env": typed})


@pytest.mark.parametrize(("life_loss_terminal", "zeros"), [(True, 5), (False, 1)])
def test_a_game_of_breakout_is_five_lives_and_one_score(life_loss_terminal, zeros):
    rig = Rig("Breakout", atari={"life_loss_terminal": life_loss_terminal}, fleet={"unroll": 600, "envs": 1})
    unroll = rig.unroll()
    transitions = unroll.transitions(0.99)
    end = int((~transitions.valid[:, 0]).nonzero()[0])
    assert (transitions.discount[: end + 1] == 0).sum() == zeros
    assert rig.episodes(unroll)[0][0] == (transitions.reward[:end].sum(), end)


def test_scores_are_raw():
    rig = Rig("SpaceInvaders", fleet={"unroll": 300, "envs": 1})
    assert rig.unroll().reward.max() >= 5


def test_restacked_frames_are_the_emulators_own_stacks():
    rig = Rig("Breakout", fleet={"unroll": 7, "envs": 2})
    envs = AtariEnvs("breakout", AtariConfig(max_game_frames=100), [3, 4])
    actor = Actor(envs, rig.agent, steps=7, segments=1, seed=0)
    twin = AtariVectorEnv("breakout", 2, num_threads=1, max_num_frames_per_episode=100)
    stack, resets = twin.reset(seed=3)[0], 0
    for _ in range(10):
        unroll = played(actor).restacked(rig.spec)
        resets += int((~unroll.valid).sum())
        for t in range(8):
            stack = twin.step(unroll.action[t - 1].numpy())[0] if t else stack
            assert unroll.observation["observation"][t].equal(torch.from_numpy(stack).flip(1).movedim(1, -1))
    assert resets >= 4


def test_both_back_ends_give_the_same_transitions():
    """Three-step episodes, on the C++ vector env and on Gymnasium's own single env of the same game."""

    def single():
        return gymnasium.wrappers.TimeLimit(gymnasium.make("ALE/Freeway-v5", obs_type="grayscale"), 3)

    def flags(envs):
        steps = [[bool(flag[0]) for flag in envs.reset()[2:5]]]
        return steps + [[bool(flag[0]) for flag in envs.step(np.zeros(1, np.int64))[2:5]] for _ in range(7)]

    first, middle, last = [True, False, False], [False, False, False], [False, False, True]
    # Up to 30 frames go to the no-ops at the start, so the limit falls in the third step of 64 frames.
    vector = AtariEnvs("freeway", AtariConfig(frame_skip=64, max_game_frames=180), [0])
    assert flags(vector) == flags(GymEnvs([single()], Config(), [0], Reading())) == [first, middle, middle, last] * 2


@pytest.mark.parametrize("game", ["Pong", "BeamRider", "Enduro"])
def test_an_atari_step_travels_in_under_500_bytes(game):
    rig = Rig(game, fleet={"envs": 2})
    played(rig.actor)
    assert len(rig.codec.encode(played(rig.actor))) / (2 * 128) < 500
