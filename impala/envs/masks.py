"""Finds the mask of legal actions, wherever an env keeps it."""

from collections.abc import Mapping
from typing import Any

from impala.envs.wrappers import layers

MASK_KEY = "action_mask"
"""The key of a mask in a Dict observation or in an info."""

MASK_METHOD = "action_masks"
"""The method, or the attribute, of an env that gives its mask."""


def find_mask(observation: Any, info: Any, env: Any = None) -> Any:
    """Look in the observation, then in the info, and then ask the env. Return None if there is no mask."""
    for holder in (observation, info):
        if isinstance(holder, Mapping) and holder.get(MASK_KEY) is not None:
            return holder[MASK_KEY]
    source = mask_source(env)
    return source() if callable(source) else source


def mask_source(env: Any) -> Any:
    """Return `action_masks` of the outermost wrapper that has it, or of the env inside them, or else None."""
    for layer in layers(env):
        if hasattr(layer, MASK_METHOD):
            return getattr(layer, MASK_METHOD)
    return None
