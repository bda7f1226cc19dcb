"""The corridor of my_env.py in other forms. docs/your-own.md has a command for each."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from examples.my_env import Corridor


class Walled(Corridor):
    """A mask: at the start there is no going left."""

    def action_masks(self) -> list[bool]:
        return [self.position > 0, True]


class Rowed(Corridor):
    """Nested actions: a direction, and an effort that must be above a half."""

    def __init__(self, length: int = 5) -> None:
        super().__init__(length)
        self.action_space = spaces.Dict(right=spaces.Discrete(2), effort=spaces.Box(0, 1, (), np.float32))

    def step(self, action: dict) -> tuple:
        return super().step(int(action["right"] and action["effort"] > 0.5))


def hurried(env: gymnasium.Env) -> gymnasium.Env:
    """A wrapper."""
    return gymnasium.wrappers.TimeLimit(env, 20)


def many(num_envs: int, length: int = 5) -> SyncVectorEnv:
    """A vector env."""
    return SyncVectorEnv([lambda: Corridor(length)] * num_envs)
