"""An actor refuses to play an env that is not, in every way, the one that the run was started with."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from impala.actor.factory import make_actor
from impala.build.resolve import resolve
from impala.errors import UsageError


def box(low=0, high=1, size=2, dtype=np.float32):
    return spaces.Box(low, high, (size,), dtype)


class Local(gymnasium.Env):
    """Its spaces depend on the machine, for which the class's attributes stand in."""

    observation_space = spaces.Dict(goal=box(), state=box())
    action_space = spaces.Dict(gear=spaces.Discrete(3), steer=box())

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


@pytest.fixture(scope="module")
def plan():
    return resolve({"env": f"{__name__}:Local", "fleet": {"envs": 1}}, "cpu")


@pytest.mark.parametrize(
    ("name", "space"),
    [
        pytest.param("observation_space", spaces.Dict(aim=box(), state=box()), id="a part's name"),
        pytest.param("observation_space", spaces.Dict(goal=box(size=3), state=box()), id="a shape"),
        pytest.param("observation_space", spaces.Dict(goal=box(high=2), state=box()), id="an observation's bounds"),
        pytest.param("observation_space", spaces.Dict(goal=box(dtype=np.int32), state=box()), id="a dtype"),
        pytest.param("action_space", spaces.Dict(gear=spaces.Discrete(3), turn=box()), id="an action's name"),
        pytest.param("action_space", spaces.Dict(gear=spaces.Discrete(3), steer=box(low=-1)), id="an action's bounds"),
        pytest.param("action_space", spaces.Dict(gear=spaces.Discrete(3, start=1), steer=box()), id="an offset"),
    ],
)
def test_an_env_that_differs_here_is_refused(plan, monkeypatch, name, space):
    make_actor(plan.config, plan.spec, seed=0).close()
    monkeypatch.setattr(Local, name, space)
    with pytest.raises(UsageError):
        make_actor(plan.config, plan.spec, seed=0)
