"""Learners and actors that are slow, paused, killed or cut off.

Each actor's process takes seconds to start, so one test often puts the same fleet through several faults in turn.
"""

import contextlib
import json
import signal
import time

import pytest
from lib.relay import Relay

from impala.checkpoints.format import read_checkpoint
from impala.wire import messages
from tests.builders import charts, toy
from tests.end_to_end.harness import LIGHT, ROOT, Puppet, living, until


def status(python, run):
    command = python("-m", "impala", "status", run.path, "--json")
    assert command.wait() == 0
    return json.loads(command.log)


def relay_to(address, **settings):
    port = int(address.split(":")[1])
    return contextlib.closing(Relay(port, **settings))


def test_the_two_scripts_find_the_users_token_and_train_together_and_all_exit_0(python, learner, run, address):
    def start_actor():
        return python(ROOT / "actor_main.py", "--connect", address, IMPALA_TOKEN="")

    early = start_actor()
    early.says("waiting for a learner")
    flags = ["--listen", address, "--run", run.path, *LIGHT, "--frames", 200]
    teacher = python(ROOT / "learner_main.py", *flags, IMPALA_TOKEN="")
    assert (teacher.wait(), early.wait()) == (0, 0)
    assert run.summary["frames"] >= 200

    too_late = start_actor()
    too_late.says("waiting for a learner")
    again = learner("--frames", 200, IMPALA_TOKEN="")
    assert (again.wait(), too_late.wait()) == (0, 0)
    assert "raise --frames" in again.log


def test_actors_outlive_a_killed_or_stopped_learner_and_take_its_older_weights(learner, actor, run):
    first = learner(*LIGHT, "--checkpoint-every", 1)
    player = actor("box")
    run.rises()
    until(lambda: len(run.checkpoints) >= 3)
    run.rises()
    first.kill()
    first.wait()
    for path in run.checkpoints[1:]:
        path.unlink()
    resumed_at = read_checkpoint(run.checkpoints[0]).progress.updates
    assert resumed_at < run.metrics[-1]["updates"]

    second = learner("--checkpoint-every", 60)
    second.says("resuming")
    run.hears_from("box")
    # The first batches may be played wholly with the restored weights, and so have no lag.
    later = until(lambda: [line for line in run.metrics if line["updates"] > resumed_at + 3 and "lag" in line])
    assert 0 < later[0]["lag"] <= 2

    second.terminate()
    assert second.wait() == 143
    until(lambda: "waiting for a learner" in player.log.rpartition("joined")[2])
    assert player.poll() is None

    frames = [line["frames"] for line in run.metrics]
    assert frames == sorted(frames)
    for series in (charts(run.path)["actors/box/score"], charts(run.path, "actors/box")["actor/score"]):
        steps = [step for step, _ in series]
        assert steps == sorted(set(steps))


@pytest.mark.extended
def test_actors_that_nobody_announced_all_play_at_once_and_stop_on_a_signal_with_unsent_data(learner, actor, run):
    teacher = learner("--env", toy("Faulty"), "--env-arg", "delay=0.016", "--fleet.envs", 4, "--fleet.batch", 4)
    first = actor("first")
    run.rises()
    more = actor("more", "--procs", 2)
    until(lambda: [actor["state"] for actor in run.status["actors"]] == ["acting"] * 3)

    teacher.suspend()
    time.sleep(1)
    for player, number in ((first, signal.SIGINT), (more, signal.SIGTERM)):
        children = player.children(recursive=True)
        player.send_signal(number)
        assert player.wait() == 128 + number
        until(lambda children=children: not living(children), seconds=5)


@pytest.mark.extended
def test_a_slow_then_paused_learner_is_named_and_nothing_piles_up(python, learner, actor, run):
    teacher = learner("--env", toy("Counter"), "--optim.passes", 40, "--fleet.timeout", 2)
    player = actor("a", "--procs", 2)
    until(lambda: len({line["actor"] for line in run.episodes}) == 2)
    until(lambda: run.status["bottleneck"] == "learner")
    processes = [teacher, player, *player.actors()]
    before = [process.memory_info().rss for process in processes]

    run.rises()
    teacher.suspend()
    player.says("it does not answer")
    until(lambda: status(python, run)["state"] == "not responding")
    assert status(python, run)["bottleneck"] == "learner"
    teacher.resume()
    run.rises()

    until(lambda: [actor["alive"] for actor in run.status["actors"]] == [True, True])
    growth = [process.memory_info().rss - size for process, size in zip(processes, before, strict=True)]
    assert max(growth) < 30e6
    assert max(line.get("lag", 0) for line in run.metrics) <= 2


