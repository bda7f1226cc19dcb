"""Cue, in each form that an env may take: the observation names the action that pays."""

import time
from functools import partial

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList
from pettingzoo import ParallelEnv

STEPS = 4  # And so the best score.


class Cue(gymnasium.Env):
    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(3)

    def __init__(self, steps=STEPS, truncates=False):
        self.steps = steps
        self.truncates = truncates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show()

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = self.pay(action)
        self.t += 1
        observation, info = self.show()
        last = self.t == self.steps
        return observation, reward, last and not self.truncates, last and self.truncates, info

    def show(self):
        self.cue = int(self.np_random.integers(3))
        return self.cue, {"cue": self.cue}

    def pay(self, action):
        return float(action == self.cue)


class Masked(Cue):
    """Action 3 is never legal, nor is the one after the cue. An illegal move is an error."""

    action_space = spaces.Discrete(4)

    def __init__(self, by="info"):
        super().__init__()
        self.by = by
        if by == "observation":
            self.observation_space = spaces.Dict(cue=spaces.Discrete(3), action_mask=spaces.MultiBinary(4))
        if by == "method":
            self.action_masks = lambda: self.legal.astype(bool).tolist()

    def show(self):
        cue, _ = super().show()
        self.legal = np.zeros(4, np.int8)
        if self.t < self.steps:
            self.legal[:3] = 1
            self.legal[(cue + 1) % 3] = 0
        if self.by == "observation":
            return {"cue": cue, "action_mask": self.legal}, {}
        if self.by == "info":
            return cue, {"action_mask": self.legal}
        return cue, {}

    def pay(self, action):
        assert self.legal[action], "an illegal move"
        return super().pay(action)


class Tree(Cue):
    """Each part of the action pays a third. Its mask is nested too, and has nothing for the rest."""

    action_space = spaces.Dict(
        arm=spaces.Tuple([spaces.Box(-1, 3, (1,)), spaces.Dict(gear=spaces.Discrete(4, start=1))]),
        keys=spaces.MultiBinary(2),
    )

    def show(self):
        return super().show()[0], {"action_mask": {"arm": (None, {"gear": np.array([1, 1, 1, 0])})}}

    def pay(self, action):
        reach = action["arm"][0][0]
        gear = action["arm"][1]["gear"]
        assert gear != 4, "an illegal move"
        return (1 - abs(reach - self.cue) + (gear == self.cue + 1) + (action["keys"][0] == self.cue % 2)) / 3


class Open(Cue):
    """The best action is 2 inside the box's one bound."""

    def __init__(self, low=10.0, high=np.inf):
        super().__init__()
        self.action_space = spaces.Box(low, high, (1,))
        self.best = low + 2 if abs(low) < 1e9 else high - 2

    def pay(self, action):
        return 1 - abs(action[0] - self.best)


class Stacked(Cue):
    observation_space = spaces.Box(0, 255, (4, 36, 40, 3), np.uint8)

    def show(self):
        cue, info = super().show()
        frames = np.zeros(self.observation_space.shape, np.uint8)
        frames[cue, :, :, 2] = 200
        return frames, info


class Lying(Cue):
    """Gives something else than it declares, at the end of an episode."""

    observation_space = spaces.Dict(cue=spaces.Discrete(3), eye=spaces.Box(0, 255, (36, 40), np.uint8))

    def __init__(self, lie):
        super().__init__()
        self.lie = lie

    def show(self):
        return {"cue": super().show()[0], "eye": np.zeros((36, 40), np.uint8)}, {}

    def step(self, action):
        observation, reward, last, *_ = super().step(action)
        told = observation | {"reward": reward}
        if last:
            told |= LIES[self.lie]
        shown = {key: value for key, value in told.items() if value is not ...}
        return shown, told["reward"], last, False, None


LIES = {
    "shape": {"eye": np.zeros(3)},
    "turned": {"eye": np.zeros((40, 36), np.uint8)},
    "dim": {"eye": np.full((36, 40), 0.5)},
    "bright": {"eye": np.full((36, 40), 300)},
    "none": {"cue": None},
    "missing": {"cue": ...},
    "range": {"cue": -1},
    "fraction": {"cue": 1.5},
    "rewards": {"reward": np.ones(2)},
    "no reward": {"reward": None},
    "harmless": {"cue": torch.ones(1), "eye": [[[7.0]] * 40] * 36, "reward": torch.ones(1, requires_grad=True)},
}


