"""`impala train`, from start to end."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
import zipfile
from functools import partial

import psutil
import pytest

import impala
from impala.checkpoints.format import read_checkpoint
from impala.evaluation.schedule import EvaluationSchedule, Verdict
from impala.learner.learner import LocalLearner
from tests.builders import charts, toy
from tests.end_to_end.harness import LIGHT, ROOT, living, until

IMPALA = [sys.executable, "-m", "impala"]
MY_ENV = """
import gymnasium

def make():
    return gymnasium.make("CartPole-v1")
"""
MY_SCRIPT = """
import sys, impala, mine, psutil

summary = impala.train(impala.Config(env=mine.make, stop_at_score=15), run=sys.argv[1], actors=1)
print("result", summary["status"], len(psutil.Process().children()))
"""


def assert_saved_as_it_ended(run):
    assert run.summary["frames"] > 0
    assert read_checkpoint(run.checkpoints[-1]).progress.frames == run.summary["frames"]


@pytest.mark.extended
def test_a_script_with_no_main_guard_trains_its_own_env(python, tmp_path, run):
    folder = tmp_path / "my code"
    folder.mkdir()
    (folder / "mine.py").write_text(MY_ENV)
    (folder / "script.py").write_text(MY_SCRIPT)

    script = python(folder / "script.py", run.path)

    assert script.wait() == 0
    assert "result solved 0" in script.log
    assert run.summary["bytes_received"] > 0
    assert run.summary["bytes_sent"] > 0
    assert max(line.get("lag", 0) for line in run.metrics) <= 2


def build_wheel(folder, **variables):
    """Build from a copy, because building replaces the extension that the other tests are using."""
    source = folder / "source"
    shutil.copytree(ROOT / "impala", source / "impala")
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(command, cwd=source, env=os.environ | variables, check=True)
    (wheel,) = folder.glob("impala_rl-*.whl")
    return wheel


@pytest.mark.extended
def test_with_no_compiler_the_wheel_is_built_without_the_extension(tmp_path):
    wheel = build_wheel(tmp_path, CC="no-such-compiler")
    assert wheel.name.endswith("-none-any.whl")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".so")]


@pytest.mark.extended
def test_an_installed_wheel_trains_pong_outside_the_checkout(python, tmp_path):
    wheel = build_wheel(tmp_path)
    site = tmp_path / "site"
    install = ["install", "--quiet", "--no-deps", "--no-index", "--target", site, wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    where = python("-c", "import impala.config.layers as m; print(m.__file__, *m.presets())", PYTHONPATH=str(site))
    assert where.wait() == 0
    assert str(site) in where.log
    assert "paper" in where.log

    flags = ["--frames", "4k", "--actors", 1, "--fleet.envs", 2]
    command = python(site / "bin/impala", "train", *flags, PYTHONPATH=str(site))
    assert command.wait() == 0
    assert "PongNoFrameskip-v4" in command.log
    assert "without the C extension" not in command.log
    (path,) = tmp_path.glob("runs/*/summary.json")
    summary = json.loads(path.read_text())
    steps = summary["frames"] / 4
    assert steps >= 1000
    assert summary["bytes_received"] / steps < 500


def test_killed_actors_come_back_under_their_names_with_new_random_streams_and_charts_of_their_own(train, run):
    sizes = ["--fleet.envs", 1, "--fleet.batch", 2, "--fleet.unroll", 600, "--optim.passes", 1]
    command = train("--env", toy("Dice"), "--actors", 2, *sizes, "--tensorboard", afresh=True)
    until(lambda: len({line["actor"] for line in run.episodes}) == 2)
    for actor in command.actors():
        busy_threads = [thread for thread in actor.threads() if thread.user_time > 0.2]
        assert len(busy_threads) == 1

    host = command.actors()[0].parent()
    host.kill()
    until(lambda: run.actor("local-2")["restarts"])
    run.hears_from("local-2")

    url = re.search(r"http://127\.0\.0\.1:\d+/", command.log)[0]

    def runs_with_a_score():
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}data/plugin/scalars/tags") as reply:
            return {name for name, tags in json.load(reply).items() if "actor/score" in tags}

    until(lambda: runs_with_a_score() == {"actors/local", "actors/local-2"})
    children = command.children(recursive=True)
    command.terminate()
    assert command.wait(25) == 143
    until(lambda: not living(children), seconds=15)

    assert_saved_as_it_ended(run)
    assert charts(run.path, "actors/local")["actor/score"][0] == charts(run.path)["actors/local/score"][0]
    scores = [line["score"] for line in run.episodes]  # Each is a random number.
    assert len(set(scores)) == len(scores)


@pytest.mark.parametrize(
    ("moment", "number"),
    [("importing", signal.SIGINT), ("starting actors", signal.SIGTERM), ("mid-update", signal.SIGINT)],
)
def test_a_signal_stops_everything_in_good_order(train, run, moment, number):
    long_updates = ["--optim.passes", 100, "--optim.minibatch", 32]
    command = train(*LIGHT, "--actors", 1, *long_updates, afresh=moment != "mid-update")
    if moment == "importing":
        until(lambda: any("torch" in mapping.path for mapping in command.memory_maps()))
    elif moment == "starting actors":
        until(command.actors)
    else:
        until(lambda: any("entropy" in line for line in run.metrics))
    children = command.children(recursive=True)
    ports = [link.laddr.port for link in command.net_connections() if link.status == "LISTEN"]

    command.send_signal(number)

    assert command.wait(25) == 128 + number
    assert "Traceback" not in command.log
    until(lambda: not living(children), seconds=15)
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()
    if moment == "mid-update":
        assert run.summary["status"] == "interrupted"
        assert_saved_as_it_ended(run)


def test_a_signal_stops_a_learner_whose_env_never_finishes_building(train, run, tmp_path):
    mark = tmp_path / "mark"
    command = train("--env", toy("Faulty"), "--env-arg", "fault=building", "--env-arg", f"mark={mark}")
    until(mark.exists)
    command.terminate()
    assert command.wait(25) == 143
    assert not run.path.exists()


def test_nothing_outlives_a_killed_command_not_even_a_stuck_envs_child(train, tmp_path):
    mark = tmp_path / "spawned"
    fault = ["--env-arg", "fault=spawn", "--env-arg", "after=50", "--env-arg", f"mark={mark}"]
    command = train("--env", toy("Faulty"), *fault, "--actors", 1)
    until(mark.exists)
    children = command.children(recursive=True)
    assert any("time.sleep" in " ".join(child.cmdline()) for child in children)
    command.kill()
    until(lambda: not living(children), seconds=15)


@pytest.mark.extended
def test_a_terminal_gets_a_live_display_and_stdout_only_the_result(run):
    ours, theirs = pty.openpty()
    flags = ["train", "--serial", "--env", "CartPole-v1", "--run", run.path, "--frames", "12k"]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    screen = b""
    with psutil.Popen([*IMPALA, *flags], stdout=subprocess.PIPE, stderr=theirs, env=env) as command:
        os.close(theirs)
        with contextlib.suppress(OSError):  # Reading fails once the command has closed the terminal.
            while text := os.read(ours, 4096):
                screen += text
        result = command.stdout.read().decode()
    os.close(ours)

    assert re.fullmatch(r"finished\b.* score [\d.]+ after .*\n", result)
    for part in ("\x1b[", "score ", "▁", "frames/s", "lag 0.0"):
        assert part in screen.decode()


@pytest.mark.extended
def test_a_closed_terminal_saves_the_run_and_a_closed_pipe_is_no_error(run):
    ours, theirs = pty.openpty()
    flags = ["train", "--serial", *LIGHT, "--run", run.path, "--frames", "1B", "--max-time", "100"]
    heed_hang_up = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    env = os.environ | {"TERM": "xterm", "PYTHONPATH": str(ROOT)}
    with psutil.Popen([*IMPALA, *flags], stdout=theirs, stderr=theirs, env=env, preexec_fn=heed_hang_up) as command:
        os.close(theirs)
        until(lambda: os.read(ours, 2**16) and run.status["frames"])
        os.close(ours)
        run.rises()
        command.send_signal(signal.SIGHUP)
        assert command.wait(25) == 129
    assert_saved_as_it_ended(run)

    with psutil.Popen([*IMPALA, "status", run.path], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as status:
        status.stdout.close()
        assert status.stderr.read() == b""
        assert status.wait() == 0


@pytest.mark.extended
def test_an_env_that_always_fails_ends_the_run_clearly(train, run):
    command = train("--env", toy("Faulty"), "--env-arg", "fault=raise", "--actors", 1)
    assert command.wait() == 1
    assert run.summary["status"] == "failed"
    assert "error: every actor has failed" in command.log
    assert "  | ZeroDivisionError: the toy broke" in command.log
    # The toy's message holds a colour code and a line that looks like the learner's own.
    assert "\x1b" not in command.log
    assert "\nscore 99" not in command.log


@pytest.mark.parametrize(("fault", "acting"), [("full", "--actors=1"), ("unwritable", "--serial")])
def test_a_folder_that_cannot_be_written_stops_the_run_and_keeps_its_checkpoint(train, run, fault, acting):
    if fault == "full" and not psutil.LINUX:
        pytest.skip("only Linux can lower the limits of a process that is running")
    command = train(*LIGHT, acting, "--checkpoint-every", 1)
    until(lambda: run.checkpoints)
    children = command.children(recursive=True)
    command.suspend()
    time.sleep(0.1)
    unfinished_file = run.path / ".partial"
    unfinished_file.unlink(missing_ok=True)
    if fault == "full":
        command.rlimit(psutil.RLIMIT_FSIZE, (20_000, 20_000))  # Less than a checkpoint, so one is torn.
    else:
        unfinished_file.mkdir()  # Permissions would not stop root.
    command.resume()

    assert command.wait() == 1
    assert "error: cannot write to" in command.log
    assert "Traceback" not in command.log
    assert run.checkpoints
    assert all(read_checkpoint(path).progress.frames for path in run.checkpoints)
    until(lambda: not living(children), seconds=15)


@pytest.mark.extended
def test_a_run_that_a_scheduler_pauses_goes_on_without_a_warning_and_is_saved_on_slurms_signal(train, run):
    command = train(*LIGHT, "--actors", 1, "--fleet.timeout", 3)
    run.rises()
    command.suspend()
    time.sleep(7)
    command.resume()
    run.rises()
    assert "warning" not in command.log
    assert not run.status["refused"]

    for process in (command, *command.children(recursive=True)):
        process.send_signal(signal.SIGUSR1)
    assert command.wait(25) == 128 + signal.SIGUSR1
    assert_saved_as_it_ended(run)


@pytest.mark.extended
def test_with_real_actors_a_diverged_run_goes_back_and_its_callback_can_stop_it(run, monkeypatch, caplog):
    real_update = LocalLearner.update
    has_diverged = False

    def diverging_update(self, batch, progress, *arguments):
        nonlocal has_diverged
        metrics = real_update(self, batch, progress, *arguments)
        if progress.frames > 2000 and not has_diverged:
            has_diverged = True
            actors.update(set(own_children()) - set(children_before))  # Later, an evaluator may be among them.
            self.agent.policy.linear.weight.data.fill_(1e30)
        return metrics

    def keep_going(row):
        return not has_diverged or (row["score"] or 0) < 50

    own_children = psutil.Process().children
    actors = set()
    children = []
    monkeypatch.setattr(EvaluationSchedule, "finish", lambda *_: children.extend(own_children()) or Verdict())
    monkeypatch.setattr(LocalLearner, "update", diverging_update)
    children_before = own_children()
    summary = impala.train(impala.Config(env="CartPole-v1"), run.path, actors=1, callback=keep_going)

    assert summary["status"] == "stopped"
    assert actors
    assert actors.isdisjoint(children), "the actors should have made room for the last evaluations"
    assert caplog.text.count("going back to 0 frames") == 1
    assert "refused" not in caplog.text