@pytest.mark.extended
def test_an_actor_that_is_paused_or_cut_off_holds_nobody_up_and_returns_with_new_weights(learner, actor, run, address):
    learner(*LIGHT, "--fleet.timeout", 2, "--fleet.max-lag", 8)
    actor("near")

    def is_left_behind(state):
        until(lambda: run.actor("far")["state"] == state)
        updates = run.metrics[-1]["updates"]
        until(lambda: run.metrics[-1]["updates"] > updates + 10)

    def returns():
        dropped = run.status["dropped_unrolls"]
        run.hears_from("far")
        until(lambda: (run.actor("far")["lag"] or 0) <= 3, seconds=5)
        assert run.status["dropped_unrolls"] <= dropped + 2 * 2  # At most the two grants that it held.

    with relay_to(address) as relay:
        far = actor("far", "--connect", relay.address)
        run.hears_from("far")
        [worker] = far.actors()
        for process, state in ((worker, "stalled"), (far, "gone")):
            process.suspend()
            is_left_behind(state)
            process.resume()
            returns()

        joins = far.log.count("joined")
        relay.frozen = True
        is_left_behind("gone")
        relay.frozen = False
        returns()
        assert far.log.count("joined") > joins
        assert far.actors() == [worker]


@pytest.mark.extended
def test_training_goes_on_past_an_env_that_raises_exits_or_blocks(learner, actor, run, tmp_path):
    (tmp_path / "faults").write_text("raise exit sleep")
    env = ["--env", "tests.fleet.flaky_envs:Flaky", "--env-arg", "faults=faults", "--env-arg", "at=40"]
    teacher = learner(*env, "--fleet.envs", 1, "--fleet.batch", 1, "--fleet.restart-timeout", 2, "--frames", 300)
    player = actor("a")
    for words in ("ZeroDivisionError", 'flaky_envs.py", line', "exited with code 3", "made no step for 2 s"):
        teacher.says(words)
    assert (teacher.wait(), player.wait()) == (0, 0)
    assert run.actor("a")["restarts"] == 3
    assert {line["score"] for line in run.episodes} == {10}


@pytest.mark.extended
def test_an_env_slower_than_the_timeout_is_waited_for_but_a_learner_that_is_gone_is_not(
    python, learner, actor, run, address
):
    slow = ["--env-arg", "delay=0.3", "--fleet.envs", 1, "--fleet.batch", 1, "--fleet.unroll", 16]
    teacher = learner("--env", toy("Faulty"), *slow, "--fleet.timeout", 2.5)
    teacher.says("listening")
    player = actor("slow", "--patience", "4s")
    until(lambda: run.status.get("steps_played"))
    assert run.status["frames"] == 0
    until(lambda: run.status["frames"])
    assert (run.actor("slow")["alive"], run.actor("slow")["restarts"]) == (True, 0)
    assert teacher.log.count("joined") == 1
    assert "warning" not in teacher.log
    assert "bottleneck: actors" in teacher.log

    table = python("-m", "impala", "status", run.path, IMPALA_TEST_CLOCK_SPEED="1")
    assert table.wait() == 0
    assert "bottleneck: actors" in table.log
    assert "slow " in table.log

    children = player.children(recursive=True)
    teacher.kill()
    assert player.wait() == 1
    assert f"error: no learner at {address}" in player.log
    until(lambda: not living(children), seconds=5)


@pytest.mark.extended
def test_status_names_a_slow_link(learner, actor, run, address):
    learner("--env", toy("Faulty"))
    with relay_to(address, delay=0.2) as relay:
        actor("a", "--connect", relay.address)
        run.rises()
        until(lambda: run.status["bottleneck"] == "network")


def test_status_names_a_narrow_lag_window(learner, run, address):
    """A puppet plays, because a real actor would report how busy other tests keep this machine."""
    learner("--env", toy("Counter"), "--fleet.target-lag", 1)
    run.next_report()
    puppet = Puppet(address, actors=4)
    puppet.expect(messages.Welcome)
    began = time.monotonic()

    def beat_and_check():
        """One of four actors plays, and never ends its unroll. The others have nothing to do."""
        idle = time.monotonic() - began
        waits = (0.0, idle, idle, idle)
        pulses = [messages.Pulse(ready=True, steps=time.monotonic_ns(), waited=waited) for waited in waits]
        puppet.link.send(messages.Heartbeat(actors=pulses, load=0.2))
        return run.status["bottleneck"] == "lag window"

    until(beat_and_check)
    assert "--fleet.target-lag above 1" in run.status["advice"]
    puppet.link.close()


@pytest.mark.extended
def test_an_actor_whose_weights_take_longer_than_the_timeout_still_gets_to_play(learner, actor, run, address):
    learner(*LIGHT, "--fleet.timeout", 2)
    actor("near")
    run.rises()
    with relay_to(address, mbits=0.08) as relay:  # Each version of the weights takes 3.7 s.
        far = actor("far", "--connect", relay.address)
        run.hears_from("far")
        assert far.log.count("joined") == 1
