"""Resuming with other settings."""

import pytest

from impala.checkpoints.format import load_checkpoint, read_checkpoint
from tests.builders import lines
from tests.run.runs import BATCH, EVERY_UPDATE, own, train


def test_a_resume_says_what_differs_and_another_env_starts_its_scores_anew(tmp_path, caplog):
    assert train(tmp_path, env=own("Scripted"), env_args={"usual": 7}, frames=10 * BATCH)["best_score"] == 7

    train(tmp_path, optim={"lr": 0.5})
    assert "were not applied: optim.lr 0.003 → 0.5" in caplog.text

    summary = train(tmp_path, env_args={"usual": 2}, frames=22 * BATCH)
    assert "env_args.usual 7 → 2" in caplog.text
    assert summary["score"] == summary["best_score"] == load_checkpoint(tmp_path, best=True).progress.own_score == 2
    assert read_checkpoint(tmp_path / "superseded/1-best.safetensors").progress.own_score == 7


def test_extending_a_finished_run_warms_its_rate_up_and_says_so(tmp_path, caplog):
    settings = {"optim": {"lr": 0.01}, "fleet": {"unroll": 4}, "checkpoint_every": EVERY_UPDATE}
    first_end = train(tmp_path, env=own("Scripted"), frames=2000, **settings)["frames"]

    train(tmp_path, frames=4000)

    rates = [row["lr"] for row in lines(tmp_path / "metrics.jsonl") if row["frames"] > first_end]
    assert "warmed up" in caplog.text
    assert rates[0] < 0.0005
    assert rates[:4] == sorted(rates[:4])
    assert max(rates) == pytest.approx(0.0045, rel=0.1)  # The new schedule's, once the warm-up has ended.
