"""Best and solved rest on evaluations of the very weights, and those take a small share of the run."""

import json
import shutil
import time
from dataclasses import replace

import pytest

import impala
from impala.algorithms.impala import Impala
from impala.checkpoints.format import checkpoint_bytes, load_checkpoint, read_checkpoint
from impala.evaluation import evaluator
from impala.evaluation.schedule import BUDGET_SHARE, BUDGET_STEPS
from impala.launch.learner import train_with_actors
from impala.launch.session import Request
from impala.run.state import Run
from tests.builders import charts, lines, toy
from tests.run.conftest import no_reports_by_the_clock  # noqa: F401
from tests.run.runs import BATCH, EVERY_UPDATE, Scripted, own, train

# Each of 16 envs ends two episodes a batch, so the spike lasts from batch 25 to batch 35.
SPIKE = {"usual": 1, "spike": 1000, "spike_from": 50, "spike_to": 70}


@pytest.fixture(autouse=True)
def no_spike_yet(monkeypatch):
    monkeypatch.setattr(Scripted, "has_spiked", False)


@pytest.mark.parametrize("batches", [35, 60], ids=["it ends in the spike", "it ends long after"])
def test_the_best_score_after_a_spike_is_one_that_the_best_weights_earn(tmp_path, batches):
    summary = train(tmp_path, env=own("Scripted"), env_args=SPIKE, frames=batches * 480)
    assert max(episode["score"] for episode in lines(tmp_path / "episodes.jsonl")) == 1000
    assert summary["best_score"] == load_checkpoint(tmp_path, best=True).progress.own_score == 1


def test_a_best_that_was_never_measured_is_kept_and_shows_no_score(tmp_path):
    def interrupt(row):
        if row["updates"] == 34:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, interrupt, env=own("Scripted"), env_args=SPIKE, checkpoint_every=EVERY_UPDATE)

    assert json.loads((tmp_path / "summary.json").read_text())["best_score"] is None
    assert read_checkpoint(tmp_path / "best.safetensors").progress.estimated_score == 1000


def test_the_best_of_a_run_that_collapses_scores_what_it_claims(cli, tmp_path, monkeypatch):
    loss = Impala.loss
    frames_so_far = []

    def sabotaged(self, unroll, transitions):
        sign = 1 if frames_so_far[-1] < 30_000 else -1
        return loss(self, unroll, transitions._replace(reward=sign * transitions.reward))

    monkeypatch.setattr(Impala, "begin_batch", lambda _, frames: frames_so_far.append(frames))
    monkeypatch.setattr(Impala, "loss", sabotaged)
    config = impala.Config(env="CartPole-v1", frames=60_000, optim={"schedule": "constant"})
    summary = impala.train(config, tmp_path, serial=True)

    last = json.loads(cli("eval", tmp_path, "--json", "--episodes", 20)[1])
    best = json.loads(cli("eval", tmp_path, "--json", "--episodes", 20, "--best")[1])
    assert last["mean"] < 40
    assert best["mean"] > 150
    assert best["mean"] == pytest.approx(summary["best_score"], abs=4 * best["stderr"] + 10)
    assert len(lines(tmp_path / "episodes.jsonl")) == summary["episodes"]


@pytest.mark.parametrize("tasks", [1, 2])
def test_a_goal_that_only_the_training_score_reaches_is_not_solved_and_costs_little(tmp_path, monkeypatch, tasks):
    play = evaluator.play
    steps = []
    steps_during_training = []

    def counted(*arguments):
        playing = play(*arguments)
        try:
            while True:
                steps.append(next(playing))
                yield steps[-1]
        except StopIteration as end:
            return end.value

    def note_the_end(run):
        steps_during_training.append(sum(steps))

    monkeypatch.setattr(evaluator, "play", counted)
    monkeypatch.setattr(Run, "check_for_divergence", note_the_end)
    envs = [own("Scripted"), own("Twin")][:tasks]
    lasting_spike = SPIKE | {"spike_to": 10**6}
    summary = train(tmp_path, env=envs, env_args=lasting_spike, stop_at_score=500, frames=80 * BATCH)

    assert (summary["status"], summary["score"], summary["own_score"]) == ("finished", 1000, 1)
    assert 0 < steps_during_training[0] <= BUDGET_STEPS + BUDGET_SHARE * summary["frames"] + BATCH


