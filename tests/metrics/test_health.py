"""A sick run is named with a remedy, and a healthy one is left in peace."""

import shutil

import pytest

import impala
from impala.build.resolve import resolve
from impala.config.defaults import merge
from impala.metrics.health import Health
from impala.run.state import Run
from impala.stats import ActorBatchStats, Progress
from tests.builders import toy
from tests.fixtures.record import RUN
from tests.run.runs import read_json


@pytest.fixture(autouse=True)
def a_row_after_each_update(monkeypatch):
    record = Run.record

    def record_and_report(run, *arguments):
        record(run, *arguments)
        run._report()

    monkeypatch.setattr(Run, "record", record_and_report)


def diagnosis(run, sought="", **settings):
    """Train until the status has a diagnosis with those words, and return it."""

    def health():
        return read_json(run / "status.json")["health"]

    def goes_on(row):
        return not (health() and sought in health())

    impala.train(impala.Config(**settings), run, serial=True, device="cpu", callback=goes_on)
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
def test_a_sick_run_is_named_once_with_a_remedy(tmp_path, caplog, words, remedy, settings):
    settings = merge({"env": "CartPole-v1", "frames": 60_000, "optim": {"schedule": "constant"}}, settings)
    found = diagnosis(tmp_path, words, **settings)
    assert words in found
    assert remedy in found
    assert caplog.text.count(words) == 1


@pytest.mark.parametrize(
    "settings",
    [{}, {"env": toy("Match")}, {"env": toy("Target"), "optim": {"passes": 1}}],
    ids=str,
)
@pytest.mark.extended
def test_nothing_is_said_of_a_healthy_run(tmp_path, settings):
    assert diagnosis(tmp_path, **{"env": "CartPole-v1", "frames": 34_000} | settings) == ""
    assert read_json(tmp_path / "summary.json")["status"] == "finished"


def test_a_released_run_that_collapses_after_a_resume_is_diagnosed(tmp_path):
    run = shutil.copytree(RUN, tmp_path / "old")
    found = diagnosis(run, "collapsed", frames=60_000, optim={"lr": 3.0, "schedule": "constant"})
    assert "entropy has collapsed" in found


def cartpole_health(**settings):
    config, spec, _ = resolve({"env": "CartPole-v1", **settings})
    return Health(config, spec, Progress())


@pytest.mark.parametrize(("early", "late", "is_sick"), [(0, 0.5, False), (-1000, 0.5, False), (0.9, 0, True)])
def test_the_verdict_is_of_recent_updates(early, late, is_sick):
    health = cartpole_health()
    for update in range(1, 21):
        progress = Progress(updates=update, rewarded=True)
        metrics = {"explained_variance": early if update < 3 else late, "value_error": 1, "value_target": 1}
        verdict = health.diagnose(progress, metrics)
        assert health.diagnose(progress, {}) == verdict
    assert ("explains nothing" in verdict) == is_sick


@pytest.mark.parametrize(("ratio", "is_sick"), [(0, True), (1, False)])
def test_a_large_kl_is_no_fault_under_replay(ratio, is_sick):
    health = cartpole_health(replay={"ratio": ratio})
    verdict = health.diagnose(Progress(updates=20, rewarded=True), {"kl": 1.0})
    assert ("too large" in verdict) == is_sick


@pytest.mark.parametrize(("lag", "remedy"), [(1, "lower --optim.lr"), (11, "lower --fleet.target-lag")])
def test_a_large_kl_is_put_down_to_the_lag_if_that_is_high(lag, remedy):
    verdict = cartpole_health().diagnose(Progress(updates=20, rewarded=True), {"kl": 1.0, "lag": lag})
    assert remedy in verdict


@pytest.mark.parametrize("place", [0, 7])
@pytest.mark.parametrize(("reward", "warnings"), [(1e6, 1), (100, 0)])
def test_the_actor_that_sent_an_enormous_reward_is_named_once(caplog, place, reward, warnings):
    health = cartpole_health()
    parts = [ActorBatchStats("sound", 0, [], largest_reward=1.0)] * 10
    parts[place] = ActorBatchStats("faulty", 0, [], largest_reward=reward)
    for part in parts:
        health.note(part)
    assert caplog.text.count("far beyond") == caplog.text.count("faulty sent a reward of size 1e+06") == warnings