class Half(Cue):
    """One of two tasks that can be told apart, and want opposite things."""

    observation_space = spaces.Discrete(6)
    size = 1.0
    offset = 0
    delay = 0.0

    def show(self):
        return super().show()[0] + self.offset, {}

    def pay(self, action):
        if self.delay:
            time.sleep(self.delay)
        return self.size * (action == (self.cue + self.offset // 3) % 3)


class Large(Half):
    size = 100.0


class Small(Half):
    size = 0.01
    offset = 3


class Slow(Half):
    offset = 3
    delay = 0.0005


def vector(num_envs, mode="NextStep", by=None):
    """Its episodes differ in length, and every other one ends by a time limit."""

    def sub_env(index):
        if by:
            return Masked(by)
        return Cue(1 + index % 3, truncates=index % 2 == 1)

    return SyncVectorEnv([partial(sub_env, index) for index in range(num_envs)], autoreset_mode=mode)


def three():
    return SyncVectorEnv([Cue] * 3)


class Party(ParallelEnv):
    """One agent leaves early, and one joins late. Each is paid for its own cue."""

    possible_agents = ["stays", "leaves", "joins"]
    metadata = {}
    _steps = {"stays": (0, 6), "leaves": (0, 2), "joins": (2, 6)}  # From and to.

    def __init__(self):
        self.games = {agent: Masked() for agent in self.possible_agents}

    def observation_space(self, agent):
        return Masked.observation_space

    def action_space(self, agent):
        return Masked.action_space

    def reset(self, seed=None, options=None):
        self.t = 0
        self.agents = ["stays", "leaves"]
        shown = {}
        for n, (agent, game) in enumerate(self.games.items()):
            start, end = self._steps[agent]
            game.steps = end - start
            shown[agent] = game.reset(seed=seed and seed + n)
        self.waiting = shown.pop("joins")
        return _by_field(shown, 2)

    def step(self, actions):
        assert list(actions) == self.agents
        results = {agent: self.games[agent].step(action) for agent, action in actions.items()}
        self.t += 1
        if self.t == self._steps["joins"][0]:
            results["joins"] = self.waiting[0], 0.0, False, False, self.waiting[1]
        self.agents = [agent for agent, result in results.items() if not result[2]]
        return _by_field(results, 5)


def _by_field(results, fields):
    """Turn a tuple for each agent into a tuple of dicts, as PettingZoo returns them."""
    return tuple({agent: result[field] for agent, result in results.items()} for field in range(fields))


def doubled(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)


def plus_one(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: reward + 1)


def wrapped_breakout():
    from impala.config.schema import AtariConfig
    from impala.envs.atari.single import AtariEnv

    return gymnasium.Wrapper(AtariEnv("breakout", AtariConfig()))


def conv3d(shape):
    return torch.nn.Sequential(
        torch.nn.Unflatten(1, (1, shape[0])),
        torch.nn.Conv3d(1, 4, (3, 8, 8), (3, 8, 8)),
        torch.nn.ReLU(),
        torch.nn.Flatten(),
    )


class Loose(Cue):
    """Its observation has another shape than its space, which can be read in one way only."""

    observation_space = spaces.Box(0, 2, (2,))

    def __init__(self, shape):
        super().__init__()
        self.shape = shape

    def show(self):
        return np.full(self.shape, super().show()[0]), {}


class _Telling(VectorWrapper):
    def action_masks(self):
        return np.array([env.unwrapped.legal for env in self.unwrapped.envs])


class _Listing(Masked):
    def show(self):
        return super().show()[0], {"action_mask": self.legal.tolist()}


def oddly_masked(form):
    if form == "party":
        party = Party()
        party.games = {agent: Masked("nothing") for agent in party.games}
        party.action_masks = lambda: {agent: game.legal for agent, game in party.games.items()}
        return party
    if form == "wrapper":
        return _Telling(vector(2, by="nothing"))
    if form == "lists":
        return SyncVectorEnv([_Listing] * 2)
    return DictInfoToList(vector(2, "SameStep", by="info"))
