"""The spec holds all that gives an env's observations and actions their meaning, and matches parts by name."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from impala.envs.factory import check_env, describe, make_actor_envs, make_env, make_envs, spec_for
from impala.errors import UsageError
from impala.spaces import to_gymnasium
from impala.spec import MASK, EnvSpec
from tests.envs.builders import Spaces, config_of, spec_of

NESTED = Dict(
    arm=Tuple([Box(-np.inf, 3, (2,)), Discrete(4, start=-1)]),
    counts=Box(0, 2**63 - 1, (1,), np.int64),
    flags=Box(0, 1, (2,), bool),
    keys=MultiBinary((2, 2)),
    picks=MultiDiscrete([2, 3], start=[5, 0]),
)


def test_a_spec_survives_json_whole():
    spec = spec_of(lambda: Spaces(NESTED, NESTED))
    stored = EnvSpec.model_validate_json(spec.model_dump_json())
    assert stored == spec
    assert to_gymnasium(stored.observation_space) == NESTED
    assert to_gymnasium(stored.action_space) == NESTED


def test_parts_are_matched_by_name_when_another_process_lists_them_in_another_order():
    observations = [("near", Discrete(3)), ("far", Discrete(3))]
    actions = [("left", Discrete(2)), ("push", Box(0, 2, (1,))), ("right", Discrete(3)), ("pull", Box(0, 20, (1,)))]
    spec = spec_of(lambda: Spaces(Dict(observations), Dict(actions), info={"action_mask": [1] * 5}))

    right_then_left = [0, 0, 1, 1, 0]
    env = Spaces(Dict(observations[::-1]), Dict(actions[::-1]), {"far": 2, "near": 1}, {"action_mask": right_then_left})
    config = config_of(lambda: env)
    assert describe(config).differences(spec) == []
    assert check_env(config, spec) == spec

    envs = make_envs(config, spec, 1, seed=0)
    shown = envs.reset().observation
    assert [(name, shown[name].item()) for name in spec.inputs] == [("near", 1), ("far", 2)]
    assert shown[MASK][0, :5].tolist() == [True, False, False, False, True]
    envs.step(np.array([[0, 2, -1, 1]], np.float32))
    assert env.given == [{"left": 0, "right": 2, "push": 0, "pull": 20}]


DIFFERENT_SPACES = {
    "upper bound": (Box(0, 1, (2,)), Box(0, 2, (2,))),
    "one bound of many": (Box(0, np.arange(1.0, 21), dtype=float), Box(0, np.arange(1.0, 21).clip(0, 19), dtype=float)),
    "dtype": (Box(0, 1, (2,)), Box(0, 1, (2,), np.float64)),
    "shape of equal size": (Box(0, 1, (2, 3)), Box(0, 1, (3, 2))),
    "start": (Discrete(3), Discrete(3, start=1)),
    "classes of equal sum": (MultiDiscrete([2, 3]), MultiDiscrete([3, 2])),
    "kind": (MultiBinary(2), MultiDiscrete([2, 2])),
    "key": (Dict(a=Discrete(2)), Dict(b=Discrete(2))),
    "extra key": (Dict(a=Discrete(2)), Dict(a=Discrete(2), b=Discrete(2))),
    "extra text": (Dict(a=Discrete(2)), Dict(a=Discrete(2), b=Text(3))),
    "text for an array": (Dict(a=Discrete(2), b=Discrete(2)), Dict(a=Discrete(2), b=Text(3))),
    "swapped parts": (Dict(a=Discrete(2), b=Discrete(3)), Dict(a=Discrete(3), b=Discrete(2))),
    "nesting": (Tuple([Discrete(2)]), Dict({"0": Discrete(2)})),
}


@pytest.mark.parametrize("role", ["observations", "actions"])
@pytest.mark.parametrize("difference", DIFFERENT_SPACES)
def test_an_env_whose_spaces_differ_is_refused_by_actors_on_resume_and_in_evaluation(difference, role):
    trained, other = DIFFERENT_SPACES[difference]
    spec = spec_of(lambda: Spaces(**{role: trained}))
    config = config_of(lambda: Spaces(**{role: other}))
    with pytest.raises(UsageError, match=r"versus|differ$"):
        make_actor_envs(config, spec, seed=0)
    for use in (check_env, spec_for, make_env):
        with pytest.raises(UsageError, match=r"versus|differ$"):
            use(config, spec)


def test_a_refusal_names_the_part_and_shows_both_spaces():
    spec = spec_of(lambda: Spaces(actions=Dict(arm=Box(0, 1, (1,)))))
    config = config_of(lambda: Spaces(actions=Dict(arm=Box(0, 2, (1,)))))
    with pytest.raises(UsageError, match=r"action.arm: Box\(0.0, 1.0, .* versus Box\(0.0, 2.0, "):
        check_env(config, spec)


def test_another_frame_skip_is_refused():
    class Skipping(Spaces):
        metadata = {"frame_skip": 3}

    with pytest.raises(UsageError, match="frame skip: 1 versus 3"):
        check_env(config_of(Skipping), spec_of(Spaces))


def test_a_run_that_starts_from_another_takes_its_order_of_parts_and_may_have_other_bounds():
    source = spec_of(lambda: Spaces(Dict(a=Box(0, 5, (1,)), b=Discrete(2)), Dict(x=Discrete(2), y=Discrete(3))))
    config = config_of(lambda: Spaces(Dict(b=Discrete(2), a=Box(0, 8, (1,))), Dict(y=Discrete(3), x=Discrete(2))))
    spec = describe(config, like=source)
    assert spec.input_differences(source) == []
    assert spec.actions.sizes == (2, 3)
    assert describe(config).input_differences(source) == ["the order of the inputs: ['b', 'a'] versus ['a', 'b']"]
