"""A run says truly why it ended."""

import time

import pytest

from impala.errors import RunError
from tests.builders import toy
from tests.run.runs import BATCH, EVERY_UPDATE, own, read_json, train


def test_a_run_whose_time_runs_out_is_stopped_and_not_finished(tmp_path, monkeypatch):
    monotonic = time.monotonic

    def let_an_hour_pass(row):
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 3600)

    summary = train(tmp_path, let_an_hour_pass, env="CartPole-v1", max_time="1h", checkpoint_every=EVERY_UPDATE)

    assert (summary["status"], summary["updates"]) == ("stopped", 1)
    assert "--max-time" in summary["reason"]
    status = read_json(tmp_path / "status.json")
    assert (status["state"], status["reason"]) == ("stopped", summary["reason"])


def test_a_run_can_stop_in_the_middle_of_a_slow_unroll_and_fails_if_it_trained_nothing(tmp_path):
    with pytest.raises(RunError, match="before anything was trained"):
        train(tmp_path, env=toy("Faulty"), env_args={"delay": 0.01}, fleet={"unroll": 4096}, max_time=1)


def test_stopping_at_a_score_takes_a_full_window_and_a_higher_goal_goes_on(tmp_path):
    two_envs = {"envs": 2, "batch": 2}
    summary = train(tmp_path, env=own("Scripted"), env_args={"length": 40}, fleet=two_envs, stop_at_score=1)
    assert (summary["status"], summary["score"], summary["own_score"], summary["episodes"]) == ("solved", 1, 1, 20)

    assert train(tmp_path) == summary
    summary = train(tmp_path, stop_at_score=2, frames=3 * BATCH)
    assert summary["status"] == "finished"
    assert not (tmp_path / "passed.safetensors").exists()
