"""A format 1 checkpoint's env is read exactly as the release that wrote it read it."""

import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text

from impala.checkpoints.migrations.spec import migrate_spec, needs_env
from impala.envs.actions import ActionMap
from impala.envs.factory import check_env, describe, make_envs
from impala.errors import UsageError
from tests.envs.builders import Spaces, config_of

TWO_ACTIONS = {"kind": "Discrete", "sizes": [2]}
ONE_HOT = {"kind": "discrete", "shape": [1], "dtype": "int64", "classes": [2]}


def vector(size):
    return {"kind": "vector", "shape": [size], "dtype": "float32"}


@pytest.mark.parametrize(("edition", "at_zero"), [(1, [10, 2]), (2, [11, 2])])
def test_a_box_with_one_bound_keeps_the_offset_of_its_edition(edition, at_zero):
    layout = {"inputs": {"observation": ONE_HOT}, "actions": {"kind": "Box", "sizes": [2]}, "edition": edition}
    spaces = json.dumps([["Discrete", 2, 0], ["Box", [10, 0], [np.inf, 4], [2], "float32"]])
    assert not needs_env(layout, spaces)
    spec = migrate_spec(layout, spaces, config_of("not_installed:Env"))
    assert ActionMap(spec).to_env(np.zeros((1, 2)))[0].tolist() == at_zero


def test_a_checkpoint_with_no_spaces_builds_its_env_and_keeps_four_axes_as_a_vector():
    size = 2 * 36 * 36 * 3
    layout = {"inputs": {"observation": vector(size)}, "actions": TWO_ACTIONS, "frame_skip": 1}
    config = config_of(lambda: Spaces(Box(0, 255, (2, 36, 36, 3), np.uint8)))
    assert needs_env(layout, None)
    spec = check_env(config, migrate_spec(layout, None, config))
    assert make_envs(config, spec, 1, seed=0).reset().observation["observation"].shape == (1, size)
    assert describe(config).has_images
    assert describe(config, like=spec).inputs == spec.inputs


def test_a_checkpoint_with_no_spaces_is_refused_if_its_env_has_changed():
    layout = {"inputs": {"observation": vector(3)}, "actions": TWO_ACTIONS}
    with pytest.raises(UsageError, match=r"is for observation: float32 vector 3.*CartPole-v1 has"):
        migrate_spec(layout, None, config_of("CartPole-v1"))


def test_text_is_still_left_out_and_the_bounds_of_a_vector_are_still_free():
    layout = {"inputs": {"state": vector(2)}, "actions": TWO_ACTIONS}
    stored = ["Dict", [["mission", ["Unread"]], ["state", ["Box", -1, 5, [2], "float32"]]]]
    state = Box(np.float32([-1, 0]), np.float32([1, 5]))
    config = config_of(lambda: Spaces(Dict(mission=Text(4), state=state), Discrete(2)))
    spec = check_env(config, migrate_spec(layout, json.dumps([stored, ["Discrete", 2, 0]]), config))
    assert list(make_envs(config, spec, 1, seed=0).reset().observation) == ["state"]


def test_a_built_in_atari_game_gets_the_spec_of_a_new_run():
    screen = {"kind": "image", "shape": [84, 84, 4], "dtype": "uint8", "stacked": True, "span": 255}
    layout = {"inputs": {"observation": screen}, "actions": {"kind": "Discrete", "sizes": [4]}, "frame_skip": 4}
    config = config_of("BreakoutNoFrameskip-v4")
    assert not needs_env(layout, None)
    spec = migrate_spec(layout, None, config)
    assert spec == describe(config).model_copy(update={"strict": False})


@pytest.mark.parametrize(("edition", "frame_skip", "flipped"), [(1, 1, False), (2, 4, True)])
def test_a_wrapped_atari_game_is_recognised_only_if_it_was_before(edition, frame_skip, flipped):
    screen = {"kind": "image", "shape": [84, 84, 4], "dtype": "uint8", "flipped": flipped, "span": 255}
    actions = {"kind": "Discrete", "sizes": [4]}
    layout = {"inputs": {"observation": screen}, "actions": actions, "frame_skip": frame_skip, "edition": edition}
    spaces = json.dumps([["Box", 0, 255, [4, 84, 84], "uint8"], ["Discrete", 4, 0]])
    config = config_of("tests.cue_envs:wrapped_breakout")
    spec = check_env(config, migrate_spec(layout, spaces, config))
    assert spec.is_atari == flipped
    assert spec.frame_skip == frame_skip
    stack = make_envs(config, spec, 1, seed=0).reset().observation["observation"]
    newest_channel = stack.any((0, 1, 2)).argmax()
    assert newest_channel == (0 if flipped else 3)
