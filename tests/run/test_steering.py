"""The callback, the health of a run, and the check of a score that has reached its goal."""

import json
import shutil
import threading
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import impala
from impala.algorithms.impala import Impala
from impala.build.resolve import resolve
from impala.checkpoints.best import Best
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import Checkpoint, find_checkpoint
from impala.evaluation.frozen import Proof
from impala.metrics.health import Health
from impala.run.state import Recorder
from impala.stats import ActorBatchStats, EnvStats, Progress
from impala.system import timeouts
from tests.builders import charts, lines, toy
from tests.fixtures.record import RUN


@pytest.fixture
def a_row_after_each_update(monkeypatch):
    """And none between, so that a run's rows are the same on any machine."""
    record = Recorder.record_batch
    monkeypatch.setattr(timeouts, "REPORT_EVERY", 1e9)
    monkeypatch.setattr(Recorder, "record_batch", lambda run, *given: record(run, *given) or run._report(None))


def train(run, callback=None, env="CartPole-v1", **settings):
    return impala.train(impala.Config(env=env, **settings), run, serial=True, device="cpu", callback=callback)


@pytest.mark.usefixtures("a_row_after_each_update")
def test_the_callback_gets_each_row_in_the_callers_thread_and_false_stops_the_run(tmp_path):
    rows, threads = [], set()

    def watch(row):
        rows.append(row)
        threads.add(threading.current_thread())
        return False if row["updates"] >= 5 else 0

    summary = train(tmp_path, watch)
    assert summary["status"] == "stopped" and 5 <= summary["updates"] == find_checkpoint(tmp_path).progress.updates < 9
    assert rows == lines(tmp_path / "metrics.jsonl") and threads == {threading.current_thread()}
    metrics = {"kl", "explained_variance", "entropy", "ratio_cut"}
    assert any(row.keys() > metrics for row in rows) and {f"learner/{name}" for name in metrics} < set(charts(tmp_path))


@pytest.mark.parametrize("error", [OSError("mine"), SystemExit(3), KeyboardInterrupt()], ids=type)
@pytest.mark.usefixtures("a_row_after_each_update")
def test_an_exception_in_the_callback_saves_the_run_and_reaches_the_caller(tmp_path, error):
    calls = []

    def fail(row):
        if row["updates"] >= 3:
            calls.append(row)
            raise error

    with pytest.raises(type(error)) as caught:
        train(tmp_path, fail)
    assert caught.value is error and [row["frames"] for row in calls] == [find_checkpoint(tmp_path).progress.frames]


def test_tensorboard_has_the_settings_as_hyperparameters(tmp_path):
    train(tmp_path, frames=1, optim={"lr": 0.0125})
    content = EventAccumulator(str(tmp_path / "tensorboard")).Reload().PluginTagToContent(metadata.PLUGIN_NAME)
    settings = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG]).hparams
    assert (settings["optim.lr"].number_value, settings["env"].string_value) == (0.0125, "CartPole-v1")


def diagnosis(run, sought="", **settings):
    """Train until the status names an ailment with those words."""
    health = lambda: json.loads((run / "status.json").read_text())["health"]  # noqa: E731
    train(run, lambda _: not (health() and sought in health()), **settings)
    return health()


@pytest.mark.parametrize(
    ("words", "remedy", "settings"),
    [
        ("no reward has been seen", "--curiosity icm", {"env": toy("Counter"), "env_args": {"pay": 0}}),
        ("the entropy has collapsed", "--loss.entropy-weight", {"optim": {"lr": 0.3}, "fleet": {"unroll": 16}}),
        ("value explains nothing", "--loss.value-weight", {"loss": {"value_weight": 0}}),
        ("steps are too large", "--optim.lr", {"env": "Pendulum-v1", "optim": {"lr": 0.1}, "algo": "a3c"}),
    ],
)
@pytest.mark.usefixtures("a_row_after_each_update")
def test_a_sick_run_is_named_with_a_remedy(cli, tmp_path, caplog, words, remedy, settings):
    optim = {"schedule": "constant"} | settings.get("optim", {})
    found = diagnosis(tmp_path, words, frames=60_000, **settings | {"optim": optim})
    assert words in found and remedy in found
    assert caplog.text.count(words) == 1 and f"\nunwell: {found}" in cli("status", tmp_path)[1]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"env": toy("Match")},
        {"env": toy("Target"), "optim": {"passes": 1}},
        {"algo": "nstep-q"},
        {"replay": {"ratio": 1}},
    ],
    ids=str,
)
@pytest.mark.usefixtures("a_row_after_each_update")
def test_nothing_is_said_of_a_healthy_run(cli, tmp_path, settings):
    assert diagnosis(tmp_path, frames=34_000, **settings) == "" and "unwell" not in cli("status", tmp_path)[1]
    assert find_checkpoint(tmp_path).progress.frames >= 34_000


