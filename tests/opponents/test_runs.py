"""Whole runs with opponents, and `impala eval --against`."""

import json
import re
import shlex
import shutil
from pathlib import Path
from statistics import fmean

import av
import pytest

import impala
from impala.checkpoints.format import load_checkpoint
from impala.evaluation.matches import wilson_interval
from impala.metrics.plot import read_curves
from tests.builders import charts, lines
from tests.games import game

ROOT = Path(__file__).parents[2]
SMALL = ["--serial", "--fleet.envs", 16, "--fleet.batch", 16, "--fleet.unroll", 16, "--model.width", 16]


@pytest.fixture(scope="module", autouse=True)
def brief_evaluations():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("impala.evaluation.schedule._MOST_EPISODES", 20)
        yield


@pytest.fixture(scope="module")
def nim(tmp_path_factory, brief_evaluations):
    run = tmp_path_factory.mktemp("nim")
    settings = {"fleet": {"envs": 32, "batch": 32, "unroll": 16}, "model": {"width": 32}, "optim": {"lr": 0.02}}
    impala.train(impala.Config(env=game("Nim"), frames=10_000, **settings), run=run, serial=True)
    return run


def succeed(cli, *arguments):
    code, out, err = cli(*arguments)
    assert code == 0, err
    return out


def evaluate(cli, run, *flags):
    return json.loads(succeed(cli, "eval", run, "--json", "--trust", *flags))


def train(cli, env, *flags):
    succeed(cli, "train", "--env", game(env), "--frames", 300, *SMALL, *flags)


def test_self_play_finds_the_forced_win_and_eval_takes_the_seats_in_turn(cli, nim):
    result = evaluate(cli, nim, "--against", game("perfect_nim"), "--greedy", "--episodes", 10)
    assert (result["wins"], result["draws"], result["losses"]) == (5, 0, 5)
    assert result["scores"] == [1, -1] * 5
    assert result["seats"]["a"] == {"wins": 5, "draws": 0, "losses": 0}
    assert result["win_rate_interval"] == pytest.approx([0.2366, 0.7634], abs=1e-4)


def test_games_that_are_cut_short_are_draws_for_their_seats_too(cli, nim):
    result = evaluate(cli, nim, "--against", game("takes_one"), "--max-steps", 1, "--episodes", 5)
    assert result["draws"] == 5
    assert [seat["draws"] for seat in result["seats"].values()] == [3, 2]


def test_wilsons_interval_is_the_published_one():
    """From Newcombe 1998, Statistics in Medicine 17: 857."""
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_the_score_and_the_plot_go_by_the_games_against_random_play(nim):
    summary = json.loads((nim / "summary.json").read_text())
    episodes = lines(nim / "episodes.jsonl")
    against_random = [episode["score"] for episode in episodes if episode["opponent"] == "random"]
    assert {episode["opponent"] for episode in episodes} == {"random", "self", "pool"}
    assert summary["score"] == pytest.approx(fmean(against_random[-210:]), abs=0.03)
    assert summary["win_rate"] == pytest.approx((1 + summary["score"]) / 2)
    assert summary["best_score"] > 0.5
    (curve,) = read_curves([nim], "frames")
    assert curve.scores[0, -50:].mean() > 0.5
    assert charts(nim)["learner/win_rate"][-1][1] > 0.75
    assert charts(nim)["learner/rating"][-1][1] > 50


def test_a_policy_that_learns_nothing_keeps_the_rating_of_random_play_among_three_players(cli):
    train(cli, "Raffle", "--run", "run", "--frames", 2500, "--fleet.unroll", 8)
    assert abs(json.loads(Path("run/summary.json").read_text())["rating"]) < 120


def test_the_pool_survives_a_resume(cli, nim):
    before = load_checkpoint(nim, trust=True)
    shutil.copytree(nim, "copy")
    succeed(cli, "train", "--run", "copy", "--serial", "--trust", "--frames", before.progress.frames + 1)
    kept = before.state.pool.members
    after = load_checkpoint(Path("copy"), trust=True).state.pool.members
    assert len(kept) > 2
    assert [member.weights for member in after[: len(kept)]] == [member.weights for member in kept]
    new_games = [line for line in lines(Path("copy/episodes.jsonl")) if line["frames"] > before.progress.frames]
    assert "pool" in {line["opponent"] for line in new_games}


