"""An env of your own: impala train --env examples.my_env:Corridor --env-arg length=8"""

import gymnasium
import numpy as np
from gymnasium import spaces


class Corridor(gymnasium.Env[np.ndarray, int]):
    """Walk right to the end. Each step costs 1, so the best score is −length."""

    def __init__(self, length: int = 5) -> None:
        self.length = length
        self.observation_space = spaces.Box(0, length, (1,), np.float32)
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = 0
        self.steps = 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.position = max(0, self.position + (1 if action else -1))
        self.steps += 1
        terminated = self.position == self.length
        truncated = self.steps == 100
        return self.observe(), -1.0, terminated, truncated, {"position": self.position}

    def observe(self) -> np.ndarray:
        return np.array([self.position], np.float32)
