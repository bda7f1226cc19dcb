"""Evaluations and videos beside a real run, and the live window."""

import os
import shutil
import subprocess

import av
import pytest

from impala.checkpoints.format import load_checkpoint
from tests.builders import charts, lines
from tests.end_to_end.harness import need, until
from tests.policy.checkpoints import saved, untrained


@pytest.mark.extended
def test_a_users_algorithm_and_torso_train_on_real_actors_until_an_evaluation_passes(train, run):
    mine = ["--algo", "examples.my_algorithm:Optimist", "--loss.regret", 0.9, "--model.torso", "examples.my_torso:wide"]
    watching = ["--eval.every", 2, "--eval.greedy", "--eval.decides", "--eval.video-every", 1, "--eval.episodes", 3]
    command = train("--env", "CartPole-v1", "--actors", 1, "--stop-at-score", 5, *mine, *watching)
    assert command.wait() == 0
    assert run.summary["status"] == "solved"

    result = lines(run.path / "evaluations.jsonl")[-1]
    assert result["mean"] >= 5
    assert len(result["scores"]) == 3
    assert result["frames"] < run.summary["frames"], "the learner went on meanwhile"
    assert load_checkpoint(run.path, trust=True).progress.frames == result["frames"]
    assert charts(run.path)["eval/mean"][-1] == (result["frames"], pytest.approx(result["mean"]))

    videos = list((run.path / "videos").iterdir())
    assert videos
    for video in videos:
        with av.open(str(video)) as container:
            assert container.streams.video[0].frames > 5
    assert not list(run.path.glob(".evaluating*"))


def test_render_says_so_when_there_is_no_display(cli, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    code, _, err = cli("eval", saved(untrained("impala/Rooms-v0")), "--render")
    assert code == 2
    assert "--video" in err


def test_render_opens_a_window(python, tmp_path):
    need(shutil.which("Xvfb"), "Xvfb")
    checkpoint = saved(untrained("impala/Rooms-v0"), tmp_path / "agent")
    ours, theirs = os.pipe()
    screen = ["Xvfb", "-displayfd", str(theirs), "-nolisten", "tcp", "-screen", "0", "640x480x24", "-fbdir", tmp_path]

    def shows_the_goal():
        pixels = (tmp_path / "Xvfb_screen0").read_bytes()
        green = bytes([0, 255, 0, 0])
        return green * 32 in pixels.replace(bytes([0, 255, 0, 255]), green)  # A row of the green cell.

    with subprocess.Popen(screen, pass_fds=[theirs]) as server:
        try:
            display = f":{int(os.read(ours, 16))}"
            viewer = python("-m", "impala", "eval", checkpoint, "--render", "--episodes", 100, DISPLAY=display)
            until(shows_the_goal)
            viewer.terminate()
            assert viewer.wait(25) == 143
        finally:
            server.terminate()
            os.close(ours)
            os.close(theirs)
