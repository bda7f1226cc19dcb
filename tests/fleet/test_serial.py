"""The serial feed plays, checks and restarts its envs as a fleet does."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from impala.build.factories import make_serial_feed
from impala.build.resolve import resolve
from impala.errors import Diverged, RunError, UsageError
from impala.learner.learner import make_learner
from impala.learner.timing import StageTimer
from impala.spec import TASK
from tests.builders import toy

FLAKY = "tests.fleet.flaky_envs:Flaky"
FLEET = {"envs": 1, "batch": 1, "unroll": 8, "restart_timeout": 0.5}


class Serial:
    """A feed that has been given its first weights."""

    def __init__(self, env, env_args, fleet):
        config, spec, device = resolve({"env": env, "env_args": env_args, "fleet": FLEET | fleet}, "cpu")
        self.learner = make_learner(config, spec, device)
        self.feed = make_serial_feed(config, self.learner.agent, device, StageTimer(), first_version=7, seed=0)
        self.publish()

    def publish(self):
        self.feed.publish(self.learner.weights())

    def next_batch(self):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            batch = self.feed.take()
            if batch is not None:
                return batch
        raise AssertionError("no batch came")

    def next_unroll(self):
        batch = self.next_batch()
        [index] = batch.buffer.pick([(0 * batch.slots, batch.slots)], batch.buffer.steps)
        return batch.buffer.gather(index)

    @property
    def actor(self):
        [actor] = self.feed.status().actors
        return actor


@pytest.fixture
def serial():
    started = []

    def start(env, env_args=None, **fleet):
        started.append(Serial(env, env_args or {}, fleet))
        return started[-1]

    yield start
    for each in reversed(started):
        each.feed.close()


@pytest.fixture
def flaky(serial, tmp_path):
    def start(*faults, at=1, **fleet):
        path = tmp_path / "faults"
        path.write_text("")
        started = serial(FLAKY, {"faults": str(path), "at": at}, **fleet)
        path.write_text("\n".join(faults))
        return started

    return start


@pytest.mark.parametrize(("envs", "batch"), [(1, 1), (1, 2), (3, 2)])
def test_every_step_is_trained_on_once_under_its_own_task_even_with_more_tasks_than_envs(serial, envs, batch):
    run = serial(",".join(f"tests.fleet.flaky_envs:Task{number}" for number in (1, 2, 3)), envs=envs, batch=batch)
    steps = torch.zeros(3, dtype=torch.int64)
    for _ in range(6):
        unroll = run.next_unroll()
        tasks = unroll.observation[TASK][1:][unroll.valid]
        assert unroll.reward[1:][unroll.valid].equal(tasks + 1.0)
        steps += tasks.bincount(minlength=3)

    assert steps.tolist() == [2 * batch * 8] * 3
    assert run.feed.status().steps_played == steps.sum()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", "ZeroDivisionError: the toy broke"),
        ("nan", "NaN"),
        ("build", "the simulator is not up yet"),
        ("sleep", "it made no step for 0.5 s"),
        ("spin", "it made no step for 0.5 s"),
        ("enormous", "5 unrolls in a row were refused"),
    ],
)
def test_after_one_fault_the_envs_are_rebuilt_and_the_run_goes_on(flaky, caplog, fault, words):
    run = flaky(fault, at=3)
    unroll = run.next_unroll()
    assert unroll.observation["observation"].flatten().tolist() == list(range(9))
    assert unroll.reward[1:].flatten().tolist() == [1] * 8
    assert (run.actor.state, run.actor.restarts) == ("acting", 1)
    assert "local failed and will restart" in caplog.text
    assert words in caplog.text


def test_rebuilt_envs_play_with_the_newest_weights(flaky):
    run = flaky("raise", at=12, weights="fp32")
    run.next_batch()
    run.learner.agent.policy.linear.bias.data[:] = torch.tensor([-50.0, 50.0])
    run.publish()
    assert run.next_unroll().action.all()
    assert run.actor.restarts == 1


def test_four_failures_in_a_row_end_the_run(flaky):
    run = flaky(*["raise"] * 4)
    with pytest.raises(RunError, match="every actor has failed; the last, local, with: ZeroDivisionError"):
        run.next_batch()
    assert (run.actor.alive, run.actor.restarts) == (False, 3)


def test_failures_with_unrolls_between_them_do_not(flaky):
    run = flaky(*["raise"] * 5, at=10)
    for _ in range(6):
        run.next_batch()
    assert run.actor.restarts == 5


def test_twenty_bad_unrolls_in_a_row_end_the_run(flaky):
    run = flaky(*["enormous"] * 4)
    with pytest.raises(RunError, match="20 unrolls in a row were refused"):
        run.next_batch()
    assert run.feed.status().refused == {"values": 20}


def test_an_env_that_the_run_would_misread_is_not_tried_again(flaky):
    run = flaky("unsupported")
    with pytest.raises(UsageError, match="this env would be misread"):
        run.next_batch()


def test_a_slow_env_is_waited_for_and_its_steps_show_before_the_first_batch(serial):
    run = serial(toy("Faulty"), {"delay": 0.25}, restart_timeout=1.0, unroll=6)
    while run.feed.status().steps_played < 2:
        assert run.feed.take() is None
    assert run.feed.status().steps_played == 2

    [stats] = run.next_batch().stats
    assert stats.frames == run.feed.status().steps_played == 6
    assert run.actor.restarts == 0


def test_actors_keep_their_weights_when_the_learners_have_diverged(serial):
    run = serial(toy("Counter"))
    assert run.next_batch().lag == 0
    run.learner.agent.policy.linear.weight.data.fill_(torch.nan)
    with pytest.raises(Diverged):
        run.publish()
    assert run.next_unroll().logits.isfinite().all()
    assert run.actor.restarts == 0


def test_it_restarts_envs_on_any_thread_and_leaves_the_signal_handlers_as_they_were(flaky):
    def play():
        run = flaky("raise")
        run.next_batch()
        return run.actor.restarts

    before = signal.getsignal(signal.SIGVTALRM)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(play).result() == 1
    flaky().feed.close()
    assert signal.getsignal(signal.SIGVTALRM) == before


def test_a_serial_run_survives_a_fault_and_reports_the_restart(cli, tmp_path):
    (tmp_path / "faults").write_text("raise")
    env = ["--env", FLAKY, "--env-arg", "faults=faults", "--env-arg", "at=25"]
    fleet = ["--fleet.unroll", 16, "--fleet.envs", 1, "--fleet.batch", 1]
    code, _, _ = cli("train", "--serial", *env, *fleet, "--run", "run", "--frames", 100)
    assert code == 0
    assert json.loads((tmp_path / "run/summary.json").read_text())["score"] == 10
    assert json.loads((tmp_path / "run/status.json").read_text())["actors"][0]["restarts"] == 1