def test_another_run_stays_the_opponent_after_it_is_deleted(cli, nim):
    shutil.copytree(nim, "teacher")
    train(cli, "Nim", "--opponent", "teacher", "--run", "pupil", "--model.core", "lstm")
    shutil.rmtree("teacher")
    train(cli, "Nim", "--run", "pupil", "--frames", 600, "--trust")
    episodes = lines(Path("pupil/episodes.jsonl"))
    assert {episode["opponent"] for episode in episodes} == {"fixed"}
    assert fmean(episode["score"] for episode in episodes if episode["agent"] == "b") < -0.8
    assert evaluate(cli, "pupil", "--episodes", 20)["seats"]["b"]["losses"] >= 9
    seats = evaluate(cli, nim, "--against", "pupil", "--greedy", "--episodes", 20)["seats"]
    assert seats["a"]["wins"] == 10
    assert seats["b"]["wins"] > 0  # Against a perfect player it would be none.


def test_stop_at_score_goes_by_the_fixed_opponent(cli):
    flags = ["--opponent", game("takes_one"), "--stop-at-score", 0.8, "--optim.lr", 0.02, "--frames", "20k"]
    train(cli, "Higher", "--run", "run", *flags)
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["status"] == "solved"
    assert summary["own_score"] >= 0.8


def test_partners_have_a_mean_score_and_no_winner(cli):
    train(cli, "Choir", "--opponent", "none", "--run", "run")
    result = evaluate(cli, "run", "--episodes", 30)
    assert 0 < result["mean"] < 1
    assert "wins" not in result
    assert "win_rate" not in json.loads(Path("run/summary.json").read_text())


def test_a_parallel_run_with_no_opponent_can_be_played_against_one(cli):
    train(cli, "Higher", "--run", "run")
    assert evaluate(cli, "run")["mean"] == 0
    result = evaluate(cli, "run", "--against", game("takes_three"), "--episodes", 30)
    assert result["wins"] == 0
    assert result["losses"] == result["scores"].count(-1) == 30 - result["draws"] > 0


def test_a_film_shows_every_position(cli, nim):
    succeed(cli, "eval", nim, "--trust", "--greedy", "--against", game("takes_one"), "--video", "game.mp4")
    with av.open("game.mp4") as video:
        stones = [round(frame.to_ndarray(format="rgb24").mean() / 30) for frame in video.decode(video=0)]
    assert stones == [7, 4, 3, 0]


@pytest.mark.parametrize(
    ("env", "opponent", "cause"),
    [
        ("CartPole-v1", "pool", "needs a PettingZoo env"),
        (game("Nim"), "rnadom", "pool, self, random, a run"),
        (game("Nim"), game("nobody"), "unknown opponent"),
        (game("Fold"), None, "differs from"),
    ],
)
def test_a_wrong_opponent_is_refused_and_leaves_no_run(cli, nim, env, opponent, cause):
    code, _, err = cli("train", "--env", env, "--opponent", opponent or nim, "--run", "run", "--serial")
    assert (code, cause in err) == (2, True), err
    assert not Path("run").exists()


def test_a_stored_function_needs_trust_unless_another_opponent_is_named(cli):
    flags = ["--env", game("Nim"), "--frames", 100, *SMALL, "--run", "run"]
    succeed(cli, "train", *flags, "--opponent", game("takes_one"))
    for command in (["eval", "run"], ["train", *flags, "--frames", 999]):
        code, _, err = cli(*command)
        assert (code, f"opponent: {game('takes_one')}(observation)" in err) == (2, True), err
    succeed(cli, "eval", "run", "--against", "random", "--episodes", 1)


def test_an_opponents_own_torso_needs_trust_also_once_it_is_stored(cli):
    train(cli, "Nim", "--run", "rival", "--model.torso", "examples.my_torso:wide")
    code, _, err = cli("train", "--env", game("Nim"), "--opponent", "rival", *SMALL)
    assert (code, "examples.my_torso:wide" in err) == (2, True), err
    train(cli, "Nim", "--run", "run", "--opponent", "rival", "--trust")
    code, _, err = cli("eval", "run")
    assert (code, "examples.my_torso:wide" in err) == (2, True), err


@pytest.mark.extended
def test_the_manuals_commands_run(cli):
    page = (ROOT / "docs/games.md").read_text()
    Path("my_player.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    commands = [shlex.split(line, comments=True)[1:] for line in re.findall(r"^impala .*", page, re.MULTILINE)]
    assert len(commands) > 4
    for command in commands:
        shorter = ["--frames", 300, *SMALL] if command[0] == "train" else ["--episodes", 2]
        succeed(cli, *command, *shorter)
