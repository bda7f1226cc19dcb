"""What an env shows is converted where it can mean only one thing, and refused by name otherwise."""

import enum

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiDiscrete, Sequence, Text, Tuple

from impala.envs.factory import check_env, describe, make_envs
from impala.envs.observations import NotFinite, ObservationReader
from impala.errors import UsageError
from tests.builders import cue
from tests.envs.builders import Spaces, config_of, envs_of, named, spec_of, take_steps


@pytest.mark.parametrize(
    ("lie", "what", "why"),
    [
        ("shape", "eye", "shape (3,)"),
        ("turned", "eye", "shape (40, 36)"),
        ("dim", "eye", "from 0.5 to 0.5"),
        ("bright", "eye", "to 300"),
        ("none", "cue", "it is None"),
        ("missing", "cue", "missing"),
        ("range", "cue", "holds -1"),
        ("fraction", "cue", "1.5"),
        ("rewards", "reward", "array([1., 1.])"),
        ("no reward", "reward", "it is None"),
    ],
)
def test_what_does_not_fit_its_space_is_refused_in_two_lines(lie, what, why):
    envs = envs_of(cue("Lying"), env_args={"lie": lie})
    envs.reset()
    with pytest.raises(UsageError) as refusal:
        take_steps(envs, 4)
    first, second = str(refusal.value).splitlines()
    assert f"the {what} of {cue('Lying')} does not fit its space" in first
    assert why in second


def test_what_can_mean_only_one_thing_is_converted():
    envs = envs_of(cue("Lying"), env_args={"lie": "harmless"})
    envs.reset()
    step = take_steps(envs, 4)
    assert step.observation["cue"].item() == 1
    assert step.observation["eye"].mean() == 7
    assert step.reward.item() == 1


@pytest.mark.parametrize("shape", [[2, 1], [1, 2]])
def test_a_vector_may_come_in_another_shape(shape):
    assert envs_of(cue("Loose"), env_args={"shape": shape}).reset().observation["observation"].shape == (1, 2)


def test_arrays_and_tensors_are_arranged_alike():
    space = Dict(video=Box(0, 255, (2, 36, 40, 3), np.uint8), picks=MultiDiscrete([2, 3], start=[5, -1]))
    parts = ObservationReader(spec_of(lambda: Spaces(space))).parts
    video = np.random.default_rng(0).integers(256, size=(5, 2, 36, 40, 3), dtype=np.uint8)
    channels_last = np.concatenate([video[:, 0], video[:, 1]], -1)
    for convert in (np.asarray, torch.from_numpy):
        assert np.array_equal(parts["video"].arrange(convert(video)), channels_last)
        assert parts["picks"].arrange(convert(np.array([[6, 1]]))).tolist() == [[1, 2]]


def test_keys_need_not_be_text():
    key = enum.Enum("Key", "CUE").CUE
    env = Spaces(Dict([(key, Discrete(3)), (7, Discrete(3))]), Dict([(key, Discrete(2))]), {key: 2, 7: 1})
    envs = envs_of(lambda: env)
    envs.reset()
    shown = take_steps(envs, 1, action=1).observation
    assert {name: value.item() for name, value in shown.items()} == {"Key.CUE": 2, "7": 1}
    assert env.given == [{key: 1}]


@pytest.mark.parametrize("part", [Sequence(Text(5)), Graph(Discrete(2), None)], ids=type)
def test_a_part_that_cannot_be_read_is_refused_with_the_flag_that_leaves_it_out(part):
    env = named(lambda: Spaces(Dict(cue=Discrete(2), task=Tuple([Discrete(3), part])), shown={"cue": 1, "task": [2]}))
    with pytest.raises(UsageError, match=r"'task.1', a \w+, .* pass --env-ignore task.1,"):
        spec_of(env)
    assert list(envs_of(env, env_ignore=["task.1"]).reset().observation) == ["cue", "task.0"]
    assert list(envs_of(env, env_ignore=["task"]).reset().observation) == ["cue"]


def test_leaving_out_must_name_a_part_and_keep_one():
    env = named(lambda: Spaces(Dict(a=Discrete(2), b=Discrete(2))))
    with pytest.raises(UsageError, match=r"--env-ignore c names no part .*: a, b"):
        spec_of(env, env_ignore=["c"])
    with pytest.raises(UsageError, match="would see nothing"):
        spec_of(env, env_ignore=["a", "b"])
    with pytest.raises(UsageError, match="was trained to see b"):
        check_env(config_of(env, env_ignore=["b"]), spec_of(env))


def test_a_part_that_is_left_out_may_belong_to_only_one_task():
    plain = named(lambda: Spaces(Dict(cue=Discrete(2))))
    talking = named(lambda: Spaces(Dict(cue=Discrete(2), mission=Text(3))))
    spec = describe(config_of(f"{plain},{talking}", env_ignore=["mission"]))
    actors_config = config_of(f"{plain},{talking}")
    assert list(make_envs(actors_config, spec, 1, seed=0, task=1).reset().observation) == ["cue"]


def test_two_parts_with_one_name_are_refused():
    space = Dict({"a.b": Discrete(2), "a": Dict(b=Discrete(2))})
    with pytest.raises(UsageError, match=r"2 parts of the env's observations are named 'a.b'"):
        spec_of(lambda: Spaces(space))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30])
def test_an_observation_that_is_not_finite_is_refused_by_name(value):
    env = Spaces(Dict(speed=Box(-np.inf, np.inf, (2,))), shown={"speed": np.zeros(2, np.float32)})
    envs = envs_of(lambda: env)
    envs.reset()
    env.shown["speed"][1] = value
    with np.errstate(all="raise"), pytest.raises(NotFinite, match=r"the speed of .* is NaN, infinite or enormous"):
        take_steps(envs, 1)


def test_a_reward_that_is_not_finite_is_refused():
    envs = envs_of("tests.toy_envs:Faulty", env_args={"fault": "nan", "after": 2})
    envs.reset()
    take_steps(envs, 2)
    with pytest.raises(NotFinite, match=r"the reward of tests.toy_envs:Faulty is NaN"):
        take_steps(envs, 1)
