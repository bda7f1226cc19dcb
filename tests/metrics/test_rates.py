"""The success rate, in training and in `impala eval`."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from tests.builders import charts

SMALL = ["--serial", "--frames", 400, "--fleet.envs", 4, "--fleet.batch", 4, "--fleet.unroll", 32]


class Silent(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(2)
    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return 0, {}

    def step(self, action):
        return 0, 1.0, True, False, self.info(self.episodes % 4 == 0)

    def info(self, is_success):
        return {}


class IsSuccess(Silent):
    def info(self, is_success):
        return {"is_success": np.float32(is_success)}


class OnlyOnSuccess(Silent):
    def info(self, is_success):
        return {"success": True} if is_success else {}


def vector(num_envs):
    return SyncVectorEnv([OnlyOnSuccess] * num_envs, autoreset_mode="SameStep")


@pytest.fixture(autouse=True)
def brief_evaluations(monkeypatch):
    monkeypatch.setattr("impala.evaluation.schedule._MOST_EPISODES", 20)


@pytest.mark.parametrize("names", ["IsSuccess", "OnlyOnSuccess", "vector", "IsSuccess,Silent"])
def test_one_success_in_four_is_reported_as_that(cli, names):
    env = ",".join(f"{__name__}:{name}" for name in names.split(","))
    code, _, err = cli("train", "--env", env, "--run", "run", *SMALL)
    assert code == 0, err
    assert json.loads(Path("run/summary.json").read_text())["success_rate"] == pytest.approx(0.25, abs=0.03)
    assert charts(Path("run"))["learner/success_rate"][-1][1] == pytest.approx(0.25, abs=0.03)
    _, out, _ = cli("eval", "run", "--json", "--trust", "--episodes", 8)
    assert json.loads(out)["success_rate"] == 0.25


def test_an_env_that_says_nothing_has_no_success_rate(cli):
    cli("train", "--env", f"{__name__}:Silent", "--run", "run", *SMALL)
    assert "success_rate" not in json.loads(Path("run/summary.json").read_text())
    assert "success" not in cli("eval", "run", "--json", "--trust")[1]
