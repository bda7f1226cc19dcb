"""A game's steps, recorded once. Any network can then make unrolls of them, with no emulator to build or to run."""

import contextlib
import copy
import pickle
from pathlib import Path
from unittest import mock

import numpy as np

from impala.actor import factory
from impala.build.resolve import Plan
from impala.envs.factory import make_actor_envs
from impala.spec import EnvSpec
from impala.unroll import Step

DELIVERIES = 2  # An actor's, which is how long a tape is.


class TapedEnvs:
    """Shows the first `width` columns of a tape, whatever the actions."""

    def __init__(self, tape: Path, spec: EnvSpec, width: int) -> None:
        self.spec = spec
        self._width = width
        self._steps = iter(pickle.loads(tape.read_bytes()))

    def reset(self) -> Step:
        observation, *fields = next(self._steps)
        observation = {key: value[: self._width] for key, value in observation.items()}
        return Step(observation, *(field[: self._width] for field in fields))

    def step(self, action: np.ndarray) -> Step:
        return self.reset()

    def close(self) -> None:
        pass


def record_tape(plan: Plan, tape: Path) -> int:
    """Play one actor's envs at random, and return the number of steps that they took."""
    fleet = plan.config.fleet
    [choices] = plan.spec.actions.discrete
    actions = np.random.default_rng(0).integers(choices, size=(DELIVERIES * fleet.unroll, fleet.envs))
    [envs] = make_actor_envs(plan.config, plan.spec, seed=1)
    with contextlib.closing(envs):
        steps = [copy.deepcopy(envs.reset())]  # The envs write each step over the last.
        steps += [copy.deepcopy(envs.step(action)) for action in actions]
    tape.write_bytes(pickle.dumps(steps))
    return actions.size


def taped_actor(plan: Plan, tape: Path) -> factory.ActorParts:
    envs = TapedEnvs(tape, plan.spec, plan.config.fleet.envs)
    with mock.patch.object(factory, "make_actor_envs", return_value=[envs]):
        return factory.make_actor(plan.config, plan.spec, seed=1)
