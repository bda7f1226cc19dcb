"""Stopping and resuming, on real serial runs."""

import json
import math
import signal

import pytest
import torch

from impala.algorithms.impala import Impala
from impala.build.resume import differences
from impala.checkpoints.format import load_checkpoint
from impala.config.schema import Config
from impala.errors import UsageError
from impala.learner.learner import LocalLearner
from tests.builders import lines
from tests.checkpoints.runs import BATCH, contents, train


def test_a_resumed_run_goes_on_where_it_stopped(tmp_path, monkeypatch):
    update = LocalLearner.update
    starts = []

    def spy(self, batch, progress, *rest):
        starts.append((progress, {name: tensor.clone() for name, tensor in self.state().tensors.items()}))
        metrics = update(self, batch, progress, *rest)
        if len(starts) == 5:
            signal.raise_signal(signal.SIGTERM)
        return metrics

    monkeypatch.setattr(LocalLearner, "update", spy)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, env="CartPole-v1", frames=5000, optim={"lr": 0.01})
    stopped = json.loads((tmp_path / "summary.json").read_text())
    assert (stopped["status"], stopped["updates"]) == ("interrupted", 5)
    stored = load_checkpoint(tmp_path).state.tensors
    reports = len(lines(tmp_path / "metrics.jsonl"))

    finished = train(tmp_path, checkpoint_every=1e-6)

    progress, tensors = starts[5]
    assert (progress.frames, progress.episodes) == (stopped["frames"], stopped["episodes"])
    torch.testing.assert_close(tensors, stored, atol=0, rtol=0)
    assert tensors["algorithm.agent.inputs.0.count"] > 0
    assert tensors["optimizer.steps.algorithm.agent.policy.linear.bias"] > 0
    rates = [line["lr"] for line in lines(tmp_path / "metrics.jsonl")[reports:] if "lr" in line]
    assert rates[0] == pytest.approx(0.01 * (1 - progress.frames / 5000))
    assert finished["seconds"] > stopped["seconds"]


@pytest.mark.parametrize("change", [{"env": "Pong"}, {"model": {"layer_norm": False}}, {"optim": {"name": "rmsprop"}}])
def test_a_change_that_the_checkpoint_cannot_serve_is_refused(run, change):
    before = contents(run)
    with pytest.raises(UsageError, match="cannot go on with"):
        train(run, frames=10**6, **change)
    assert contents(run) == before


def test_a_finished_run_says_how_to_extend_it_and_is_left_alone(run, caplog):
    before = contents(run)
    assert train(run, env="cartpole-v1")["status"] == "finished"
    assert "raise --frames" in caplog.text
    assert contents(run) == before


def test_a_setting_that_config_toml_lacks_stays_as_the_run_was_trained(tmp_path, monkeypatch):
    train(tmp_path, env="CartPole-v1", frames=BATCH, loss={"trust_region": 0.125}, optim={"decay_frames": 77})
    file = tmp_path / "config.toml"
    file.write_text(file.read_text().replace("decay_frames = 77", "").replace("trust_region = 0.125", ""))
    monkeypatch.setitem(Impala.defaults, "vector", {"loss": {"trust_region": 0.2}, "optim": {"decay_frames": 9}})

    train(tmp_path, frames=2 * BATCH)

    config = load_checkpoint(tmp_path).config
    assert (config.frames, config.loss["trust_region"], config.optim.decay_frames) == (2 * BATCH, 0.125, 77)


def test_a_setting_with_no_effect_is_warned_of_when_it_is_given_and_not_on_each_resume(tmp_path, caplog):
    train(tmp_path, env="CartPole-v1", frames=1, optim={"lstm_segment": 7})
    train(tmp_path, frames=2 * BATCH)
    assert caplog.text.count("--optim.lstm-segment has no effect") == 1


def test_a_moved_run_and_a_name_with_a_line_break_are_named_rightly(cli, run, tmp_path):
    moved = run.rename(tmp_path / "two\nlines")
    code, out, _ = cli("train", "--run", moved)
    assert code == 0
    assert out.count("\n") == 1
    assert out.endswith("two\\nlines\n")
    assert cli("train", "--run", moved, "--algo", "ppo")[2].count("\n") == 1


@pytest.mark.parametrize(
    ("before", "after", "differs"),
    [
        ({"x": math.nan}, {"x": float("nan")}, False),
        ({"x": {"a": [1, math.nan], "b": 2}}, {"x": {"b": 2.0, "a": [1, float("nan")]}}, False),
        ({"x": math.nan}, {"x": 1.0}, True),
        ({"x": [math.nan]}, {"x": [math.nan, 1]}, True),
        ({"api_key": "<secret>"}, {"api_key": "a new key"}, False),
        ({"api_key": "<secret>"}, {"api_key": "from-env:KEY"}, False),
    ],
)
def test_an_env_argument_differs_only_if_it_makes_another_env(before, after, differs):
    assert bool(differences(Config(env_args=before), Config(env_args=after))) == differs


def test_a_run_with_a_nan_argument_starts_and_resumes_with_no_change_of_env(cli, tmp_path, caplog):
    flags = ["train", "--serial", "--run", "run", "--env", "tests.checkpoints.named_code:Service"]
    assert cli(*flags, "--env-arg", "x=nan", "--frames", 1)[0] == 0
    assert "other settings" not in caplog.text
    assert cli(*flags, "--frames", 2000)[0] == 0
    assert "env_args" not in caplog.text
