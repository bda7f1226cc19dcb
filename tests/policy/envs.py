"""Envs that only the tests of evaluation and export need."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv


class Quiet(gymnasium.Env):
    """Pays `pay` at each of its steps, whatever the agent does."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, steps=3, pay=1.0):
        self.steps = steps
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), self.pay, self.t == self.steps, False, {}


class Locked(Quiet):
    def __init__(self, api_key):
        super().__init__()
        assert api_key == "sesame"
        self.is_open = True


class Filed(Locked):
    """Takes the place of its levels, as well as a secret."""

    def __init__(self, api_key, levels, steps):
        super().__init__(api_key)
        self.steps = steps


class TwoHands(Quiet):
    """Its flat mask lets the left hand take only option 0, and the right only option 2."""

    order = ("left", "right")

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Dict([(hand, spaces.Discrete(3)) for hand in self.order])

    def action_masks(self):
        legal = {"left": [1, 0, 0], "right": [0, 0, 1]}
        return np.concatenate([legal[hand] for hand in self.order])


class Spoiled(Quiet):
    """Gives NaN in one part of its second step."""

    def __init__(self, part="nothing"):
        super().__init__()
        self.part = part

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.t == 2 and self.part == "observation":
            observation[0] = np.nan
        if self.t == 2 and self.part == "reward":
            reward = np.nan
        return observation, reward, *rest


class Lottery(Quiet):
    """An episode is either one step or 30, at random, and pays a number that it draws."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.steps = self.np_random.choice([1, 30])
        self.pay = self.np_random.random()
        return result


gymnasium.register("tests/Lottery-v0", Lottery)


class Painted(Quiet):
    """Draws an orange left half and a black right half, as floats with the channels first."""

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        picture = np.zeros((3, 32, 48))
        picture[:2, :, :24] = np.array([1.0, 0.5])[:, None, None]
        return picture


def uneven(num_envs, mode="NextStep"):
    """Sub-env n has episodes of n + 1 steps, which pay 1 each."""
    return SyncVectorEnv([lambda n=n: Quiet(steps=n + 1) for n in range(num_envs)], autoreset_mode=mode)


def four_uneven(mode="NextStep"):
    return uneven(4, mode)


def four_lotteries():
    return SyncVectorEnv([Lottery] * 4)
