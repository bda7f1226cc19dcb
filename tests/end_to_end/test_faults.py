"""Learners and actors that are slow, paused, killed or cut off."""

import contextlib
import json
import signal
import time

import pytest

from benchmarks.relay import Relay
from impala.checkpoints.format import read_checkpoint
from impala.wire import messages
from tests.builders import charts, toy
from tests.end_to_end.harness import LIGHT, ROOT, Puppet, living, until


def status(python, run):
    command = python("-m", "impala", "status", run.path, "--json")
    assert command.wait() == 0
    return json.loads(command.log)


def test_the_two_scripts_train_together_in_either_order_and_all_exit_0(python, run, address):
    def start_actor():
        return python(ROOT / "actor_main.py", "--connect", address, IMPALA_TOKEN="")

    def start_learner(*flags):
        return python(ROOT / "learner_main.py", "--listen", address, "--run", run.path, *flags, IMPALA_TOKEN="")

    early = start_actor()
    early.says("waiting for a learner")
    learner = start_learner(*LIGHT, "--frames", "1B")
    run.rises()
    late = start_actor()
    until(lambda: len({line["actor"] for line in run.episodes}) == 2)
    learner.terminate()
    assert learner.wait(25) == 143 and living([early, late]) == [early, late]

    learner = start_learner("--frames", run.summary["frames"] + 500)
    assert [command.wait() for command in (learner, early, late)] == [0, 0, 0]

    waiting = start_actor()
    again = start_learner()
    assert (again.wait(), waiting.wait(25)) == (0, 0) and "raise --frames" in again.log


def test_actors_outlive_a_killed_learner_and_take_its_older_weights(learner, actor, run):
    first, player = learner(*LIGHT, "--checkpoint-every", 1), actor("box")
    until(lambda: len(run.checkpoints) >= 3)
    run.rises()
    first.kill()
    first.wait()
    reached = run.metrics[-1]["updates"]
    for path in run.checkpoints[1:]:
        path.unlink()
    resumed = read_checkpoint(run.checkpoints[0]).progress.updates
    assert resumed < reached

    second = learner("--checkpoint-every", 60)
    second.says("resuming")
    run.hears_from("box")

    # The first batches may be played wholly with the restored weights, and so have no lag.
    later = until(lambda: [line for line in run.metrics if line["updates"] > resumed + 3 and "lag" in line])
    assert 0 < later[0]["lag"] <= 2 and player.poll() is None
    assert [line["frames"] for line in run.metrics] == sorted(line["frames"] for line in run.metrics)
    for series in (charts(run.path)["actors/box/score"], charts(run.path, "actors/box")["actor/score"]):
        steps = [step for step, _ in series]
        assert steps == sorted(set(steps))


def test_actors_that_nobody_announced_all_get_to_play_at_once(learner, actor, run):
    learner("--env", toy("Faulty"), "--env-arg", "delay=0.016", "--fleet.envs", 4, "--fleet.batch", 4)
    actor("first")
    run.rises()
    actor("more", "--procs", 4)
    until(lambda: [actor["state"] for actor in run.status["actors"]] == ["acting"] * 5)


def test_an_actor_gives_up_on_a_learner_that_never_returns(learner, actor, run, address):
    teacher = learner(*LIGHT)
    teacher.says("listening")
    player = actor("a", "--patience", "5s")
    run.rises()
    children = player.children(recursive=True)
    teacher.kill()
    assert player.wait(25) == 1 and f"error: no learner at {address}" in player.log
    until(lambda: not living(children), seconds=15)


def test_an_actor_with_unsent_data_stops_on_a_signal(learner, actor, run):
    teacher, players = learner(*LIGHT), [actor("a"), actor("b")]
    run.hears_from("a")
    run.hears_from("b")
    teacher.suspend()
    time.sleep(1)
    for player, number in zip(players, (signal.SIGINT, signal.SIGTERM), strict=True):
        children = player.children(recursive=True)
        player.send_signal(number)
        assert player.wait(25) == 128 + number
        until(lambda children=children: not living(children), seconds=15)


def test_a_slow_then_paused_learner_is_named_and_nothing_piles_up(python, learner, actor, run):
    teacher = learner("--env", toy("Counter"), "--optim.passes", 40, "--fleet.timeout", 4)
    player = actor("a", "--procs", 4)
    until(lambda: len({line["actor"] for line in run.episodes}) == 4)
    until(lambda: run.status["bottleneck"] == "learner")
    processes = [teacher, player, *player.actors()]
    before = [process.memory_info().rss for process in processes]

    run.rises()
    teacher.suspend()
    until(lambda: time.sleep(1) or status(python, run)["state"] == "not responding")
    assert status(python, run)["bottleneck"] == "learner"
    teacher.resume()
    run.rises()

    growth = [process.memory_info().rss - size for process, size in zip(processes, before, strict=True)]
    assert max(growth) < 30e6 and max(line.get("lag", 0) for line in run.metrics) <= 2
    assert [actor["alive"] for actor in status(python, run)["actors"]] == [True] * 4


