"""Short, seeded runs in which each part of the family of agents must show what it is for."""

import pytest

from impala.algorithms.registry import ALGORITHMS
from tests.builders import toy
from tests.learning.training import greedy_score

BRISK = {"fleet": {"unroll": 16}, "optim": {"lr": 5e-3, "minibatch": 256}}


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_agent_learns_to_match_a_cue(tmp_path, algo):
    assert greedy_score(tmp_path, toy("Match"), 8000, episodes=20, algo=algo) == 4


# A3C makes one pass over each batch and the others make four, so all three take the same number of gradient steps.
@pytest.mark.parametrize(("algo", "frames"), [("impala", 4000), ("ppo", 4000), ("a3c", 16_000)])
@pytest.mark.parametrize("kind", ["box", "multi"])
def test_box_and_multi_discrete_actions_are_learned(tmp_path, algo, frames, kind):
    assert greedy_score(tmp_path, toy("Target"), frames, 20, env_args={"kind": kind}, algo=algo, **BRISK) > -0.3


@pytest.mark.parametrize(
    ("algo", "loss", "core", "expected"),
    [
        ("impala", {}, "lstm", 1),
        ("impala", {}, "none", 0.5),
        ("nstep-q", {"anneal_frames": 5000, "target_frames": 500}, "lstm", 1),
    ],
)
@pytest.mark.extended
def test_recall_needs_the_lstm(tmp_path, algo, loss, core, expected):
    settings = {"algo": algo, "loss": loss, "model": {"core": core}, "env_args": {"blanks": 2}, **BRISK}
    assert greedy_score(tmp_path, "impala/Recall-v0", 15_000, **settings) == pytest.approx(expected, abs=0.12)


@pytest.mark.parametrize(("curiosity", "expected"), [("icm", 1), ("none", 0)])
@pytest.mark.extended
def test_rooms_needs_curiosity(tmp_path, curiosity, expected):
    assert greedy_score(tmp_path, "impala/Rooms-v0", 40_000, episodes=1, curiosity=curiosity) == expected


@pytest.mark.extended
@pytest.mark.parametrize(("algo", "frames"), [("a3c", 45_000), ("nstep-q", 35_000)])
def test_waypoints_is_learned_from_pixels(tmp_path, algo, frames):
    # The best is 5/6, and one episode in the hundred that goes round in circles costs 0.11.
    assert greedy_score(tmp_path, "impala/Waypoints-v0", frames, algo=algo, optim={"lr": 1.5e-3}) > 0.7


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model": {"torso": "examples.my_torso:wide"}},
        {"algo": "examples.my_algorithm:Optimist", "loss": {"regret": 0.8}},
    ],
)
def test_the_examples_learn(tmp_path, settings):
    env = "examples.my_env:Corridor"
    assert greedy_score(tmp_path, env, 10_000, episodes=1, env_args={"length": 4}, **settings) == -4
