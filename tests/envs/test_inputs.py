"""How a new run takes each kind of space, and how texts and sequences are padded."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text
from gymnasium.vector import SyncVectorEnv

from impala.envs.factory import check_env, describe
from impala.errors import UsageError
from tests.envs.builders import Spaces, config_of, envs_of, spec_of

THING = Dict([("kind", Discrete(3, start=1)), ("at", Box(-1, 1, (2,)))])


class Mission(gymnasium.Space):
    """A space of an env's own for text, as MiniGrid has."""

    def __init__(self):
        super().__init__(dtype=str)


def shown_as(space, shown, **settings):
    return envs_of(lambda: Spaces(space, shown=shown), **settings).reset().observation["observation"][0]


@pytest.mark.parametrize(
    ("space", "described", "codes"),
    [
        (Box(0, 255, (7, 7, 3), np.uint8), "grid 7×7×3", [(0, 256)]),
        (Box(0, 1, (10, 10, 4), bool), "grid 10×10×4", []),
        (Box(0, 1, (4, 10, 12)), "grid 10×12×4", []),
        (Box(0, 1, (8, 8, 111), bool), "grid 8×8×111", []),
        (Box(0, 1, (6, 7, 2), np.int8), "grid 6×7×2", []),
        (Box(-1, 1, (6, 7), np.int8), "grid 6×7×1", [(-1, 3)]),
        (Box(0, 9, (2, 5, 5, 3), np.int64), "grid 5×5×6", [(0, 10)]),
        (MultiBinary((5, 5, 2)), "grid 5×5×2", []),
        (MultiDiscrete(np.full((4, 4), 5)), "grid 4×4×1", []),
        (Box(0, 1, (5, 5)), "float32 vector 25", []),
        (Box(0, 1, (2, 9, 1)), "float32 vector 18", []),
        (Box(1, 9, (4,), np.int64), "float32 vector 4", [(1, 9)]),
        (Box(0, 255, (128,), np.uint8), "float32 vector 128", []),
        (Text(5, charset="aé"), "text of up to 10 bytes", []),
        (Sequence(THING), "sequence of up to 64×3", [(1, 3), (0, 0), (0, 0)]),
    ],
    ids=str,
)
def test_a_space_is_read_as_what_it_is(space, described, codes):
    (item,) = spec_of(lambda: Spaces(space)).inputs.values()
    assert str(item) == described
    assert list(item.codes) == codes


def test_text_is_padded_bytes_even_in_a_space_of_the_envs_own():
    assert shown_as(Mission(), "gó").tobytes() == b"g\xc3\xb3" + 253 * b"\0"


@pytest.mark.parametrize(
    ("stack", "shown"),
    [
        (False, ({"at": [0.5, 1], "kind": 3}, {"kind": 1, "at": [0, -1]})),
        (True, {"at": np.array([[0.5, 1], [0, -1]]), "kind": np.array([3, 1])}),
    ],
)
def test_a_sequence_has_a_marked_row_for_each_item(stack, shown):
    rows = shown_as(Sequence(THING, stack=stack), shown, env_max_length=3)
    assert rows.tolist() == [[1, 3, 0.5, 1], [1, 1, 0, -1], [0, 0, 0, 0]]


def test_a_sequence_may_be_empty():
    assert not shown_as(Sequence(THING), ()).any()


def test_a_vector_env_gives_a_text_and_a_sequence_for_each_sub_env():
    space = Dict(say=Text(2), things=Sequence(Discrete(5)))
    shown = [{"say": "a", "things": (4, 2)}, {"say": "bc", "things": ()}]
    builders = [lambda one=one: Spaces(space, shown=one) for one in shown]
    step = envs_of(lambda: SyncVectorEnv(builders), env_max_length=2).reset()
    assert step.observation["say"].tobytes() == b"a\0bc"
    assert step.observation["things"].tolist() == [[[1, 4], [1, 2]], [[0, 0], [0, 0]]]


@pytest.mark.parametrize(
    ("space", "shown", "why"),
    [
        (Text(3), "four", "4 bytes.*room for 3; raise --env-max-length"),
        (Text(3), 7, "it is 7, and not text"),
        (Sequence(Discrete(2)), (0,) * 65, "65 items.*room for 64; raise --env-max-length"),
        (Sequence(Discrete(2)), (0, 2), "it holds 2"),
        (Sequence(Box(0, 1, (2,))), ([1, 1, 1],), "its items should each have a Box"),
        (Sequence(THING), ({"kind": 1},), "missing"),
    ],
)
def test_what_does_not_fit_is_refused_and_never_cut_short(space, shown, why):
    with pytest.raises(UsageError, match=why):
        shown_as(space, shown)


def test_a_stored_run_can_be_given_more_room():
    def env():
        return Spaces(Dict(say=Text(3), things=Sequence(Discrete(2))))

    stored = spec_of(env)
    roomier = check_env(config_of(env, env_max_length=100), stored)
    assert [item.shape for item in roomier.inputs.values()] == [(100,), (100, 2)]
    assert roomier.input_differences(stored) == []


def test_another_kind_of_item_is_refused_but_another_order_of_its_keys_is_not():
    stored = spec_of(lambda: Spaces(Sequence(THING)))
    reordered = Dict(list(THING.items())[::-1])
    assert check_env(config_of(lambda: Spaces(Sequence(reordered))), stored) == stored
    with pytest.raises(UsageError, match=r"observation.item.kind: Discrete\(3, start=1\) versus Discrete\(4\)"):
        check_env(config_of(lambda: Spaces(Sequence(Dict(at=THING["at"], kind=Discrete(4))))), stored)


def test_a_run_that_starts_from_one_which_flattened_a_grid_flattens_it_too():
    source = spec_of(lambda: Spaces(Box(0, 5, (4, 4, 1), np.int8)))
    flat = source.inputs["observation"].model_copy(update={"grid": None, "codes": ()})
    source = source.model_copy(update={"inputs": {"observation": flat}})
    spec = describe(config_of(lambda: Spaces(Box(0, 9, (4, 4, 1), np.int8))), like=source)
    assert spec.inputs == source.inputs
