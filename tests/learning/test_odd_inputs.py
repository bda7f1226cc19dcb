"""Envs and torsos that must be learned with no setting to help them."""

import pytest

from impala.checkpoints.format import agent_tensors, load_checkpoint
from tests import toy_envs
from tests.builders import cue, toy
from tests.learning.hard_envs import Glitching
from tests.learning.training import greedy_score, train


def hard(name):
    return f"tests.learning.hard_envs:{name}"


@pytest.mark.parametrize(
    ("env_args", "model", "frames"),
    [
        ({"form": "dict"}, {}, 20_000),
        ({"form": "tuple", "bits": 3}, {"torso": "examples.my_torso:wide"}, 10_000),
        ({"form": "image", "bits": 2}, {}, 6000),
    ],
)
@pytest.mark.extended
def test_an_action_that_depends_on_two_inputs_together_is_learned(tmp_path, env_args, model, frames):
    assert greedy_score(tmp_path, hard("BitFlip"), frames, env_args=env_args, model=model) == 1


@pytest.mark.parametrize("env_args", [{"at": 3, "size": -1e9}, {"at": 500}], ids=["in the first batch", "later"])
def test_a_run_recovers_from_one_enormous_reward(tmp_path, monkeypatch, env_args):
    monkeypatch.setattr(Glitching, "has_glitched", False)
    summary = train(tmp_path, hard("Glitching"), frames=24_000, env_args=env_args)
    assert Glitching.has_glitched
    assert 3.6 < summary["score"] <= 4
    # Unclamped, the reward leaves a scale of thousands, beside which returns of 4 are too small to learn from.
    assert agent_tensors(load_checkpoint(tmp_path))["value.scales"] < 30


def test_a_real_rare_reward_outweighs_a_small_sure_one(tmp_path):
    assert greedy_score(tmp_path, hard("Lottery"), 12_000, episodes=1) in (0, 1e5)  # The sure action pays 1.


def test_a_run_shrugs_off_an_enormous_observation_and_names_the_actor(tmp_path, caplog):
    toy_envs.GLITCHED.clear()
    summary = train(tmp_path, toy("glitching"), env_args={"at": 300}, stop_at_score=100, frames=100_000)
    assert summary["status"] == "solved"
    assert caplog.text.count("local sent an observation of 1e+04") == 1
    assert agent_tensors(load_checkpoint(tmp_path))["inputs.0.variance"].max() < 2


def test_a_torso_with_batch_norm_and_dropout_learns(tmp_path):
    assert greedy_score(tmp_path, cue("Cue"), 8000, episodes=20, model={"torso": toy("restless_torso")}) == 4
