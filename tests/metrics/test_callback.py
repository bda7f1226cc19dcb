"""The callback of `impala.train`."""

import threading
import time

import pytest

from impala.algorithms.impala import Impala
from impala.checkpoints.format import load_checkpoint
from impala.system import timeouts
from tests.builders import lines
from tests.run.runs import BATCH, EVERY_UPDATE, train


def test_it_gets_each_row_in_the_callers_thread_and_false_stops_the_run(tmp_path):
    rows = []
    threads = set()

    def watch(row):
        rows.append(row)
        threads.add(threading.current_thread())
        return False if row["updates"] >= 5 else 0

    summary = train(tmp_path, watch, env="CartPole-v1", checkpoint_every=EVERY_UPDATE)

    assert (summary["status"], summary["updates"]) == ("stopped", 5)
    assert load_checkpoint(tmp_path).progress.updates == 5
    assert rows == lines(tmp_path / "metrics.jsonl")
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("report_every", [0, 1e9], ids=["between gradient steps too", "only at the end"])
def test_every_row_has_the_metrics_of_the_loss(tmp_path, monkeypatch, report_every):
    monkeypatch.setattr(timeouts, "REPORT_EVERY", report_every)
    rows = []
    train(tmp_path, rows.append, env="CartPole-v1", frames=2 * BATCH)
    train(tmp_path, rows.append, frames=4 * BATCH)
    assert len(rows) > 1
    assert all({"kl", "explained_variance", "entropy", "lr", "lag", "score"} < row.keys() for row in rows)


@pytest.mark.parametrize("error", [OSError("mine"), SystemExit(3), KeyboardInterrupt()], ids=type)
def test_an_exception_in_it_saves_the_run_and_reaches_the_caller(tmp_path, error):
    failed_at = []

    def fail(row):
        if row["updates"] >= 3:
            failed_at.append(row["frames"])
            raise error

    with pytest.raises(type(error)) as caught:
        train(tmp_path, fail, env="CartPole-v1", checkpoint_every=EVERY_UPDATE)

    assert caught.value is error
    assert failed_at == [load_checkpoint(tmp_path).progress.frames]


def test_one_that_outlasts_the_time_between_rows_leaves_that_time_to_train(tmp_path, monkeypatch):
    monotonic = time.monotonic
    delays = []
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(delays))
    monkeypatch.setattr(timeouts, "REPORT_EVERY", 1000)
    monkeypatch.setattr(Impala, "begin_batch", lambda *_: delays.append(250))

    summary = train(tmp_path, lambda _: delays.append(2000), env="CartPole-v1", frames=6000, checkpoint_every=1e9)

    assert len(lines(tmp_path / "metrics.jsonl")) <= summary["updates"] / 4 + 2
