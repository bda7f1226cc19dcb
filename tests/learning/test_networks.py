"""The default network learns from grids, texts and sequences, and the examples' own networks learn too."""

from statistics import fmean

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.builders import Rig
from tests.config.resolving import resolved

QUICK = {"fleet": {"unroll": 8, "envs": 16, "batch": 16}, "optim": {"passes": 2, "lr": 3e-3}}
COLOURS = ("red", "green", "blue")


class Riddle(gymnasium.Env):
    """One of three actions pays, and only the observation's `form` says which."""

    action_space = spaces.Discrete(3)

    def __init__(self, form):
        self.form = form
        self.observation_space = {
            "text": spaces.Text(24),
            "sequence": spaces.Sequence(spaces.Discrete(3)),
            "grid": spaces.Box(0, 255, (4, 4, 1), np.uint8),
        }[form]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.pose(), {}

    def step(self, action):
        reward = float(action == self.answer)
        self.t += 1
        return self.pose(), reward, self.t == 8, False, {}

    def pose(self):
        random = self.np_random
        self.answer, other = random.permutation(3)[:2]
        if self.form == "text":  # Both colours are named, so the order of the words matters.
            return f"{random.choice(['get', 'go to'])} {COLOURS[self.answer]} not {COLOURS[other]}"
        if self.form == "sequence":
            return (*random.integers(3, size=random.integers(5)), self.answer)
        grid = np.zeros((4, 4, 1), np.uint8)
        grid[random.integers(4), random.integers(4)] = random.choice([[4, 7], [5, 9], [6, 8]][self.answer])
        return grid


def score_after(updates, env, **settings):
    """Train, and return the mean score of the episodes in one more unroll."""
    rig = Rig(env, **QUICK, **settings)
    for _ in range(updates):
        rig.update(rig.unroll())
        rig.send_weights()
    return fmean(score for episodes in rig.episodes(rig.unroll()) for score, _ in episodes)


@pytest.mark.extended
@pytest.mark.parametrize(("form", "updates"), [("text", 25), ("sequence", 25), ("grid", 50)])
def test_the_default_network_learns_from_it(form, updates):
    assert score_after(updates, f"{__name__}:Riddle", env_args={"form": form}, loss={"discount": 0}) > 0.8 * 8


@pytest.mark.extended
def test_the_example_encoder_finds_the_one_entity_that_matters():
    model = {"encoder": "examples.my_encoder:Attention", "separate_value": False}
    assert score_after(100, "examples.my_encoder:Beacons", model=model, env_max_length=5) > 0.9


def test_the_example_core_remembers():
    model = {"core": "examples.my_core:GRU"}
    assert score_after(90, "impala/Recall-v0", env_args={"blanks": 1}, model=model) > 0.9


@pytest.mark.parametrize("core", ["LSTM", "examples.my_core:GRU"])
def test_any_core_brings_the_recipe_for_memory_in_which_muon_steps_it(core):
    rig = Rig("impala/Recall-v0", model={"core": core})
    assert rig.config.loss["lam"] < resolved({"env": "impala/Recall-v0"}).loss["lam"]
    assert rig.config.optim.name == "muon"
    assert sum(".core." in name for name in rig.learner.step.roles.muon) == 2


def test_the_example_with_an_auxiliary_loss_keeps_the_atari_recipe():
    own = resolved({"env": "Pong", "algo": "examples.my_auxiliary_loss:RewardPrediction"}).model_dump()
    assert own["loss"].pop("prediction_weight") == 1
    assert own | {"algo": "impala"} == resolved({"env": "Pong"}).model_dump()


def test_the_auxiliary_loss_adds_to_impalas_and_trains_the_encoder_which_runs_once():
    plain = Rig("CartPole-v1", fleet={"unroll": 8})
    rig = Rig("CartPole-v1", fleet={"unroll": 8}, algo="examples.my_auxiliary_loss:RewardPrediction")
    unroll = plain.unroll()
    calls = []
    rig.agent.torsos.register_forward_hook(lambda *_: calls.append(1))
    loss, metrics = rig.loss(unroll)
    assert len(calls) == 1
    assert (loss - metrics["prediction_error"]).allclose(plain.loss(unroll)[0], atol=1e-5)
    metrics["prediction_error"].sum().backward()
    assert all(parameter.grad.any() for parameter in rig.agent.torsos.parameters())
