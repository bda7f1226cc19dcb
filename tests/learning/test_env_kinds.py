"""Forms of env that an agent must be able to learn from. The matrix checks that each kind is read correctly."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import impala
from impala.checkpoints.format import load_checkpoint
from impala.evaluation.play import EvalRequest, evaluate
from impala.nets.heads import Categorical
from tests.builders import cue

MANUAL = Path(__file__).parents[2] / "docs/your-own.md"
QUICK = {"fleet": {"unroll": 16, "batch": 16}, "optim": {"minibatch": 256, "segment": 16, "lr": 5e-3}}


def train(run, env, frames=5000, **settings):
    return impala.train(impala.Config(env=env, frames=frames, **QUICK | settings), run=run, serial=True)


def greedy_score(run):
    request = EvalRequest(episodes=10, greedy=True, max_steps=100, seed=0)
    return evaluate(load_checkpoint(Path(run), trust=True), request).mean


@pytest.mark.parametrize(("by", "algo"), [("observation", "impala"), ("method", "ppo"), ("info", "nstep-q")])
def test_no_illegal_move_is_made(tmp_path, by, algo):
    train(tmp_path, cue("Masked"), env_args={"by": by}, algo=algo)
    assert greedy_score(tmp_path) == 4
    policy = impala.load_policy(tmp_path)
    env = policy.make_env()
    observation, _ = env.reset(seed=0)
    assert (policy.probabilities(observation) > 0).tolist() == env.unwrapped.legal.astype(bool).tolist()
    assert policy.act(observation, mask=[0, 0, 0, 1]) == 3


def test_nested_actions_with_a_nested_mask_are_learned(tmp_path):
    train(tmp_path, cue("Tree"), frames=6000, model={"core": "lstm"})
    assert greedy_score(tmp_path) > 3.7


@pytest.mark.parametrize("bounds", [{}, {"low": -np.inf, "high": -500.0}])
def test_a_half_open_box_is_learned(tmp_path, bounds):
    train(tmp_path, cue("Open"), env_args=bounds)
    assert greedy_score(tmp_path) > 3.6


def test_a_vector_env_with_idle_columns_is_learned(tmp_path):
    train(tmp_path, cue("vector"), env_args={"mode": "SameStep"})
    result = evaluate(load_checkpoint(tmp_path, trust=True), EvalRequest(episodes=10, greedy=True, max_steps=9, seed=0))
    assert result.scores == result.lengths


def test_agents_that_leave_and_join_share_a_policy(tmp_path):
    train(tmp_path, cue("Party"))
    assert greedy_score(tmp_path) == pytest.approx(4)


def test_a_stack_of_colour_frames_is_an_image_and_a_torso_may_have_a_conv3d(tmp_path):
    train(tmp_path, cue("Stacked"), frames=2500, model={"torso": cue("conv3d")}, optim={"lr": 2e-3})
    assert greedy_score(tmp_path) == 4
    assert load_checkpoint(tmp_path, trust=True).spec.inputs["observation"].shape == (36, 40, 12)


def test_a_head_may_give_minus_infinity(tmp_path, monkeypatch):
    last_is_out = torch.tensor([0, 0, 0, -torch.inf])
    monkeypatch.setattr(Categorical, "forward", lambda head, features: head.linear(features) + last_is_out)
    monkeypatch.setattr("tests.cue_envs.Cue.action_space", spaces.Discrete(4))
    train(tmp_path, cue("Cue"))
    assert greedy_score(tmp_path) == 4


@pytest.mark.parametrize("popart", [True, False])
def test_a_task_with_small_rewards_is_learned_beside_a_large_one_only_with_popart(tmp_path, popart):
    large = cue("Large")
    small = cue("Small")
    model = {} if popart else {"scale_value": False}
    tasks = train(tmp_path, f"{large}, {small}", frames=8000, model=model)["tasks"]
    assert tasks[large]["score"] > 0.9 * 400
    assert (tasks[small]["score"] > 0.9 * 0.04) == popart
    if popart:
        assert impala.load_policy(tmp_path, env=large).value(0) == pytest.approx(250, rel=0.3)
        assert impala.load_policy(tmp_path, env=small).value(3) == pytest.approx(0.025, rel=0.3)


@pytest.mark.parametrize("command", re.findall(r"^impala train (.*my_kinds.*)$", MANUAL.read_text(), re.MULTILINE))
def test_the_manuals_examples_learn(cli, monkeypatch, tmp_path, command):
    monkeypatch.chdir(MANUAL.parents[1])  # As in a checkout, where the examples are the user's own code.
    flags = command.partition("#")[0].split()
    quick = ["--fleet.unroll", 16, "--optim.lr", 5e-3, "--frames", 4000]
    assert cli("train", *flags, *quick, "--serial", "--run", tmp_path / "run")[0] == 0
    code, out, err = cli("eval", tmp_path / "run", "--greedy", "--json")
    assert code == 0, err
    assert json.loads(out)["mean"] == -5
