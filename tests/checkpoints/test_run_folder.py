"""Stopping and resuming, on real serial runs."""

import itertools
import json
import shutil
import signal
from unittest import mock

import pytest
import torch

import impala
from impala.algorithms.impala import Impala
from impala.checkpoints import format as checkpoints
from impala.checkpoints.folder import RunFolder
from impala.checkpoints.format import read_checkpoint, save_checkpoint
from impala.config.defaults import merge
from impala.errors import RunError, UsageError
from impala.learner.learner import LocalLearner
from impala.system import machine, timeouts
from tests.builders import Rig, charts, lines, toy
from tests.toy_envs import Counter

BATCH = 512  # Steps.
SHORT = {"fleet": {"unroll": 32}, "optim": {"passes": 2, "minibatch": 256}}


def train(run, **settings):
    settings = merge(SHORT, settings) if "env" in settings else settings
    return impala.train(impala.Config(**settings), run=run, serial=True)


def saved(run):
    return sorted((run / "checkpoints").iterdir())


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    with mock.patch.object(timeouts, "REPORT_EVERY", 1e9), mock.patch.object(torch.cuda, "is_available", lambda: False):
        train(folder := tmp_path_factory.mktemp("run"), env="CartPole-v1", frames=10 * BATCH, checkpoint_every=1e-6)
    return folder


@pytest.fixture
def run(finished, tmp_path, monkeypatch):
    """A finished run of about ten batches, with a report and a checkpoint after each."""
    monkeypatch.setattr(timeouts, "REPORT_EVERY", 1e9)
    return shutil.copytree(finished, tmp_path / "ma course é")


def test_the_folder_holds_what_scripts_rely_on(run):
    summary = json.loads((run / "summary.json").read_text())
    assert summary["status"] == "finished" and 10 * BATCH <= summary["frames"] < 11 * BATCH
    assert {"seconds", "updates", "score", "bytes_received", "bytes_sent", "versions", "hardware"} < set(summary)
    episodes = lines(run / "episodes.jsonl")
    assert set(episodes[0]) == {"frames", "seconds", "actor", "score", "length"}
    assert summary["score"] == pytest.approx(sum(episode["score"] for episode in episodes[-20:]) / 20)
    assert all(lines(run / "metrics.jsonl")[-1][key] == summary[key] for key in ("frames", "updates", "score"))

    actor = {f"actors/local/{name}" for name in ("score", "episode_length", "highest_action_probability")}
    terms = "policy_loss value_loss entropy grad_norm ratio lag frames_per_second learner_wait actor_wait".split()  # noqa: SIM905
    assert actor | {f"learner/{name}" for name in terms} < set(charts(run))


def test_a_resumed_run_goes_on_where_it_stopped(tmp_path, monkeypatch):
    starts, update = [], LocalLearner.update

    def spy(self, batch, frames, lag):
        starts.append((frames, {name: value.clone() for name, value in self.state().items()}))
        steps = list(update(self, batch, frames, lag))
        starts[-1] += (self.step.lr.item(),)
        yield from steps
        if len(starts) == 5:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(LocalLearner, "update", spy)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, env="CartPole-v1", frames=5000, optim={"lr": 0.01})
    stopped = json.loads((tmp_path / "summary.json").read_text())
    checkpoint = read_checkpoint(saved(tmp_path)[-1])
    assert (stopped["status"], stopped["updates"]) == ("interrupted", 5)

    finished = train(tmp_path)
    frames, state, lr = starts[5]
    assert frames == stopped["frames"] and lr == pytest.approx(0.01 * (1 - frames / 5000))
    assert all(state[name].equal(value) for name, value in checkpoint.tensors.items())
    assert (
        state["algorithm.agent.inputs.0.count"] > 0 and state["optimizer.steps.algorithm.agent.policy.linear.bias"] > 0
    )
    assert finished["seconds"] > stopped["seconds"]

    assert train(tmp_path, frames=10_000)["frames"] >= 10_000
    assert starts[-2][2] == pytest.approx(0.01 * (1 - starts[-2][0] / 10_000))


def test_a_restored_agent_computes_what_the_saved_one_did():
    before, after = Rig("CartPole-v1"), Rig("CartPole-v1", seed=5)
    unroll = before.unroll()
    list(before.steps(unroll, frames=0))
    after.trainer.restore(before.trainer.state())
    assert after.agent(unroll).value.equal(before.agent(unroll).value)


@pytest.mark.parametrize("change", [{"env": "Pong"}, {"model": {"layer_norm": False}}, {"optim": {"name": "rmsprop"}}])
def test_a_change_that_the_checkpoint_cannot_serve_is_refused(run, change):
    before = contents(run)
    with pytest.raises(UsageError, match="cannot go on with"):
        train(run, frames=10**6, **change)
    assert contents(run) == before


