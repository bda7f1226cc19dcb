"""Short serial runs, and envs whose scores are known in advance."""

import json
from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces

import impala
from impala.config.defaults import merge

BATCH = 512  # Steps.
SHORT = {"fleet": {"unroll": 32}, "optim": {"passes": 1, "minibatch": 256}}
EVERY_UPDATE = 1e-6  # A `checkpoint_every` that gives a row of metrics and a checkpoint after each update.


def train(run, callback=None, **settings):
    """Train in this process. A call that names no env resumes the run."""
    if "env" in settings:
        settings = merge(SHORT, settings)
    return impala.train(impala.Config(**settings), run, serial=True, device="cpu", callback=callback)


def read_json(path):
    return json.loads(path.read_text())


def own(name):
    return f"{__name__}:{name}"


class Scripted(gymnasium.Env):
    """Pays at the end of each episode, whatever the agent does.

    It pays `spike` in the episodes from `spike_from` up to `spike_to`, counted for each env, and otherwise `usual`.
    Envs that are built after the first spike, as those of an evaluation are, never have one.
    """

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)
    has_spiked = False

    def __init__(self, length=15, usual=1.0, spike=0.0, spike_from=0, spike_to=0):
        self.length = length
        self.usual = usual
        self.spike = spike
        self.spiking = range(0) if Scripted.has_spiked else range(spike_from, spike_to)
        self.episode = -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode += 1
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        is_last = self.steps == self.length
        score = self.usual
        if self.episode in self.spiking:
            Scripted.has_spiked = True
            score = self.spike
        return np.zeros(1, np.float32), score * is_last, is_last, False, {}


def endless():
    return Scripted(length=-1)


def long_and_lost():
    return Scripted(length=400, usual=-5.0)


def unequal(num_envs=1):
    """A vector env whose sub-envs score 0, 1, 2 or 3, and take the longer over an episode the more they score."""
    scores = [index * 4 // num_envs for index in range(num_envs)]
    makers = [partial(Scripted, length=1 + 3 * score, usual=score) for score in scores]
    return gymnasium.vector.SyncVectorEnv(makers)


class Twin(Scripted):
    """The same env under another name, to be a second task."""
