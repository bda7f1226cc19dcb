"""Several learners, as real processes."""

import re
import shutil
import signal
import subprocess
import sys

import pytest
from ray_nodes import can_isolate

from tests.builders import cue
from tests.end_to_end.harness import LIGHT, PATIENCE, ROOT, living, need, until

FOLLOWER = "impala.distributed.worker"


def follower(command):
    (found,) = [child for child in command.children() if FOLLOWER in child.cmdline()]
    return found


def test_actors_need_one_address_and_a_rank_that_loses_them_or_is_lost_hangs_nothing(learner, actor, run):
    flags = *LIGHT, "--learners", 2, "--fleet.timeout", 3
    first = learner(*flags)
    actor("a")
    run.hears_from("a")
    assert "1 of the 2 learners get no unrolls" in run.next_report()["advice"]
    other = actor("b")
    run.hears_from("b.1")
    started = [first, follower(first)]
    assert {link.laddr.ip for process in started for link in process.net_connections()} == {"127.0.0.1"}
    other.kill()
    until(lambda: not run.actor("b.1")["alive"])
    run.rises()

    follower(first).send_signal(signal.SIGSTOP)
    assert first.wait() == 1 and re.search("learner.* has been silent for 9 s", first.log)
    assert run.summary["status"] == "failed" and not living(started)

    second = learner(*flags)
    second.says("resuming at")
    run.rises()
    follower(second).kill()
    assert second.wait(25) == 1 and "has ended, or cannot be reached" in second.log and "Traceback" not in second.log

    alone = learner("--frames", run.summary["frames"] + 100)
    assert alone.wait() == 0 and run.summary["status"] == "finished"


# Two machines: each a network namespace, joined by a cable.
MACHINES = """
ip link set lo up
unshare --net sh -c 'until ip link set far up 2>/dev/null; do sleep 0.1; done
    ip link set lo up; ip address add 10.9.0.2/24 dev far; exec "$@"' \\
    - "$0" -m torch.distributed.run --node-rank 1 "$@" &
until [ "$(readlink /proc/$!/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.1; done
ip link add near type veth peer name far netns $! && ip address add 10.9.0.1/24 dev near
ip link set near up
"$0" -m torch.distributed.run --node-rank 0 "$@" && wait $!
"""


def test_ranks_on_two_machines_learn_under_torchrun(run, tmp_path):
    need(shutil.which("ip"), "iproute2")
    if not can_isolate():
        pytest.skip("no network namespace can be made here")
    torchrun = "--nnodes", 2, "--master-addr", "10.9.0.1", "--master-port", 29500, "-m", "--", "impala"
    flags = "--learners", 2, "--actors", 2, "--env", cue("Masked"), "--stop-at-score", 3.9, "--fleet.unroll", 16
    command = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc", "sh", "-c"]
    command += [MACHINES, sys.executable, *torchrun, "train", *flags, "--run", run.path]
    done = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0 and run.summary["status"] == "solved", done.stderr[-3000:]
    assert {actor["name"] for actor in run.status["actors"]} == {"local", "local.1"}