def test_a_finished_run_says_how_to_extend_it_and_is_left_alone(run, caplog):
    before = contents(run)
    assert train(run, env="cartpole-v1")["status"] == "finished"
    assert "raise --frames" in caplog.text and contents(run) == before


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped"])
def test_a_damaged_checkpoint_is_skipped_and_the_logs_stay_one_curve(run, caplog, damage):
    *_, good, older, newest = [None, *saved(run)]
    for path in (older, newest):
        data = bytearray(path.read_bytes())
        data[-100] ^= 1
        path.write_bytes({"empty": b"", "truncated": data[:-50], "flipped": data}[damage])
    with (run / "episodes.jsonl").open("a") as file:
        file.write('{"frames": 1, "sec')
    episodes = len(lines(run / "episodes.jsonl"))
    kept = read_checkpoint(good).progress

    summary = train(run, frames=14 * BATCH)

    assert caplog.text.count("skipping the damaged checkpoint") == 2
    assert [line["updates"] for line in lines(run / "metrics.jsonl")].count(kept.updates + 1) <= 2
    for name, key in itertools.product(("metrics", "episodes"), ("frames", "seconds")):
        values = [line[key] for line in lines(run / f"{name}.jsonl")]
        assert values == sorted(values)
    steps = [step for step, _ in charts(run)["learner/entropy"]]
    assert steps == sorted(set(steps)) and len(steps) == summary["updates"]
    assert len(lines(run / "episodes.jsonl")) == summary["episodes"]
    assert len(lines(run / "superseded/1-episodes.jsonl")) == episodes - kept.episodes > 0
    assert all(read_checkpoint(path) for path in saved(run))


def test_with_every_checkpoint_damaged_nothing_is_overwritten(run):
    for path in saved(run):
        path.write_bytes(b"junk")
    before = contents(run)
    with pytest.raises(UsageError, match="every checkpoint"):
        train(run, frames=10**6)
    assert contents(run) == before


def test_a_newer_format_is_refused(run, monkeypatch):
    checkpoint = read_checkpoint(saved(run)[-1])
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT", checkpoints.FORMAT + 1)
        save_checkpoint(RunFolder(run), checkpoint)
    with pytest.raises(UsageError, match="upgrade"):
        train(run)


def test_a_setting_from_a_newer_release_is_not_taken_for_damage(run, monkeypatch):
    checkpoint, to_toml = read_checkpoint(saved(run)[-1]), checkpoints.to_toml
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "to_toml", lambda config: "novelty = 1\n" + to_toml(config))
        save_checkpoint(RunFolder(run), checkpoint)
    before = contents(run)
    with pytest.raises(UsageError, match=r"upgrade it\nunknown setting 'novelty'"):
        train(run, frames=10**5)
    assert contents(run) == before


def test_the_last_three_and_the_oldest_of_the_best_are_kept(run):
    checkpoint = read_checkpoint(saved(run)[-1])
    shutil.rmtree(run / "checkpoints")
    (run / "checkpoints").mkdir()
    for frames, score in zip([9, 10, 99, 100, 999, 1000], [1, 8, 8, 3, 4, 5], strict=True):
        checkpoint.progress.frames, checkpoint.progress.scores = frames, [score]
        save_checkpoint(RunFolder(run), checkpoint)
    assert [read_checkpoint(path).progress.frames for path in saved(run)] == [10, 100, 999, 1000]


def test_weights_that_are_not_finite_are_not_saved(run):
    before, checkpoint = contents(run), read_checkpoint(saved(run)[-1])
    checkpoint.tensors["algorithm.agent.value.linear.bias"][0] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        save_checkpoint(RunFolder(run), checkpoint)
    assert contents(run) == before


def test_a_second_learner_is_refused(run):
    first = RunFolder(run)
    first.claim()
    with pytest.raises(UsageError, match="another learner"):
        train(run)
    first.release()


def test_stopping_at_a_score_takes_a_full_window(tmp_path):
    settings = {"env": toy("Counter"), "env_args": {"lengths": [40]}, "fleet": {"envs": 2, "batch": 2}}
    summary = train(tmp_path, stop_at_score=7, **settings)
    assert (summary["status"], summary["score"], summary["episodes"]) == ("solved", 7, 20)
    assert train(tmp_path, stop_at_score=None, frames=2000)["status"] == "finished"


