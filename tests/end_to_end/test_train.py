"""`impala train`, from start to end."""

import contextlib
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from functools import partial

import psutil
import pytest

import impala
from impala.checkpoints.format import read_checkpoint
from impala.learner.learner import LocalLearner
from tests.builders import charts, toy
from tests.end_to_end.harness import LIGHT, ROOT, living, until


def test_a_script_with_no_main_guard_trains_its_own_env(python, tmp_path, run):
    (folder := tmp_path / "my code").mkdir()
    (folder / "mine.py").write_text("import gymnasium\ndef make(): return gymnasium.make('CartPole-v1')")
    (folder / "script.py").write_text(
        "import impala, mine, psutil\n"
        f"summary = impala.train(impala.Config(env=mine.make, stop_at_score=50), run={str(run.path)!r}, actors=2)\n"
        "print('result', summary['status'], len(psutil.Process().children()))"
    )
    script = python(folder / "script.py")
    assert script.wait() == 0 and "result solved 0" in script.log
    assert run.summary["bytes_received"] > 0 and run.summary["bytes_sent"] > 0
    assert max(line.get("lag", 0) for line in run.metrics) <= 2


def test_an_installed_wheel_trains_pong_outside_the_checkout(python, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("impala_rl-*.whl")
    install = ["install", "--quiet", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    site = {"PYTHONPATH": str(tmp_path / "site")}
    where = python("-c", "import impala.config.layers as m; print(m.__file__, *m.presets())", **site)
    assert where.wait() == 0 and str(tmp_path) in where.log and "paper" in where.log

    command = python(tmp_path / "site/bin/impala", "train", "--frames", "4k", "--actors", 1, "--fleet.envs", 2, **site)
    assert command.wait() == 0 and "PongNoFrameskip-v4" in command.log
    (summary,) = (json.loads(path.read_text()) for path in tmp_path.glob("runs/*/summary.json"))
    assert summary["frames"] >= 4000 and summary["bytes_received"] / (summary["frames"] / 4) < 500


def test_four_actors_and_a_restart_make_five_random_streams_on_one_thread_each(train, run):
    command = train("--env", toy("Dice"), "--actors", 4, "--fleet.envs", 1, "--fleet.batch", 4, "--fleet.unroll", 600)
    until(lambda: len({line["actor"] for line in run.episodes}) == 4)
    actors = command.actors()
    assert [sum(thread.user_time > 0.2 for thread in actor.threads()) for actor in actors] == [1] * 4

    actors[0].kill()
    name = until(lambda: [actor["name"] for actor in run.status["actors"] if actor["restarts"]])[0]
    run.hears_from(name)
    scores = [line["score"] for line in run.episodes]
    assert len(set(scores)) == len(scores)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.parametrize("moment", ["importing", "starting actors", "mid-update"])
def test_a_signal_stops_everything_in_good_order(train, run, number, code, moment):
    command = train(*LIGHT, "--actors", 1, "--optim.passes", 100, "--optim.minibatch", 32, afresh=moment == "importing")
    if moment == "importing":
        until(lambda: any("torch" in mapping.path for mapping in command.memory_maps()))
    elif moment == "starting actors":
        until(command.actors)
    else:
        until(lambda: any("entropy" in line for line in run.metrics))
    children = command.children(recursive=True)
    ports = [connection.laddr.port for connection in command.net_connections() if connection.status == "LISTEN"]

    command.send_signal(number)

    assert command.wait(25) == code and "Traceback" not in command.log
    until(lambda: not living(children), seconds=15)
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()
    if moment == "mid-update":
        assert run.summary["status"] == "interrupted"
        assert read_checkpoint(run.checkpoints[-1]).progress.frames == run.summary["frames"] > 0


def test_a_signal_stops_a_learner_whose_env_never_finishes_building(train, run, tmp_path):
    command = train("--env", toy("Faulty"), "--env-arg", "fault=building", "--env-arg", f"mark={tmp_path / 'mark'}")
    until((tmp_path / "mark").exists)
    command.terminate()
    assert command.wait(25) == 143 and not run.path.exists()


def test_nothing_outlives_a_killed_command_not_even_a_stuck_envs_child(train, tmp_path):
    mark = tmp_path / "spawned"
    command = train("--env", toy("Faulty"), "--env-arg", "fault=spawn", "--env-arg", f"mark={mark}", "--actors", 1)
    until(mark.exists)
    children = command.children(recursive=True)
    assert any("time.sleep" in " ".join(child.cmdline()) for child in children)
    command.kill()
    until(lambda: not living(children), seconds=15)


def test_killed_actors_come_back_under_their_names_and_each_is_a_run_in_tensorboard(train, run):
    command = train(*LIGHT, "--actors", 2, "--tensorboard")
    run.hears_from("local-2")
    command.actors()[0].parent().kill()
    until(lambda: run.actor("local-2")["restarts"])
    run.hears_from("local-2")

    url = re.search(r"http://127\.0\.0\.1:\d+/", command.log)[0]

    def runs_with_a_score():
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}data/plugin/scalars/tags") as reply:
            return {name for name, tags in json.load(reply).items() if "actor/score" in tags}

    until(lambda: runs_with_a_score() == {"actors/local", "actors/local-2"})
    assert charts(run.path, "actors/local")["actor/score"][0] == charts(run.path)["actors/local/score"][0]
    children = command.children(recursive=True)
    command.terminate()
    assert command.wait(25) == 143
    until(lambda: not living(children), seconds=15)


def test_a_terminal_gets_a_live_display_and_stdout_only_the_result(run):
    ours, theirs = pty.openpty()
    flags = ["train", "--serial", "--env", "CartPole-v1", "--run", run.path, "--frames", "12k"]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with psutil.Popen(
        [sys.executable, "-m", "impala", *flags], stdout=subprocess.PIPE, stderr=theirs, env=env
    ) as command:
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError):
            while text := os.read(ours, 4096):
                screen += text
        assert re.fullmatch(r"finished: score [\d.]+ after .*\n", command.stdout.read().decode())
    os.close(ours)
    assert all(part in screen.decode() for part in ("\x1b[", "score ", "▁", "frames/s", "lag 0.0"))


