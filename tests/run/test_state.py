"""What a run records, and what it does about signals and divergence."""

import itertools
import math
import signal
import time

import pytest
import torch

from impala.algorithms.impala import Impala
from impala.checkpoints.format import load_checkpoint, read_checkpoint
from impala.errors import RunError
from impala.run import state
from impala.system import timeouts
from tests.builders import charts, lines
from tests.run.runs import BATCH, EVERY_UPDATE, read_json, train


def test_the_folder_holds_what_scripts_rely_on(tmp_path):
    summary = train(tmp_path, env="CartPole-v1", frames=10 * BATCH)

    assert summary == read_json(tmp_path / "summary.json")
    assert summary["status"] == "finished"
    assert 10 * BATCH <= summary["frames"] < 11 * BATCH
    assert {"seconds", "own_score", "best_score", "eval_score", "bytes_sent", "versions", "hardware"} < set(summary)
    episodes = lines(tmp_path / "episodes.jsonl")
    assert len(episodes) == summary["episodes"]
    assert set(episodes[0]) == {"frames", "seconds", "actor", "score", "length"}
    last_row = lines(tmp_path / "metrics.jsonl")[-1]
    assert all(last_row[key] == summary[key] for key in ("frames", "updates", "score"))
    actor_tags = {f"actors/local/{name}" for name in ("score", "episode_length", "highest_action_probability")}
    learner_tags = {f"learner/{name}" for name in ("policy_loss", "entropy", "grad_norm", "lag", "learner_wait")}
    assert actor_tags | learner_tags < set(charts(tmp_path))


def test_no_metric_of_a_loss_can_replace_one_of_the_runs_own(tmp_path, monkeypatch):
    train(tmp_path / "plain", env="CartPole-v1", frames=BATCH)
    names = set(lines(tmp_path / "plain/metrics.jsonl")[-1]) - {"loss"} | {"window", "info/x"}
    loss = Impala.loss
    usual_names = set()

    def greedy_loss(*arguments):
        losses, metrics = loss(*arguments)
        usual_names.update(metrics)
        return losses, {name: torch.full_like(losses, -7) for name in names}

    monkeypatch.setattr(Impala, "loss", greedy_loss)
    train(tmp_path / "greedy", env="CartPole-v1", frames=BATCH)

    row = lines(tmp_path / "greedy/metrics.jsonl")[-1]
    taken = {name for name, value in row.items() if value == pytest.approx(-7)}
    assert taken == usual_names | {f"loss/{name}" for name in names - usual_names}


def poison(monkeypatch, step):
    """Make this gradient step, counted from 0, give NaN."""
    loss = Impala.loss
    steps = itertools.count()

    def poisoned(*arguments):
        losses, metrics = loss(*arguments)
        return losses * (math.nan if next(steps) == step else 1), metrics

    monkeypatch.setattr(Impala, "loss", poisoned)


@pytest.mark.parametrize("report_every", [1e9, 0], ids=["noticed at the end", "noticed at once"])
def test_a_run_that_diverges_once_goes_back_says_so_and_finishes(tmp_path, monkeypatch, caplog, report_every):
    before = train(tmp_path, env="CartPole-v1", frames=3 * BATCH)
    monkeypatch.setattr(timeouts, "REPORT_EVERY", report_every)
    poison(monkeypatch, step=3)

    summary = train(tmp_path, frames=7 * BATCH, checkpoint_every=1000)

    assert summary["status"] == "finished"
    assert f"going back to {before['frames'] / 1000:.3g}k frames" in caplog.text
    frames = [row["frames"] for row in lines(tmp_path / "metrics.jsonl")]
    assert frames == sorted(frames)
    assert len(lines(tmp_path / "episodes.jsonl")) == summary["episodes"]


@pytest.mark.parametrize(("lr", "updates_before"), [(1e5, 3), (1e12, 0), (1e38, 3)])
def test_a_run_that_keeps_diverging_fails_with_a_sound_checkpoint_that_resumes(tmp_path, lr, updates_before):
    if updates_before:
        train(tmp_path, env="CartPole-v1", frames=2 * BATCH + 1)
    with pytest.raises(RunError, match="keeps diverging"):
        train(tmp_path, env="CartPole-v1", frames=20 * BATCH, optim={"lr": lr}, checkpoint_every=1000)

    status = read_json(tmp_path / "status.json")
    assert status["state"] == "failed"
    assert "keeps diverging" in status["reason"]
    for path in tmp_path.rglob("*.safetensors"):
        tensors = read_checkpoint(path).state.tensors
        assert max(tensor.abs().max() for name, tensor in tensors.items() if name.endswith("weight")) < 1e4
    assert load_checkpoint(tmp_path).progress.updates == updates_before
    assert train(tmp_path, frames=5 * BATCH, optim={"lr": 0})["status"] == "finished"


def press_ctrl_c_twice():
    signal.raise_signal(signal.SIGINT)
    time.sleep(1.05)  # Within a second, two count as one that was passed on twice.
    signal.raise_signal(signal.SIGINT)


def test_a_second_ctrl_c_ends_a_run_that_is_stuck_and_still_saves_it(tmp_path):
    def get_stuck(row):
        if row["updates"] == 2:
            press_ctrl_c_twice()
            time.sleep(300)

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, get_stuck, env="CartPole-v1", checkpoint_every=EVERY_UPDATE)

    assert read_json(tmp_path / "summary.json")["status"] == "interrupted"
    assert load_checkpoint(tmp_path).progress.updates == 2


def test_a_second_ctrl_c_does_not_cut_the_last_save_short(tmp_path, monkeypatch):
    save = state.Rollback.save

    def slow_save(*arguments):
        press_ctrl_c_twice()
        save(*arguments)

    def interrupt(row):
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(state.Rollback, "save", slow_save)
    monkeypatch.setattr(timeouts, "REPORT_EVERY", 0)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, interrupt, env="CartPole-v1")

    assert load_checkpoint(tmp_path).progress.updates == read_json(tmp_path / "summary.json")["updates"] == 1
