"""Recognises an Atari game that a user's factory or wrappers have built, so that it is treated as one."""

import math
from collections.abc import Mapping
from typing import Any

import ale_py
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import SyncVectorEnv, VectorEnv

from impala.envs.atari.single import AtariEnv
from impala.envs.wrappers import layers, sub_env_values

# The attributes in which Gymnasium's wrappers, and those of Stable-Baselines3, keep how often they repeat an action.
_SKIP_ATTRIBUTES = ("frame_skip", "skip", "_skip")
# Of all EnvPool's envs, only the Atari games have both of these in their config.
_ENVPOOL_KEYS = {"frame_skip", "noop_max"}


def atari_frame_skip(env: Any) -> int | None:
    """Return the emulator's frames for each step of an Atari game, behind any wrappers. For another env, None."""
    if isinstance(env, VectorEnv):
        return _vector_frame_skip(env.unwrapped)
    game = env.unwrapped
    if isinstance(game, AtariEnv):
        own_skip = 1  # It keeps its skip in `frame_skip`, as a wrapper does.
    elif isinstance(game, ale_py.env.AtariEnv):
        own_skip = _mean_skip(game._frameskip)  # ale-py has no public way to read it.
    else:
        return None
    return own_skip * math.prod(_layer_skip(layer) for layer in layers(env))


def _vector_frame_skip(env: Any) -> int | None:
    config = getattr(env, "config", None)
    if isinstance(config, Mapping) and config.keys() >= _ENVPOOL_KEYS:
        return int(config["frame_skip"])
    if isinstance(env, AtariVectorEnv):
        return _measure_frame_skip(env)
    if isinstance(env, SyncVectorEnv):
        return atari_frame_skip(env.envs[0])

    # Sub-envs in other processes can only be asked for attributes.
    emulator_skips = sub_env_values(env, "_frameskip")
    if not emulator_skips:
        return None
    wrapper_skips = [sub_env_values(env, name) for name in _SKIP_ATTRIBUTES]
    return _mean_skip(emulator_skips[0]) * math.prod(int(skips[0]) for skips in wrapper_skips if skips)


def _measure_frame_skip(env: AtariVectorEnv) -> int:
    """ale-py's vector env does not keep its skip, so count the frames of one step."""
    before = env.reset()[1]["episode_frame_number"][0]
    assert env.action_space.shape is not None
    no_operation = np.zeros(env.action_space.shape, env.action_space.dtype)
    after = env.step(no_operation)[-1]["episode_frame_number"][0]
    return int(after - before)


def _layer_skip(layer: Any) -> int:
    attributes = vars(layer)
    for name in _SKIP_ATTRIBUTES:
        if name in attributes:
            return int(attributes[name])
    return 1


def _mean_skip(skip: int | tuple[int, int]) -> int:
    """Some ids skip a random number of frames, between two bounds."""
    return round(float(np.mean(skip)))
