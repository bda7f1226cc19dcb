"""Builds envs with no agent, and plays them."""

import itertools
import sys

import gymnasium
import numpy as np

import impala
from impala.envs.factory import describe, make_envs

_numbers = itertools.count()


def named(factory):
    """Give a test's own factory a module:name."""
    name = f"factory_{next(_numbers)}"
    setattr(sys.modules[__name__], name, factory)
    return f"{__name__}:{name}"


def config_of(env, **settings):
    return impala.Config(env=env if isinstance(env, str) else named(env), **settings)


def spec_of(env, **settings):
    return describe(config_of(env, **settings))


def envs_of(env, count=1, **settings):
    config = config_of(env, **settings)
    return make_envs(config, describe(config), count, seed=0)


def take_steps(envs, count, action=0):
    """Repeat one discrete action, and return the last step."""
    for _ in range(count):
        step = envs.step(np.full(envs.width, action))
    return step


class Spaces(gymnasium.Env):
    """Has any spaces. It shows `shown`, or else a sample, and keeps the actions that it is given."""

    def __init__(self, observations=None, actions=None, shown=None, info=None):
        self.observation_space = gymnasium.spaces.Discrete(2) if observations is None else observations
        self.action_space = gymnasium.spaces.Discrete(2) if actions is None else actions
        self.shown = shown
        self.info = info or {}
        self.given = []

    def reset(self, *, seed=None, options=None):
        return self.observe(), self.info

    def step(self, action):
        self.given.append(action)
        return self.observe(), 0.0, False, False, self.info

    def observe(self):
        return self.observation_space.sample() if self.shown is None else self.shown
