"""From an agent's flat action to the env's own, and from the env's masks to flat ones."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text

from impala.envs.actions import ActionMap
from impala.errors import UsageError
from tests.envs.builders import Spaces, spec_of


def action_map(space):
    return ActionMap(spec_of(lambda: Spaces(actions=space)))


@pytest.mark.parametrize(
    ("low", "high", "offset", "scale"),
    [(10, np.inf, 11, 1), (-np.inf, -10, -11, 1), (10, 3e38, 11, 1), (-5, np.inf, 0, 1), (2e9, 4e9, 3e9, 1e9)],
)
def test_an_action_of_zero_is_inside_any_box(low, high, offset, scale):
    actions = action_map(Box(low, high, (1,)))
    assert actions.offset.item() == offset
    assert actions.scale.item() == scale


def test_arrays_and_tensors_are_scaled_clipped_and_rounded_alike():
    actions = action_map(Dict(push=Box(0, 4, (2,)), gear=Discrete(3, start=1), count=Box(0, 10, (), np.int64)))
    flat = np.array([[2, 0.5, -7, 0.13]], np.float32)
    for convert in (np.asarray, torch.from_numpy):
        assert [part.tolist() for part in actions.rescale(convert(flat))] == [[[3, 0]], [3], [6]]


def test_actions_that_are_no_arrays_are_refused_by_name():
    with pytest.raises(UsageError, match="action say is Text"):
        action_map(Dict(move=Discrete(2), say=Text(4)))


def test_masks_are_read_in_each_form():
    actions = action_map(MultiDiscrete([2, 3]))
    legal = [[True, False, False, True, True]]
    for mask in ([1, 0, 0, 1, 1], (np.array([1, 0]), np.array([0, 1, 1])), torch.tensor(legal)):
        assert actions.read_mask(mask).tolist() == legal


def test_a_choice_with_nothing_legal_allows_everything():
    assert action_map(MultiDiscrete([2, 3])).read_mask([0, 0, 0, 1, 0]).tolist() == [[True, True, False, True, False]]


@pytest.mark.parametrize(
    ("mask", "why"),
    [([1, 0], "should have 5 numbers"), ([0, -np.inf, 0, 0, 0], "1 for what is legal"), ({"x": 1}, "name no part")],
)
def test_a_mask_that_cannot_be_read_is_refused(mask, why):
    with pytest.raises(ValueError, match=why):
        action_map(MultiDiscrete([2, 3])).read_mask(mask)
