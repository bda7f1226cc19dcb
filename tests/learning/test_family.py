"""Short, seeded runs in which each part of the family must show what it is for."""

import itertools

import pytest

import impala
from impala.algorithms.registry import ALGORITHMS
from impala.evaluation.play import evaluate
from tests.builders import toy

BRISK = {"fleet": {"unroll": 16}, "optim": {"lr": 5e-3, "minibatch": 256}}


@pytest.fixture
def score(tmp_path):
    """Train, and return the greedy policy's mean score."""

    def train_and_play(env, frames, episodes=100, **settings):
        run = tmp_path / str(settings.get("seed"))
        impala.train(impala.Config(env=env, frames=frames, **settings), run=run, serial=True)
        policy = impala.load_policy(run)
        return evaluate(policy, policy.make_env(), episodes, greedy=True, max_steps=500, seed=0).mean

    return train_and_play


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_agent_learns_to_match_a_cue(score, algo):
    assert score(toy("Match"), 8000, episodes=20, algo=algo) == 4


@pytest.mark.parametrize("algo", ["impala", "a3c", "ppo"])
@pytest.mark.parametrize("kind", ["box", "multi"])
def test_box_and_multi_discrete_actions_are_learned(score, algo, kind):
    frames = (
        6000 if kind == "multi" else 25_000 if algo == "a3c" else 12_000
    )  # A3C makes one pass, and the others four.
    assert score(toy("Target"), frames, 20, env_args={"kind": kind}, algo=algo, **BRISK) > -0.3


@pytest.mark.parametrize(
    ("algo", "core", "expected"), [("impala", "lstm", 1), ("nstep-q", "lstm", 1), ("impala", "none", 0.5)]
)
def test_recall_needs_the_lstm(score, algo, core, expected):
    settings = BRISK | {"algo": algo, "model": {"core": core}, "env_args": {"blanks": 2}}
    settings |= {"loss": {"anneal_frames": 5000, "target_frames": 500}} if algo == "nstep-q" else {}
    assert score("impala/Recall-v0", 15_000, **settings) == pytest.approx(expected, abs=0.12)


def test_rooms_is_solved_with_curiosity(tmp_path):
    config = impala.Config(env="impala/Rooms-v0", frames=100_000, curiosity="icm", stop_at_score=0.9)
    assert impala.train(config, run=tmp_path, serial=True)["status"] == "solved"


def test_rooms_is_seldom_solved_without(score):
    """One run in five stumbles on the goal within these frames, and once can be enough to learn from."""
    solved = (score("impala/Rooms-v0", 100_000, episodes=1, seed=seed, optim={"passes": 1}) for seed in (1, 2, 3))
    assert list(itertools.islice((score for score in solved if not score), 2)) == [0, 0]


@pytest.mark.parametrize(("algo", "frames"), [("a3c", 45_000), ("nstep-q", 35_000)])
def test_waypoints_is_learned_from_pixels(score, algo, frames):
    # The best is 5/6, and one episode in the hundred that goes round in circles costs 0.11.
    assert score("impala/Waypoints-v0", frames, algo=algo, optim={"lr": 1.5e-3}) > 0.7


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model": {"torso": "examples.my_torso:wide"}},
        {"algo": "examples.my_algorithm:Optimist", "loss": {"regret": 0.8}},
    ],
)
def test_the_examples_learn(score, settings):
    assert score("examples.my_env:Corridor", 10_000, episodes=1, env_args={"length": 4}, **settings) == -4
