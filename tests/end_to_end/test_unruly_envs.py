"""Nothing that an env does to its process reaches the run."""

import json
import os
import subprocess
import sys

import pytest

from tests.end_to_end.harness import ROOT


@pytest.fixture
def unruly(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    (home / "level.txt").touch()
    return "--env", "tests.unruly_env:Unruly", "--env-arg", f"home={home}"


def test_an_unruly_env_trains_where_it_was_told_to_and_stdout_holds_only_the_result(python, unruly, tmp_path):
    command = python("-m", "impala", "train", "--serial", "--run", "mine", "--frames", 1, *unruly)
    assert command.wait() == 0
    assert (tmp_path / "mine/summary.json").exists()
    assert sorted(path.name for path in (tmp_path / "home").iterdir()) == ["closed", "level.txt"]

    flags = ["-m", "impala", "eval", "mine", "--json", "--trust"]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *flags], cwd=tmp_path, env=env, capture_output=True, check=True)
    assert len(json.loads(done.stdout)["scores"]) == 10
    assert b"from C" in done.stderr


@pytest.mark.extended
def test_every_env_of_an_actor_is_closed_however_slowly_and_a_signal_still_stops_the_run(train, run, unruly, tmp_path):
    command = train(*unruly, "--env-arg", "closing=0.5", "--actors", 1, "--fleet.envs", 10, afresh=True)
    run.rises()
    command.terminate()
    assert command.wait() == 143
    assert (tmp_path / "home/closed").read_text() == "x" * 11  # With the learner's own.
