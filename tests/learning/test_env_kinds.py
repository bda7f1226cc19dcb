"""Each form of env learns Cue, and then plays as well in `eval`, from Python and as ONNX."""

import json
import re

import numpy as np
import onnxruntime
import pytest
import torch

import impala
from impala.nets.heads import Categorical
from tests.builders import cue, lines
from tests.end_to_end.harness import ROOT

OWN_PAGE = ROOT / "docs/your-own.md"
QUICK = {"fleet": {"unroll": 16, "batch": 16}, "optim": {"minibatch": 256, "segment": 16, "lr": 5e-3}}


def learned(cli, env, frames=5000, **settings):
    """Train, and return the greedy score."""
    impala.train(impala.Config(env=env, frames=frames, **QUICK | settings), run="run", serial=True)
    code, out, err = cli("eval", "run", "--greedy", "--json")
    assert code == 0, err
    return json.loads(out)


def exported(cli):
    assert cli("export", "run", "--onnx", "model.onnx")[0] == 0
    model = onnxruntime.InferenceSession("model.onnx")
    return lambda **given: dict(zip([out.name for out in model.get_outputs()], model.run(None, given), strict=True))


@pytest.mark.parametrize(("by", "algo"), [("observation", "impala"), ("method", "ppo"), ("info", "nstep-q")])
def test_no_illegal_move_is_made(cli, by, algo):
    assert learned(cli, cue("Masked"), env_args={"by": by}, algo=algo)["mean"] == 4
    policy = impala.load_policy("run")
    observation, _ = (env := policy.make_env()).reset(seed=0)
    assert (policy.probabilities(observation) > 0).tolist() == env.unwrapped.legal.astype(bool).tolist()
    assert policy.act(observation, mask=[0, 0, 0, 1]) == 3


def test_nested_actions_with_a_nested_mask_are_learned_and_exported(cli):
    assert learned(cli, cue("Tree"), frames=6000, model={"core": "lstm"})["mean"] > 3.7
    policy, cues = impala.load_policy("run"), np.arange(3)
    legal = np.array([[1, 1, 1, 0, 1, 1, 1, 1]] * 2 + [[1, 0, 0, 0, 1, 1, 1, 1]], np.float32)
    action = policy.act(cues, greedy=True, mask=legal)
    assert action["arm"][1]["gear"].tolist() == [1, 2, 1]

    memory = {"reward": np.zeros(3, np.float32), "state": np.zeros((3, policy._agent.state_size), np.float32)}
    outputs = exported(cli)(observation=cues, action_mask=legal, **memory)
    assert outputs["action.arm.1.gear"].tolist() == [1, 2, 1]
    assert outputs["action.keys"].tolist() == action["keys"].tolist()
    assert outputs["action.arm.0"] == pytest.approx(action["arm"][0], abs=1e-4)
    with pytest.warns(UserWarning, match="pass mask="):
        policy.act(cues)


@pytest.mark.parametrize("bounds", [{}, {"low": -np.inf, "high": -500.0}])
def test_a_half_open_box_is_learned(cli, bounds):
    assert learned(cli, cue("Open"), env_args=bounds)["mean"] > 3.6


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env_is_learned_in_each_mode(cli, tmp_path, mode):
    assert learned(cli, cue("vector"), env_args={"mode": mode}, log_info=["cue"])["mean"] == 1
    episodes = lines(tmp_path / "run/episodes.jsonl")
    assert {episode["length"] for episode in episodes} == {1, 2, 3}
    assert {episode["info"]["cue"] for episode in episodes} == {0, 1, 2}
    assert np.mean([episode["score"] / episode["length"] for episode in episodes[-300:]]) > 0.9


def test_agents_that_leave_and_join_share_a_policy(cli, tmp_path):
    result = learned(cli, cue("Party"))
    assert result["lengths"] == [6] * 10 and result["mean"] == pytest.approx(4)
    assert {episode["length"] for episode in lines(tmp_path / "run/episodes.jsonl")} == {2, 4, 6}


def test_wrappers_apply_in_order_in_training_and_after(cli):
    assert learned(cli, cue("Cue"), env_wrapper=[cue("doubled"), cue("plus_one")])["mean"] == 12


def test_a_stack_of_colour_frames_is_an_image_and_a_torso_may_have_a_conv3d(cli):
    settings = {"model": {"torso": cue("conv3d")}, "optim": {"lr": 2e-3}}
    assert learned(cli, cue("Stacked"), frames=2500, **settings)["mean"] == 4
    assert impala.load_policy("run")._spec.inputs["observation"].shape == (36, 40, 12)


def test_a_head_may_give_minus_infinity(cli, monkeypatch):
    last_is_out = torch.tensor([0, 0, 0, -torch.inf])
    monkeypatch.setattr(Categorical, "forward", lambda head, features: head.linear(features) + last_is_out)
    monkeypatch.setattr("tests.cue_envs.Cue.action_space", impala.envs.actions.spaces.Discrete(4))
    assert learned(cli, cue("Cue"))["mean"] == 4


@pytest.mark.parametrize("popart", [True, False])
def test_a_task_with_small_rewards_is_learned_beside_a_large_one_only_with_popart(cli, tmp_path, popart):
    large, small = cue("Large"), cue("Small")
    learned(cli, f"{large}, {small}", frames=8000, **{} if popart else {"model": {"scale_value": False}})
    tasks = json.loads((tmp_path / "run/summary.json").read_text())["tasks"]
    assert tasks[large]["score"] > 0.9 * 400 and (tasks[small]["score"] > 0.9 * 0.04) == popart
    if popart:
        values = [impala.load_policy("run", env=name).value(0 if name == large else 3) for name in tasks]
        assert values == pytest.approx([250, 0.025], rel=0.3)


@pytest.mark.parametrize("command", re.findall(r"^impala train (.*my_kinds.*)$", OWN_PAGE.read_text(), re.MULTILINE))
def test_the_manuals_examples_learn(cli, command):
    quick = "--fleet.unroll", 16, "--optim.lr", 5e-3, "--frames", 4000
    assert cli("train", *command.partition("#")[0].split(), *quick, "--serial", "--run", "run")[0] == 0
    assert json.loads(cli("eval", "run", "--greedy", "--json")[1])["mean"] == -5
