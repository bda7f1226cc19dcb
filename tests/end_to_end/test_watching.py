"""Evaluations and videos beside a real run, and the live window."""

import os
import shutil
import subprocess

import av
import pytest

import impala
from impala.checkpoints.format import find_checkpoint
from tests.builders import charts, lines
from tests.end_to_end.harness import need, until


def test_a_users_algorithm_and_torso_train_on_real_actors_until_an_evaluation_passes(train, run):
    mine = ["--algo", "examples.my_algorithm:Optimist", "--loss.regret", 0.9, "--model.torso", "examples.my_torso:wide"]
    watching = ["--eval.every", 4, "--eval.greedy", "--eval.decides", "--eval.video-every", 1, "--eval.episodes", 3]
    command = train("--env", "CartPole-v1", "--actors", 1, "--stop-at-score", 5, *mine, *watching)
    assert command.wait() == 0 and run.summary["status"] == "solved"

    result = lines(run.path / "evaluations.jsonl")[-1]
    assert result["mean"] >= 5 and len(result["scores"]) == 3
    assert result["frames"] < run.summary["frames"], "the learner went on meanwhile"
    assert find_checkpoint(run.path).progress.frames == result["frames"]
    assert charts(run.path)["eval/mean"][-1] == (result["frames"], pytest.approx(result["mean"]))
    videos = list((run.path / "videos").iterdir())
    assert videos and all(av.open(str(video)).streams.video[0].frames > 5 for video in videos)
    assert not list(run.path.glob(".evaluating*"))


def test_render_opens_a_window_and_says_so_when_it_cannot(python, run, tmp_path):
    impala.train(impala.Config(env="impala/Rooms-v0", frames=1), run=run.path, serial=True)
    flags = ["-m", "impala", "eval", run.path, "--render", "--episodes", 100]
    blind = python(*flags, DISPLAY="", WAYLAND_DISPLAY="", SDL_VIDEODRIVER="dummy")
    assert blind.wait() == 2 and "--video" in blind.log
    need(shutil.which("Xvfb"), "Xvfb")

    ours, theirs = os.pipe()
    screen = ["Xvfb", "-displayfd", str(theirs), "-nolisten", "tcp", "-screen", "0", "640x480x24", "-fbdir", tmp_path]
    with subprocess.Popen(screen, pass_fds=[theirs]) as server:
        try:
            viewer = python(*flags, DISPLAY=f":{int(os.read(ours, 16))}")
            goal = bytes([0, 255, 0, 0]) * 32  # A row of the green cell.
            until(lambda: goal in (tmp_path / "Xvfb_screen0").read_bytes().replace(b"\0\xff\0\xff", b"\0\xff\0\0"))
            viewer.terminate()
            assert viewer.wait(25) == 143
        finally:
            server.terminate()
