"""Trackers, on the real libraries: Weights & Biases offline, and MLflow on a local store."""

import json
import os
import subprocess
import sys

import gymnasium
import pytest

import impala
from impala.system import timeouts
from tests.builders import lines

pytestmark = pytest.mark.extended

SECRET = "hunter2-hunter2"
READ_MLFLOW = """
import json, mlflow
(run,) = mlflow.search_runs(experiment_names=["impala"], output_format="list")
history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "updates")
print(json.dumps([run.info.status, run.data.params, run.data.tags, sorted({point.step for point in history})]))
"""


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timeouts, "TRACKER_GRACE", 120)
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {"HOME": tmp_path, "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    settings |= {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/store.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))


def remote_cartpole(api_key):
    assert api_key == SECRET
    return gymnasium.make("CartPole-v1")


def train_and_resume(run, track):
    secret = {"env": f"{__name__}:remote_cartpole", "env_args": {"api_key": SECRET}}
    impala.train(impala.Config(frames=1000, track=track, optim={"lr": 0.0125}, **secret), run, serial=True)
    impala.train(impala.Config(frames=4000, **secret), run, serial=True)
    for path in run.parent.rglob("*"):
        assert path.is_dir() or not path.exists() or SECRET.encode() not in path.read_bytes(), path
    return sorted({line["frames"] for line in lines(run / "metrics.jsonl")})


def test_mlflow_gets_the_config_and_every_row_in_one_run(run):
    frames = train_and_resume(run.path, "mlflow")
    answer = subprocess.run([sys.executable, "-c", READ_MLFLOW], capture_output=True, check=True).stdout
    status, params, tags, steps = json.loads(answer.splitlines()[-1])
    assert (status, params["optim.lr"], tags["resumed.frames"], steps) == ("FINISHED", "0.0125", "4000", frames)


def test_wandb_gets_the_config_and_every_row_under_one_id(run):
    frames = train_and_resume(run.path, "wandb")
    logs = list(run.path.glob("wandb/offline-run-*/run-*.wandb"))
    assert len(logs) == 2
    assert len({log.name for log in logs}) == 1
    logged = b"".join(log.read_bytes() for log in logs)
    assert all(text.encode() in logged for text in ["optim.lr", "0.0125", "explained_variance", *map(str, frames)])


@pytest.mark.parametrize("fault", ["raise OSError('no')", "import time; time.sleep(300)", "import os; os.abort()"])
def test_a_tracker_that_fails_or_hangs_does_not_stop_training(run, tmp_path, monkeypatch, caplog, fault):
    (tmp_path / "wandb.py").write_text(fault)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(timeouts, "TRACKER_GRACE", 1)
    monkeypatch.setattr(timeouts, "REPORT_EVERY", 0)
    summary = impala.train(impala.Config(env="CartPole-v1", frames=25_000, track="wandb"), run.path, serial=True)
    assert summary["status"] == "finished"
    assert "wandb did not take all" in caplog.text
    assert (run.path / "metrics.jsonl").stat().st_size > 2**16, "more than a pipe holds"
