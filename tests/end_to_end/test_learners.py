"""Several learners, as real processes."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from lib.ray_nodes import can_isolate

from tests.builders import cue
from tests.end_to_end.harness import FEW, LIGHT, PATIENCE, ROOT, living, need, until

WORKER = "impala.distributed.worker"
SECRET = "a-secret-of-the-env"
LOCKED_ENV = f"""
import gymnasium

def make(api_key):
    assert api_key == {SECRET!r}
    return gymnasium.make("CartPole-v1")
"""

# Two machines. Each is a network namespace, and a virtual cable joins them.
MACHINES = """
ip link set lo up
unshare --net sh -c 'until ip link set far up 2>/dev/null; do sleep 0.1; done
    ip link set lo up; ip address add 10.9.0.2/24 dev far; export IMPALA_TOKEN=$FAR_TOKEN; exec "$@"' \\
    - "$0" -m torch.distributed.run --node-rank 1 "$@" &
until [ "$(readlink /proc/$!/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.1; done
ip link add near type veth peer name far netns $! && ip address add 10.9.0.1/24 dev near
ip link set near up
"$0" -m torch.distributed.run --node-rank 0 "$@" && wait $!
"""


def second_rank(command):
    (found,) = command.running(WORKER)
    return found


def addresses_in_use(processes):
    hosts = {link.laddr.ip for process in processes for link in process.net_connections()}
    return {host.removeprefix("::ffff:") for host in hosts}


@pytest.mark.extended
def test_actors_need_one_address_and_a_rank_that_loses_them_or_falls_silent_hangs_nothing(learner, actor, run):
    first = learner(*LIGHT, "--learners", 2, "--fleet.timeout", 3)
    actor("a")
    run.hears_from("a")
    assert "1 of the 2 learners get no unrolls" in run.next_report()["advice"]

    other = actor("b")
    run.hears_from("b.1")
    ranks = [first, second_rank(first)]
    assert addresses_in_use(ranks) == {"127.0.0.1"}

    other.kill()
    until(lambda: not run.actor("b.1")["alive"])
    run.rises()

    second_rank(first).send_signal(signal.SIGSTOP)
    assert first.wait() == 1
    assert re.search("learner.* has been silent for 9 s", first.log)
    assert run.summary["status"] == "failed"
    assert not living(ranks)

    frames = run.summary["frames"]
    alone = learner("--frames", frames + 100)
    assert alone.wait() == 0
    assert "resuming at" in alone.log
    assert run.summary["status"] == "finished"


def test_a_secret_reaches_every_ranks_actors_unseen_and_a_killed_rank_ends_the_run_at_once(train, run, tmp_path):
    (tmp_path / "locked.py").write_text(LOCKED_ENV)
    command = train("--env", "locked:make", "--env-arg", f"api_key={SECRET}", *FEW, "--learners", 2, "--actors", 2)
    run.hears_from("local.1")

    children = command.children(recursive=True)
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert SECRET not in " ".join(child.cmdline())
    assert addresses_in_use([command, second_rank(command)]) == {"127.0.0.1"}

    second_rank(command).kill()
    assert command.wait(25) == 1
    assert "has ended, or cannot be reached" in command.log
    assert "Traceback" not in command.log
    assert run.summary["status"] == "failed"
    assert run.checkpoints
    assert SECRET not in command.log
    until(lambda: not living(children), seconds=15)


def train_on_two_machines(run, near_token, far_token):
    need(shutil.which("ip"), "iproute2")
    if not can_isolate():
        pytest.skip("no network namespace can be made here")
    isolate = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    torchrun = ["--nnodes", 2, "--master-addr", "10.9.0.1", "--master-port", 29500, "-m", "--", "impala"]
    train = ["train", "--learners", 2, "--private-network", "--actors", 2, "--run", run.path]
    settings = ["--env", cue("Masked"), "--stop-at-score", 3.9, "--fleet.unroll", 16]
    command = [*isolate, "sh", "-c", MACHINES, sys.executable, *torchrun, *train, *settings]
    env = os.environ | {"IMPALA_TOKEN": near_token, "FAR_TOKEN": far_token}
    return subprocess.run(
        list(map(str, command)), cwd=ROOT, env=env, capture_output=True, text=True, timeout=2 * PATIENCE
    )


@pytest.mark.extended
def test_ranks_on_two_machines_learn_under_torchrun(run):
    done = train_on_two_machines(run, "a-token-for-the-tests", "a-token-for-the-tests")
    assert done.returncode == 0, done.stderr[-3000:]
    assert run.summary["status"] == "solved"
    assert {actor["name"] for actor in run.status["actors"]} == {"local", "local.1"}


@pytest.mark.extended
def test_a_machine_with_another_token_is_refused_and_rank_0_says_so(run):
    done = train_on_two_machines(run, "a-token-for-the-tests", "another-token-altogether")
    assert done.returncode != 0
    assert "error: another learner cannot start: its token is not the first learner's" in done.stderr
    assert not run.path.exists()