@pytest.mark.parametrize("paused", ["command", "process"])
def test_a_paused_actor_holds_nobody_up_and_returns_with_the_newest_weights(learner, actor, run, paused):
    learner(*LIGHT, "--fleet.timeout", 2, "--fleet.max-lag", 20)
    sleeper = actor("sleeper")
    actor("other")
    run.hears_from("sleeper")
    target = sleeper if paused == "command" else sleeper.actors()[0]
    target.suspend()
    until(lambda: run.actor("sleeper")["state"] == ("gone" if paused == "command" else "stalled"))
    updates = run.metrics[-1]["updates"]
    until(lambda: run.metrics[-1]["updates"] > updates + 30)

    target.resume()
    run.hears_from("sleeper")
    assert run.next_report() and run.actor("sleeper")["lag"] <= 3
    assert run.status["dropped_unrolls"] <= 2 * 2  # At most the two grants that it held.


def test_training_goes_on_past_envs_that_raise_exit_or_block(learner, actor, run):
    teacher = learner(*LIGHT, "--env-arg", "after=60", "--fleet.restart-timeout", 2)
    for fault in ("raise", "exit", "block"):
        actor(fault, TOY_FAULT=fault)
    for name in ("raise", "exit", "block"):
        until(lambda name=name: run.actor(name).get("restarts"))
    run.rises()
    assert {line["actor"] for line in run.episodes} == {"raise", "exit", "block"}
    for words in ("ZeroDivisionError", 'toy_envs.py", line', "exited with code 3", "made no step for 2 s"):
        assert words in teacher.log


def test_an_env_slower_than_the_timeout_is_waited_for(python, learner, actor, run):
    slow = ["--env-arg", "delay=0.3", "--fleet.envs", 1, "--fleet.batch", 1, "--fleet.timeout", 2.5]
    teacher = learner("--env", toy("Faulty"), *slow)
    actor("slow")
    until(lambda: run.status["frames"])
    assert (run.actor("slow")["alive"], run.actor("slow")["restarts"]) == (True, 0)
    assert teacher.log.count("joined") == 1 and "warning" not in teacher.log
    assert "waiting for unrolls; bottleneck: actors" in teacher.log

    table = python("-m", "impala", "status", run.path, IMPALA_TEST_CLOCK_SPEED="1")
    assert table.wait() == 0 and "bottleneck: actors" in table.log and "slow " in table.log


def test_an_actor_behind_a_forwarded_port_recovers_when_it_goes_silent(learner, actor, run, address):
    learner(*LIGHT, "--fleet.timeout", 2)
    actor("near")
    with contextlib.closing(Relay(int(address.split(":")[1]))) as relay:
        far = actor("far", "--connect", relay.address)
        run.hears_from("far")
        relay.frozen = True
        far.says("it does not answer")
        until(lambda: not run.actor("far")["alive"])
        run.rises()
        relay.frozen = False
        run.hears_from("far")
        assert run.next_report() and run.actor("far")["lag"] <= 3


def test_status_names_a_slow_link(learner, actor, run, address):
    learner("--env", toy("Faulty"))
    with contextlib.closing(Relay(int(address.split(":")[1]), delay=0.2)) as relay:
        actor("a", "--connect", relay.address)
        run.rises()
        until(lambda: run.status["bottleneck"] == "network")


def test_status_names_a_narrow_lag_window(learner, run, address):
    """A puppet plays, for a real actor would report how busy other tests keep this machine."""
    learner("--env", toy("Counter"), "--fleet.target-lag", 1)
    run.next_report()
    puppet, began = Puppet(address, actors=4), time.monotonic()
    puppet.expect(messages.Welcome)

    def beat():
        """One of four actors plays, and never ends its unroll. The others have nothing to do."""
        waits = [0.0, *[time.monotonic() - began] * 3]
        pulses = [messages.Pulse(ready=True, steps=time.monotonic_ns(), waited=waited) for waited in waits]
        puppet.link.send(messages.Heartbeat(actors=pulses, load=0.2))

    until(lambda: beat() or run.status["bottleneck"] == "lag window")
    assert "--fleet.target-lag above 1" in run.status["advice"]
    puppet.link.close()


def test_an_actor_whose_weights_take_longer_than_the_timeout_still_gets_to_play(learner, actor, run, address):
    learner(*LIGHT, "--fleet.timeout", 2)
    actor("near")
    run.rises()
    with contextlib.closing(Relay(int(address.split(":")[1]), mbits=0.08)) as relay:  # 3.7 s for each version.
        far = actor("far", "--connect", relay.address)
        run.hears_from("far")
        assert far.log.count("joined") == 1
