"""Small envs that a careless agent gets wrong."""

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.cue_envs import Cue


class BitFlip(gymnasium.Env):
    """Flip one bit at a time until the state equals the goal, which pays 1. There are just enough steps to do so.

    Whether a bit should be flipped depends on the state and the goal together.
    """

    def __init__(self, bits=4, form="dict"):
        self.bits = bits
        self.form = form
        self.action_space = spaces.Discrete(bits)
        vector = spaces.MultiBinary(bits)
        self.observation_space = {
            "dict": spaces.Dict(state=vector, goal=vector),
            "tuple": spaces.Tuple([vector, vector]),
            "image": spaces.Dict(state=spaces.Box(0, 255, (36, 36, 1), np.uint8), goal=vector),
        }[form]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.integers(2, size=self.bits, dtype=np.int8)
        self.goal = self.state
        while (self.goal == self.state).all():
            self.goal = self.np_random.integers(2, size=self.bits, dtype=np.int8)
        self.steps = 0
        return self.show(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        is_solved = bool((self.state == self.goal).all())
        return self.show(), float(is_solved), is_solved or self.steps == self.bits, False, {}

    def show(self):
        if self.form == "tuple":
            return self.state, self.goal
        if self.form == "dict":
            return {"state": self.state, "goal": self.goal}
        stripes = 255 * self.state.astype(np.uint8).repeat(36 // self.bits)
        return {"state": np.broadcast_to(stripes[:, None, None], (36, 36, 1)), "goal": self.goal}


class Glitching(Cue):
    """Pays `size` once, at the step `at` of the first env to get there."""

    has_glitched = False

    def __init__(self, at, size=1e6):
        super().__init__()
        self.at = at
        self.size = size
        self.total_steps = 0

    def pay(self, action):
        self.total_steps += 1
        if self.total_steps == self.at and not Glitching.has_glitched:
            Glitching.has_glitched = True
            return self.size
        return super().pay(action)


class Lottery(gymnasium.Env):
    """Action 0 pays 1. Action 1 pays 100,000 once in 500 tries, and so is worth 200 times as much."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        reward = 1.0
        if action == 1:
            reward = 1e5 * (self.np_random.random() < 1 / 500)
        return 0, reward, True, False, {}