def test_a_solved_run_stands_for_the_weights_that_passed_and_a_seed_repeats(tmp_path):
    config = impala.Config(env="CartPole-v1", stop_at_score=60, frames=100_000)
    summary = impala.train(config, tmp_path / "first", serial=True)
    again = impala.train(config, tmp_path / "second", serial=True)

    assert summary["status"] == "solved"
    assert load_checkpoint(tmp_path / "first").progress.own_score == summary["own_score"] >= 60
    assert summary["best_score"] >= summary["own_score"]
    assert (again["frames"], again["own_score"]) == (summary["frames"], summary["own_score"])


def test_evaluating_leaves_a_seeded_run_as_it_would_have_been(tmp_path):
    settings = {"env": toy("Dice"), "env_args": {"own_stream": False}, "frames": 4 * BATCH}
    plain = train(tmp_path / "plain", **settings)
    watched = train(tmp_path / "watched", eval={"every": 1e-6, "episodes": 3}, **settings)

    results = lines(tmp_path / "watched/evaluations.jsonl")
    assert watched["score"] == plain["score"]
    assert len(results) == watched["updates"]
    assert watched["eval_score"] == results[-1]["mean"]
    assert charts(tmp_path / "watched")["eval/mean"][-1] == (results[-1]["frames"], pytest.approx(results[-1]["mean"]))


def test_where_the_env_cannot_be_evaluated_the_training_score_decides_and_no_own_score_is_shown(
    tmp_path, monkeypatch, caplog
):
    def cannot_play(*_):
        raise OSError("the robot is elsewhere")
        yield

    monkeypatch.setattr(evaluator, "play", cannot_play)
    summary = train(tmp_path, env=own("Scripted"), stop_at_score=1, frames=20 * BATCH)

    assert (summary["status"], summary["own_score"], summary["best_score"]) == ("solved", None, None)
    assert "the robot is elsewhere" in caplog.text
    assert "the training score alone decides" in caplog.text


def test_a_goal_waits_for_a_task_whose_first_episode_is_long(tmp_path):
    summary = train(tmp_path, env=[own("Scripted"), own("long_and_lost")], stop_at_score=1, frames=16 * BATCH)

    assert summary["tasks"][own("long_and_lost")]["score"] == -5
    assert summary["status"] == "finished"


def test_a_goal_leaves_out_a_task_that_has_outlasted_the_step_limit(tmp_path):
    envs = [own("Scripted"), own("endless")]
    summary = train(tmp_path, env=envs, stop_at_score=1, eval={"max_steps": 50}, frames=16 * BATCH)

    assert summary["status"] == "solved"


def test_going_back_to_before_the_first_episode_keeps_a_better_best(tmp_path):
    def keep_the_first_checkpoint(row):
        if row["updates"] == 2:
            shutil.copy(min((tmp_path / "run/checkpoints").iterdir()), early)

    early = tmp_path / "early.safetensors"
    run = tmp_path / "run"
    settings = {"env": own("Scripted"), "env_args": {"length": 40}, "frames": 16 * BATCH}
    train(run, keep_the_first_checkpoint, checkpoint_every=EVERY_UPDATE, **settings)
    assert read_checkpoint(early).progress.episodes == 0
    best = read_checkpoint(run / "best.safetensors")
    unbeatable = replace(best.progress, own_score=1000)
    (run / "best.safetensors").write_bytes(checkpoint_bytes(best._replace(progress=unbeatable)))

    request = Request({}, run, "cpu", time.monotonic(), resume_from=str(early))
    assert train_with_actors(request, actors=1, serial=True)["best_score"] == 1000


def test_once_an_evaluation_has_worked_failures_never_let_the_training_score_decide(tmp_path, monkeypatch):
    play = evaluator.play
    calls = []

    def works_once(*arguments):
        calls.append(arguments)
        if len(calls) > 1:
            raise OSError("the simulator is flaky")
        return (yield from play(*arguments))

    monkeypatch.setattr(evaluator, "play", works_once)
    lasting_spike = {"spike": 1000, "spike_to": 10**6}
    summary = train(tmp_path, env=own("Scripted"), env_args=lasting_spike, stop_at_score=500, frames=40 * BATCH)

    assert len(calls) > 3
    assert summary["status"] == "finished"
