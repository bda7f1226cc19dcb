"""How a runner tells a hung trial from a slow one. A short script stands in for the trial's process."""

import contextlib
import time

import pytest

from impala.sweep import runner
from impala.sweep.job import Job, log_path
from impala.system.processes import Child

SCRIPT = """
import json, pathlib, sys, time

run = pathlib.Path(sys.argv[1])
(run / "checkpoints").mkdir(parents=True, exist_ok=True)
with (run / "starts").open("a") as file:
    file.write(".")
start = len((run / "starts").read_text())

def report():
    (run / "partial").write_text(json.dumps({"time": time.time(), "frames": start, "score": None}))
    (run / "partial").replace(run / "status.json")

"""


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """Run the script and then `ending` to the job's end. Return its last report, its starts and its log."""
    job = Job(settings="", run=tmp_path / "run", device="cpu", trust=False, hang_after=0.3)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(runner, "Child", lambda _, **streams: Child(["stand_in", str(job.run)], **streams))

    def watch(ending, hang_after=0.3):
        (tmp_path / "stand_in.py").write_text(SCRIPT + ending)
        with contextlib.closing(runner.LocalRunner()) as local:
            local.start(job.model_copy(update={"hang_after": hang_after}))
            report = local.report()
            while not report.is_over:
                time.sleep(0.02)
                report = local.report()
        return report, len((job.run / "starts").read_text()), log_path(job.run).read_text()

    return watch


def test_a_trial_that_always_hangs_fails_after_three_restarts(watch):
    report, starts, log = watch("report(); time.sleep(1000)")
    assert starts == 4
    assert "no sign of life" in report.error
    assert log.count("restarted from its last checkpoint") == 3


def test_a_trial_that_saves_between_its_hangs_is_restarted_until_it_ends(watch):
    save = "(run / f'checkpoints/{start:015}.safetensors').touch()\n"
    report, starts, _ = watch(save + "if start < 6: report(); time.sleep(1000)")
    assert (report.error, starts) == (None, 6)


def test_a_trial_that_hangs_before_its_first_status_is_caught_too(watch, monkeypatch):
    monkeypatch.setattr(runner, "_STARTING_SECONDS", 0)
    report, starts, _ = watch("if start == 1: time.sleep(1000)", hang_after=2)
    assert (report.error, starts) == (None, 2)


def test_a_slow_trial_is_left_alone_while_it_reports(watch):
    report, starts, _ = watch("for _ in range(30): report(); time.sleep(0.1)", hang_after=2)
    assert (report.error, starts) == (None, 1)


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("sys.exit('error: the env broke')", "the env broke"),
        ("import os; os.kill(os.getpid(), 9)", "killed by signal 9"),
    ],
)
def test_a_failure_is_named(watch, ending, error):
    assert watch(ending)[0].error == error
