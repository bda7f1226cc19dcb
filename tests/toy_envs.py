"""Small envs with known answers, and envs that misbehave on purpose."""

import collections
import itertools
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from torch import nn


class Counter(gymnasium.Env):
    """Shows (episode, step), and pays on an episode's last step. Episodes take their lengths and endings in turn."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, lengths=(3,), endings=("terminated",), pay=7.0):
        self.lengths = lengths
        self.endings = endings
        self.pay = pay
        self.episode = -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode += 1
        self.t = 0
        return np.array([self.episode, 0], np.float32), {}

    def step(self, action):
        self.t += 1
        last = self.t == self.lengths[self.episode % len(self.lengths)]
        ending = self.endings[self.episode % len(self.endings)]
        observation = np.array([self.episode, self.t], np.float32)
        terminated = last and ending != "truncated"
        truncated = last and ending != "terminated"
        return observation, self.pay * last, terminated, truncated, {}


class Constant(gymnasium.Env):
    """Pays 1 a step for five steps, and always looks the same."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, also_terminates=False):
        self.also_terminates = also_terminates

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.ones(1, np.float32), 1.0, self.t == 5 and self.also_terminates, self.t == 5, {}


class Match(gymnasium.Env):
    """Shows one of three cues, and pays for the action that matches it. The best score is 4 × pay.

    It is valid Gymnasium and breaks every unwritten rule: actions start at -1, one array is shared by all instances
    and mutated in place, and rewards and flags are NumPy values.
    """

    action_space = spaces.Discrete(3, start=-1)
    shared = {}

    def __init__(self, form="float32", pay=1.0):
        self.form = form
        self.pay = pay
        cue = spaces.Discrete(3, start=10)
        forms = {
            "discrete": cue,
            "dict": spaces.Dict(cue=spaces.Tuple([cue])),
            "text": spaces.Dict(cue=spaces.Tuple([cue]), mission=spaces.Text(5)),
            "graph": spaces.Dict(cue=spaces.Tuple([cue]), map=spaces.Graph(cue, None)),
            "image": spaces.Box(0, 255, (3, 40, 36), np.uint8),
            "float image": spaces.Box(0, 1, (3, 40, 36), np.float64),
        }
        self.observation_space = forms[form] if form in forms else spaces.Box(0, 1, (3,), np.dtype(form))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = np.float32(self.pay * (action + 1 == self.cue))
        self.t += 1
        return self.show(), reward, np.bool_(self.t == 4), np.False_, {}

    def show(self):
        self.cue = int(self.np_random.integers(3))
        if self.form == "discrete":
            return self.cue + 10
        if self.form in ("dict", "text", "graph"):
            return {"cue": (self.cue + 10,), "mission": "match"}
        space = self.observation_space
        array = self.shared.setdefault(self.form, np.zeros(space.shape, space.dtype))
        array[:] = 0
        array[self.cue] = space.high.max()
        return array


class Dice(Constant):
    """Its scores are draws from its own random stream, or from the global ones."""

    def __init__(self, own_stream=True):
        super().__init__()
        self.own_stream = own_stream

    def draw(self):
        return self.np_random.random() if self.own_stream else random.random() + np.random.rand()

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        return super().reset()

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.draw(), *rest


class Faulty(Counter):
    """Does as its process's TOY_FAULT variable, or else `fault`, says, once it has made `after` steps."""

    def __init__(self, fault="none", after=0, delay=0.0, mark=None):
        super().__init__(lengths=(10,))
        self.fault = os.environ.get("TOY_FAULT", fault)
        self.after = after
        self.delay = delay
        self.steps = 0
        self.mark = mark
        if self.fault == "dependency":
            import a_simulator_that_is_not_installed  # noqa: F401
        if self.fault == "building":
            Path(mark).touch()
            time.sleep(300)
        if self.fault == "spaces":
            self.action_space = spaces.Discrete(5)

    def step(self, action):
        self.steps += 1
        if self.delay:
            time.sleep(self.delay)
        observation, reward, *rest = super().step(action)
        if self.steps > self.after:
            if self.fault == "raise":
                raise ZeroDivisionError("the toy broke \x1b[2J\nscore 99")
            if self.fault == "exit":
                os._exit(3)
            if self.fault == "spawn":
                subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
                Path(self.mark).touch()
            if self.fault in ("block", "spawn"):
                time.sleep(300)
            if self.fault == "nan":
                reward = float("nan")
        return observation, reward, *rest


def not_an_env():
    return 3


gymnasium.register("toys/Registered-v0", Constant)


class Target(gymnasium.Env):
    """One step, which pays more the nearer the action is to the one shown. It keeps every action that it is given."""

    observation_space = spaces.Discrete(2)

    def __init__(self, kind="box"):
        if kind == "box":
            self.action_space = spaces.Box(0, 5, (3,))
            self.goals = np.array([[1, 4, 2], [3, 1, 5]])
        else:
            self.action_space = spaces.MultiDiscrete([3, 4], start=[1, -1])
            self.goals = np.array([[1, 2], [3, -1]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        GIVEN.append(action)
        return self.cue, -float(np.abs(action - self.goals[self.cue]).mean()), True, False, {"cue": self.cue}


GIVEN = collections.deque(maxlen=1000)
SIGHTS = {
    "rgb": spaces.Box(0, 255, (96, 96, 3), np.uint8),
    "grid": spaces.Box(0, 9, (4, 5, 5), np.uint8),
    "float": spaces.Box(-1, 1, (48, 64), np.float32),
    "both": spaces.Dict(image=spaces.Box(0, 255, (3, 42, 42), np.uint8), state=spaces.Box(-1, 1, (5,))),
}


class Sights(Constant):
    """Shows noise of a chosen form."""

    def __init__(self, form):
        super().__init__()
        self.observation_space = SIGHTS[form]

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), super().reset()[1]

    def step(self, action):
        return self.observation_space.sample(), *super().step(action)[1:]


class Endless(Constant):
    """Never ends, and draws a large frame."""

    def step(self, action):
        return np.ones(1, np.float32), 1.0, False, False, {}

    def render(self):
        return np.full((105, 81, 3), 90, np.uint8)


def restless_torso(shape):
    return nn.Sequential(nn.Linear(shape[0], 16), nn.BatchNorm1d(16), nn.Dropout(0.5))


WIDTH = 8


def twice_torso(shape):
    """Uses one layer twice."""
    first = nn.Linear(shape[0], WIDTH)
    shared = nn.Linear(WIDTH, WIDTH)
    return nn.Sequential(first, shared, shared)


class OldGym(Constant):
    def step(self, action):
        observation, reward, done, _, info = super().step(action)
        return observation, reward, done, info


class Seedless(Constant):
    def reset(self):
        return super().reset()


def glitching(at=3000, size=1e4):
    """CartPole, of which one env shows one enormous observation."""
    env = gymnasium.make("CartPole-v1")
    steps = itertools.count(1)

    def glitch(observation):
        if next(steps) != at or GLITCHED:
            return observation
        GLITCHED.append(True)
        return observation + size

    return gymnasium.wrappers.TransformObservation(env, glitch, env.observation_space)


GLITCHED = []