def test_the_window_is_as_wide_as_the_envs_are_many(tmp_path):
    settings = {"env": toy("Counter"), "frames": 1000, "fleet": {"envs": 50, "batch": 50}}
    train(tmp_path, **settings)
    assert len(read_checkpoint(saved(tmp_path)[-1]).progress.scores) == 50


def test_a_nan_reward_ends_a_serial_run_clearly(tmp_path):
    with pytest.raises(RunError, match="reward is NaN"):
        train(tmp_path, env=toy("Faulty"), env_args={"fault": "nan", "after": 100})
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"
    assert read_checkpoint(saved(tmp_path)[-1]).progress.updates > 0


def test_train_leaves_the_process_as_it_found_it(tmp_path):
    torch.set_num_threads(2)
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), torch.get_rng_state().tolist()
    train(tmp_path, env="CartPole-v1", frames=1)
    assert torch.get_num_threads() == 2
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), torch.get_rng_state().tolist()) == before
    torch.set_num_threads(1)


def test_an_env_from_main_needs_serial(tmp_path, monkeypatch):
    monkeypatch.setattr("__main__.make", Counter, raising=False)
    with pytest.raises(ValueError, match="serial=True"):
        impala.train(impala.Config(env="__main__:make"), run=tmp_path)


def test_a_serial_run_can_stop_in_the_middle_of_a_slow_unroll_and_fails_if_it_trained_nothing(tmp_path):
    with pytest.raises(RuntimeError, match="before anything was trained"):
        train(tmp_path, env=toy("Faulty"), env_args={"delay": 0.01}, fleet={"unroll": 4096}, max_time=1)


def test_the_status_of_a_large_fleet_fits_a_screen_with_those_in_trouble_first(cli, run):
    status = json.loads((run / "status.json").read_text())
    status["actors"] = [{"name": f"box-{n}", "alive": True, "state": "waiting"} for n in range(1000)]
    status["actors"][-1]["state"] = "stalled"
    (run / "status.json").write_text(json.dumps(status))
    shown = cli("status", run)[1].splitlines()
    assert len(shown) < 50 and shown[2].split()[:2] == ["box-999", "stalled"]
    assert "1000 actors in all: 999 waiting, 1 stalled; --json lists each" in shown


def test_a_setting_that_is_newer_than_a_run_does_not_change_its_recipe(tmp_path, monkeypatch):
    train(tmp_path, env="CartPole-v1", frames=BATCH, loss={"trust_region": 0})
    text = (tmp_path / "config.toml").read_text()
    (tmp_path / "config.toml").write_text(text.replace("decay_frames = 0", "").replace("trust_region = 0.0", ""))
    monkeypatch.setitem(Impala.defaults, "vector", {"loss": {"trust_region": 0.2}, "optim": {"decay_frames": 9}})
    train(tmp_path, frames=2 * BATCH)
    config = read_checkpoint(saved(tmp_path)[-1]).config
    assert (config.frames, config.loss["trust_region"], config.optim.decay_frames) == (2 * BATCH, 0, 0)


def test_no_figure_of_a_loss_can_replace_one_of_the_runs_own(run, tmp_path, monkeypatch):
    own = {name for line in lines(run / "metrics.jsonl") for name in line if name != "loss"} | {"window", "info/x"}
    loss, of_the_loss = Impala.loss, set()

    def greedy_loss(*arguments):
        losses, metrics = loss(*arguments)
        of_the_loss.update(metrics)
        return losses, {name: torch.full_like(losses, -7) for name in own}

    monkeypatch.setattr(Impala, "loss", greedy_loss)
    train(tmp_path / "other", env="CartPole-v1", frames=BATCH, checkpoint_every=1e-6)
    row = next(line for line in lines(tmp_path / "other/metrics.jsonl") if line["updates"])
    taken = {name for name, value in row.items() if value == pytest.approx(-7)}
    assert taken == of_the_loss | {f"loss/{name}" for name in own - of_the_loss}


def test_a_serial_run_gives_the_same_weights_on_any_number_of_cores(tmp_path, monkeypatch):
    def weights(cores):
        monkeypatch.setattr(machine, "cores", lambda: cores)
        train(tmp_path / str(cores), frames=1, fleet={"envs": 2, "batch": 2, "unroll": 8})
        return read_checkpoint(saved(tmp_path / str(cores))[-1]).tensors

    torch.testing.assert_close(weights(2), weights(12), atol=0, rtol=0)


def test_a_setting_with_no_effect_is_warned_of_when_it_is_given_and_not_on_each_resume(tmp_path, caplog):
    train(tmp_path, env="CartPole-v1", frames=1, optim={"lstm_segment": 7})
    train(tmp_path, frames=2 * BATCH)
    assert caplog.text.count("--optim.lstm-segment has no effect") == 1