def test_an_env_that_always_fails_ends_the_run_clearly(train, run):
    command = train("--env", toy("Faulty"), "--env-arg", "fault=raise", "--actors", 1)
    assert command.wait() == 1 and run.summary["status"] == "failed"
    assert "error: every actor has failed" in command.log and "  | ZeroDivisionError: the toy broke" in command.log
    assert "\x1b" not in command.log and "\nscore 99" not in command.log


@pytest.mark.parametrize("fault", ["full", "unwritable"])
def test_a_folder_that_cannot_be_written_stops_the_run_and_keeps_its_checkpoint(train, run, fault):
    command = train(*LIGHT, "--actors", 1, "--checkpoint-every", 1)
    until(lambda: run.checkpoints)
    children = command.children(recursive=True)
    command.suspend()
    time.sleep(0.1)
    partial = run.path / ".partial"
    partial.unlink(missing_ok=True)
    if fault == "full":
        command.rlimit(psutil.RLIMIT_FSIZE, (20_000, 20_000))  # Less than a checkpoint, so one is torn.
    else:
        partial.mkdir()  # Permissions would not stop root.
    command.resume()

    assert command.wait() == 1
    assert "error: cannot write to" in command.log and "Traceback" not in command.log
    assert all(read_checkpoint(path).progress.frames for path in run.checkpoints) and run.checkpoints
    until(lambda: not living(children), seconds=15)


def test_slurms_signal_saves_the_run(train, run):
    command = train(*LIGHT, "--actors", 1)
    run.rises()
    for process in (command, *command.children(recursive=True)):
        process.send_signal(signal.SIGUSR1)
    assert command.wait(25) == 128 + signal.SIGUSR1
    assert read_checkpoint(run.checkpoints[-1]).progress.frames == run.summary["frames"] > 0


def test_a_closed_terminal_saves_the_run_and_a_closed_pipe_is_no_error(run):
    ours, theirs = pty.openpty()
    program = [sys.executable, "-m", "impala"]
    flags = ["train", "--serial", "--env", "CartPole-v1", "--run", run.path, "--frames", "1B"]
    flags += ["--max-time", "100"]
    unignore = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    env = os.environ | {"TERM": "xterm"}
    with psutil.Popen([*program, *flags], stdout=theirs, stderr=theirs, env=env, preexec_fn=unignore) as command:
        os.close(theirs)
        until(lambda: os.read(ours, 2**16) and run.status["frames"])
        os.close(ours)
        run.rises()
        command.send_signal(signal.SIGHUP)
        assert command.wait(25) == 129
    assert read_checkpoint(run.checkpoints[-1]).progress.frames == run.summary["frames"] > 0

    with psutil.Popen([*program, "status", run.path], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as status:
        status.stdout.close()
        assert (status.stderr.read(), status.wait()) == (b"", 0)


def test_a_learner_that_was_stopped_a_while_blames_no_token(train, run):
    command = train(*LIGHT, "--actors", 1, "--fleet.timeout", 3)
    run.rises()
    command.suspend()
    time.sleep(8)
    command.resume()
    run.rises()
    assert "warning" not in command.log and not run.status["refused"]


def test_with_real_actors_a_run_goes_back_from_a_ruin_and_its_callback_can_stop_it(run, monkeypatch, caplog):
    update, rows = LocalLearner.update, []

    def ruining(self, batch, frames, lag):
        yield from update(self, batch, frames, lag)
        if frames > 2000 and not rows:
            rows.append(self.agent.policy.linear.weight.data.fill_(1e30))

    monkeypatch.setattr(LocalLearner, "update", ruining)
    config = impala.Config(env="CartPole-v1")
    summary = impala.train(config, run.path, actors=1, callback=lambda row: (row["score"] or 0) < 100)
    assert summary["status"] == "stopped" and caplog.text.count("going back to 0 frames") == 1
    assert "refused" not in caplog.text
