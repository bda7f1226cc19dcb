"""Refuses an env that normalises its observations or its rewards by statistics of its own.

Such statistics differ in every copy of the env and are in no checkpoint. A saved policy would meet other observations
than it was trained on, and every score would be in units that keep changing.
"""

from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from impala.envs.pettingzoo import is_game
from impala.envs.wrappers import sub_env_values
from impala.errors import UsageError

# By the attribute that holds the statistics. Gymnasium's plain and vector wrappers use these, as do their many copies.
_REASONS = {
    "obs_rms": (
        "normalises its observations by running statistics, as NormalizeObservation does, and no checkpoint would hold "
        "them; remove that wrapper, because the agent normalises its inputs by itself"
    ),
    "return_rms": (
        "scales its rewards by running statistics, as NormalizeReward does, so no score would be true; remove that "
        "wrapper, because the agent scales its values by itself (--model.scale-value)"
    ),
}


def check_not_normalizing(env: Any, env_name: str) -> None:
    """Statistics that are frozen, with `update_running_mean = False`, are a fixed part of the env and are allowed."""
    for inner in _envs_within(env, set()):
        for attribute, reason in _REASONS.items():
            if _updates_statistics(inner, attribute):
                raise UsageError(f"{env_name} {reason}")


def _updates_statistics(env: Any, attribute: str) -> bool:
    if isinstance(env, AsyncVectorEnv):  # Its sub-envs are in other processes.
        if not sub_env_values(env, attribute):
            return False
        return any(sub_env_values(env, "update_running_mean") or [True])
    if getattr(env, "__dict__", {}).get(attribute) is None:
        return False
    return bool(getattr(env, "update_running_mean", True))


def _envs_within(env: Any, seen: set[int]) -> Iterator[Any]:
    """Yield the env and every env that it holds: what it wraps, its sub-envs, and any that it only delegates to."""
    seen.add(id(env))
    yield env
    for value in list(getattr(env, "__dict__", {}).values()):
        for member in _members(value):
            if _is_env(member) and id(member) not in seen:
                yield from _envs_within(member, seen)


def _members(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def _is_env(value: Any) -> bool:
    return isinstance(value, gymnasium.Env | VectorEnv) or is_game(value)