@pytest.mark.parametrize("in_mid_update", [False, True])
@pytest.mark.parametrize(("early", "late", "is_sick"), [(0, 0.5, False), (-1000, 0.5, False), (0.9, 0, True)])
def test_the_verdict_is_of_recent_updates_wherever_the_rows_fall(in_mid_update, early, late, is_sick):
    config, spec, _ = resolve({"env": "CartPole-v1"})
    health = Health(config, spec, Progress(rewarded=True))
    for update in range(1, 21):
        metrics = {"explained_variance": early if update < 3 else late, "value_error": 1, "value_target": 1}
        if in_mid_update:
            health.diagnose({"updates": update - 1} | metrics)
        verdict = health.diagnose({"updates": update} | ({} if in_mid_update else metrics))
    assert ("explains nothing" in verdict) == is_sick


def played(scores_by_env, lag=0):
    episodes = [(score, 1) for scores in scores_by_env for score in scores]
    by_env = [EnvStats(env, 0, 5, len(scores)) for env, scores in enumerate(scores_by_env)]
    return [ActorBatchStats("a", 10, lag, None, episodes, [], by_env)]


def test_a_proof_counts_only_episodes_that_the_present_weights_began_and_waits_for_long_ones():
    progress = Progress(frames=40, scores=[9.0] * 4, window=4)
    proof = Proof(impala.Config(stop_at_score=9), progress)
    proof.add(played([[100, 100], [100, 100]], lag=0.5))
    proof.add(played([[100, 1, 1, 1, 1], [100]]))
    assert proof.is_due() and progress.own_score is None
    proof.add(played([[], [5]]))
    assert progress.own_score == 3 and not proof.is_due()


def test_a_lucky_running_mean_is_not_solved(tmp_path, caplog):
    summary = train(tmp_path, env=toy("Dice"), stop_at_score=2.7, frames=10_000, fleet={"unroll": 8})
    assert summary["status"] == "finished" and "checking that these weights hold it" in caplog.text


def test_the_best_of_a_run_that_collapses_scores_what_it_claims(cli, tmp_path, monkeypatch):
    loss, begin = Impala.loss, Impala.begin_batch
    monkeypatch.setattr(Impala, "begin_batch", lambda self, frames: begin(self, frames) or setattr(self, "at", frames))

    def saboteur(self, unroll, transitions):
        return loss(self, unroll, transitions._replace(reward=transitions.reward * (1 if self.at < 30_000 else -1)))

    monkeypatch.setattr(Impala, "loss", saboteur)
    summary = train(tmp_path, frames=60_000, optim={"schedule": "constant"})
    last, best = (json.loads(cli("eval", tmp_path, "--json", "--episodes", 20, *how)[1]) for how in ([], ["--best"]))
    assert last["mean"] < 40 and best["mean"] > 150
    assert best["mean"] == pytest.approx(summary["best_score"], abs=4 * best["stderr"] + 10)
    assert len(lines(tmp_path / "episodes.jsonl")) == summary["episodes"]


def test_a_callback_that_outlasts_the_time_between_rows_leaves_that_time_to_train(tmp_path, monkeypatch):
    now, monotonic = [0.0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + now[0])
    monkeypatch.setattr(timeouts, "REPORT_EVERY", 1000)
    monkeypatch.setattr(Impala, "begin_batch", lambda _, frames: now.append(now.pop() + 250))
    train(tmp_path, lambda _: now.append(now.pop() + 2000), frames=6000, checkpoint_every=1e9, fleet={"unroll": 32})
    assert len(lines(tmp_path / "metrics.jsonl")) <= 4


@pytest.mark.usefixtures("a_row_after_each_update")
def test_a_released_run_that_collapses_after_a_resume_is_diagnosed(tmp_path):
    shutil.copytree(RUN, tmp_path / "old")
    found = diagnosis(tmp_path / "old", "collapsed", frames=60_000, optim={"lr": 3.0, "schedule": "constant"})
    assert "entropy has collapsed" in found


def test_at_a_ceiling_the_best_is_of_the_longest_stretch_there(tmp_path):
    config, progress = impala.Config(fleet={"batch": 64, "unroll": 64}), Progress()
    best = Best(RunFolder(tmp_path), lambda: Checkpoint(config, None, progress, {}))
    kept = []
    for score in [9] * 6 + [5] + [9] * 4:
        progress.updates += 1
        best.note([ActorBatchStats("a", 1, 0, None, [(score, 1)] * 20, [])], envs=1)
        kept.append(best._unsaved.progress.updates)
    assert kept == [1, 1, 2, 2, 4, 4, 4, 4, 4, 4, 4] and best.score == 9
