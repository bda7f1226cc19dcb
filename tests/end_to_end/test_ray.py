"""`--ray`, on real clusters of several nodes, each in a network namespace of its own."""

import contextlib
import itertools
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest
from lib.ray_nodes import HEAD, Nodes, can_isolate

from impala.system.processes import TOKEN_VARIABLE
from tests.end_to_end.harness import FEW, living, need, until
from tests.sweep.formula import stored_trials

SLOW = 180  # Seconds, for a whole command to start, train and end.

pytestmark = [
    pytest.mark.extended,
    pytest.mark.ray,
    # One at a time, because `--ray auto` would find another test's cluster by its processes.
    pytest.mark.xdist_group("ray"),
]

ACTOR = "impala.actor.worker"
RANK = "impala.distributed.worker"
SECRET = "a-secret-of-the-env"
# The env spells the secret backwards, because this code travels through Ray.
MY_ENV = f"""
import gymnasium, helper

def make(api_key):
    assert api_key[::-1] == {SECRET[::-1]!r}
    return helper.Slow(gymnasium.make("CartPole-v1"))
"""
HELPER = """
import time, gymnasium

class Slow(gymnasium.ActionWrapper):
    def action(self, action):
        time.sleep(0.01)
        return action
"""
MY_TORSO = """
import pathlib, torch

def make(shape):
    width = int(pathlib.Path(__file__).with_name("width").read_text())
    return torch.nn.Linear(shape[0], width)
"""
MY_FILES = {"my_env.py": MY_ENV, "helper.py": HELPER, "my_nets/torso.py": MY_TORSO, "my_nets/width": "8"}
MY_SETTINGS = ["--env", "my_env:make", "--env-arg", f"api_key={SECRET}", "--model.torso", "my_nets.torso:make", *FEW]


@pytest.fixture
def cluster():
    need(shutil.which("ip"), "iproute2")
    if not can_isolate():
        pytest.skip("no network namespace can be made here, so Ray is not checked")
    with contextlib.closing(Nodes()) as nodes:
        yield nodes


@pytest.fixture
def log(tmp_path):
    yield tmp_path / "log"
    print((tmp_path / "log").read_text()[-4000:])


@pytest.fixture
def impala(cluster, log, tmp_path):
    """Start a command in the cluster's namespace, from a folder of code that the nodes lack."""
    for name, text in MY_FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return lambda *arguments: cluster.start("-m", "impala", *arguments, log=log, cwd=tmp_path)


def assert_nowhere(text, cluster, log, command):
    """Look in Ray's files, which are what its dashboard shows, and in the arguments of whatever the command started."""
    files = [path for path in cluster.folder.rglob("*") if path.is_file()]
    assert any(path.name == "my_env.py" for path in files)
    assert any("worker" in path.name for path in files)
    assert [path for path in [*files, log] if text.encode() in path.read_bytes()] == []
    for process in cluster.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            assert process.pid == command.pid or text not in " ".join(process.cmdline())


def test_actors_follow_the_clusters_nodes_and_leave_nothing_behind(cluster, impala, run, log):
    head = cluster.add(cpus=0)
    doomed = cluster.add(cpus=1)
    large = cluster.add(cpus=8)
    command = impala("train", "--ray", HEAD, "--actors", 2, *MY_SETTINGS, "--frames", "1B", "--run", run.path)

    def two_playing():
        names = [actor["name"] for actor in run.status["actors"] if actor["state"] in ("acting", "waiting")]
        return names if len(names) == 2 else None

    until(two_playing)
    assert [len(cluster.processes(node, ACTOR)) for node in (head, doomed, large)] == [0, 1, 1]
    assert not run.status["refused"]

    cluster.kill(doomed)
    until(lambda: len(cluster.processes(large, ACTOR)) == 2)
    cluster.kill(large)
    until(lambda: "free CPUs for only 0 of 2 actors" in log.read_text())
    late = cluster.add(cpus=3)
    until(lambda: len(cluster.processes(late, ACTOR)) == 2)
    run.next_report()
    for name in until(two_playing):
        run.hears_from(name)
    assert cluster.ask("print(ray.available_resources()['CPU'])") == "1.0"

    (host,) = {actor.parent() for actor in cluster.processes(late, ACTOR)}
    assert_nowhere(host.environ()[TOKEN_VARIABLE], cluster, log, command)

    started = [*cluster.processes(module=ACTOR), host, *command.children(recursive=True)]
    command.send_signal(signal.SIGINT)
    assert command.wait(25) == 130
    assert run.summary["status"] == "interrupted"
    assert "Traceback" not in log.read_text()
    until(lambda: not living(started), seconds=30)
    until(lambda: cluster.ask("print(ray.available_resources().get('CPU'))") == "3.0")


def test_learners_and_a_population_run_on_the_clusters_nodes_and_ray_learns_no_secret(
    cluster, impala, run, log, tmp_path
):
    head = cluster.add(cpus=0)
    other = cluster.add(cpus=2)
    ranks = ["--learners", 2, "--private-network", "--actors", 2]
    command = impala("train", "--ray", HEAD, *ranks, *MY_SETTINGS, "--frames", "1B", "--run", run.path)

    until(lambda: {episode["actor"].endswith(".1") for episode in run.episodes} == {False, True})
    assert [len(cluster.processes(node, RANK)) for node in (head, other)] == [0, 1]
    assert_nowhere(SECRET, cluster, log, command)
    command.send_signal(signal.SIGINT)
    assert command.wait(60) == 130

    population = ["--vary", "optim.lr=1e-9,1e-3", "--method", "pbt", "--frames", 600]
    sweep = impala("sweep", "--ray", HEAD, *MY_SETTINGS, *population, "--run", "pbt")
    assert sweep.wait(SLOW) == 0
    assert_nowhere(SECRET, cluster, log, sweep)
    trials = stored_trials(tmp_path / "pbt")
    assert [trial["status"] for trial in trials] == ["finished", "finished"]
    assert all(Path(trial["run"], "summary.json").exists() for trial in trials)
    generations = [pair for trial in trials for pair in itertools.pairwise(trial["lineage"])]
    assert any(parent["run"] != child["run"] for parent, child in generations)


def test_auto_needs_a_running_cluster_and_a_private_one_ends_with_a_killed_command(impala, run, log, tmp_path):
    command = impala("train", "--ray", "auto", "--env", "CartPole-v1")
    assert command.wait(SLOW) == 2
    assert "cannot use the Ray cluster 'auto'" in log.read_text()
    assert not list(tmp_path.glob("runs/*"))

    command = impala("train", "--ray", "local", "--actors", 1, *MY_SETTINGS, "--frames", "1B", "--run", run.path)
    until(lambda: run.status["frames"])
    started = command.children(recursive=True)
    assert "raylet" in {process.name() for process in started}
    tables = "".join(path.read_text() for path in Path(f"/proc/{command.pid}/net").glob("tcp*"))
    listening = re.findall(r"(\w{8}):\w{4} 0+:0000 0A", tables)
    assert set(listening) == {"0100007F"}  # The kernel's spelling of 127.0.0.1.
    command.kill()
    until(lambda: not living(started), seconds=60)
