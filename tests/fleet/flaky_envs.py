"""Envs that fail on cue, or that need a secret."""

import contextlib
import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from impala.envs.base import UnsupportedEnv

SECRET = "hunter2-hunter2"


class Flaky(gymnasium.Env):
    """Pays `pay` for each of ten steps. On its step number `at`, it takes the first line of a file and does that.

    The file outlives the env, so each fault happens once, in whichever process and however often the env is rebuilt.
    """

    observation_space = spaces.Box(0, 10, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, faults, at=1, pay=1.0):
        self.faults = Path(faults)
        self.at = at
        self.pay = pay
        self.steps = 0
        self.fault = None
        if self.take_fault(only="build"):
            raise ConnectionError("the simulator is not up yet")

    def take_fault(self, only=None):
        lines = self.faults.read_text().split()
        if not lines or only not in (None, lines[0]):
            return None
        self.faults.write_text("\n".join(lines[1:]))
        return lines[0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        self.steps += 1
        observation = np.full(1, self.t, np.float32)
        if self.steps == self.at:
            self.fault = self.take_fault()
            self.misbehave(observation)
        reward = 1e30 if self.fault == "enormous" else self.pay
        return observation, reward, self.t == 10, False, {}

    def misbehave(self, observation):
        match self.fault:
            case "raise":
                raise ZeroDivisionError("the toy broke")
            case "unsupported":
                raise UnsupportedEnv("this env would be misread")
            case "nan":
                observation[0] = np.nan
            case "exit":
                os._exit(3)
            case "sleep":
                time.sleep(300)
            case "spin":
                spin()

    def close(self):
        if self.fault == "spin":
            spin()


def spin():
    """Loop for far longer than any test waits, as code that retries whatever goes wrong does."""
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        with contextlib.suppress(Exception):
            time.sleep(0.001)


class Locked(Flaky):
    """Works only with the right key, and quotes that key in the errors that it raises."""

    def __init__(self, faults, api_key):
        assert api_key == SECRET
        super().__init__(faults)

    def misbehave(self, observation):
        if self.fault:
            raise PermissionError(f"the key {SECRET} has expired")


class Task(gymnasium.Env):
    """Shows its task's number, and pays that much on each step."""

    observation_space = spaces.Box(0, 10, (1,), np.float32)
    action_space = spaces.Discrete(2)
    number = 0

    def reset(self, *, seed=None, options=None):
        return np.full(1, self.number, np.float32), {}

    def step(self, action):
        return np.full(1, self.number, np.float32), float(self.number), False, False, {}


class Task1(Task):
    number = 1


class Task2(Task):
    number = 2


class Task3(Task):
    number = 3
