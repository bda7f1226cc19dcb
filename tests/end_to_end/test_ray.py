"""`impala train --ray`, on a real cluster of several nodes."""

import contextlib
import itertools
import re
import shutil
import signal
from pathlib import Path

import pytest
from ray_nodes import HEAD, Nodes, can_isolate

from impala.wire.keys import TOKEN_VARIABLE
from tests.end_to_end.harness import FEW, PATIENCE, SHORT, living, need, until
from tests.end_to_end.test_sweep import trials

pytestmark = [
    pytest.mark.ray,
    pytest.mark.xdist_group("ray"),  # One at a time, for `auto` would find another test's cluster by its processes.
]
ACTOR = "impala.actor.worker"
MINE = {
    "my_env.py": "import gymnasium, helper\ndef make(): return helper.Slow(gymnasium.make('CartPole-v1'))",
    "helper.py": "import gymnasium, time\nclass Slow(gymnasium.ActionWrapper):\n"
    "    def action(self, action): return time.sleep(0.01) or action",
    "my_nets/torso.py": "import pathlib, torch\nWIDTH = int(pathlib.Path(__file__).with_name('width').read_text())\n"
    "def make(shape): return torch.nn.Linear(shape[0], WIDTH)",
    "my_nets/width": "8",
}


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


def test_actors_follow_the_clusters_nodes_and_leave_nothing_behind(cluster, run, log, tmp_path):
    for name, text in MINE.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    head, doomed = cluster.add(cpus=0), cluster.add(cpus=1)
    flags = "--env", "my_env:make", "--model.torso", "my_nets.torso:make", "--frames", "1B", "--run", run.path
    large = cluster.add(cpus=8)
    command = cluster.start("-m", "impala", "train", "--ray", HEAD, "--actors", 2, *flags, *FEW, log=log, cwd=tmp_path)

    def playing():
        return [actor["name"] for actor in run.status["actors"] if actor["state"] in ("acting", "waiting")]

    until(lambda: len(playing()) == 2)
    assert [len(cluster.processes(node, ACTOR)) for node in (head, doomed, large)] == [0, 1, 1]
    assert not run.status["refused"]

    cluster.kill(doomed)
    until(lambda: len(cluster.processes(large, ACTOR)) == 2)
    assert cluster.ask("print(ray.available_resources()['CPU'])") == "6.0"
    cluster.kill(large)
    until(lambda: "free CPUs for only 0 of 2 actors" in log.read_text())
    late = cluster.add(cpus=3)
    until(lambda: len(cluster.processes(late, ACTOR)) == 2)
    run.next_report()
    for name in until(lambda: len(playing()) == 2 and playing()):
        run.hears_from(name)
    (host,) = {actor.parent() for actor in cluster.processes(late, ACTOR)}

    token = host.environ()[TOKEN_VARIABLE].encode()
    files = [path for path in cluster.folder.rglob("*") if path.is_file()]
    assert any(path.name == "my_env.py" for path in files) and any("worker" in path.name for path in files)
    assert [path for path in [*files, log] if token in path.read_bytes()] == []

    started = [*cluster.processes(module=ACTOR), host, *command.children(recursive=True)]
    command.send_signal(signal.SIGINT)
    assert command.wait(25) == 130 and run.summary["status"] == "interrupted" and "Traceback" not in log.read_text()
    until(lambda: not living(started), seconds=30)
    until(lambda: cluster.ask("print(ray.available_resources().get('CPU'))") == "3.0")


def test_learners_trials_and_a_population_run_on_the_clusters_nodes(cluster, run, log, tmp_path):
    head, other = cluster.add(cpus=0), cluster.add(cpus=2)
    flags = "--ray", HEAD, "--env", "CartPole-v1", *SHORT

    def impala(*arguments):
        return cluster.start("-m", "impala", *arguments, *flags, log=log, cwd=tmp_path)

    command = impala("train", "--learners", 2, "--actors", 2, "--frames", "1B", "--run", run.path)
    until(lambda: len({episode["actor"].endswith(".1") for episode in run.episodes}) == 2)
    assert [len(cluster.processes(node, "impala.distributed.worker")) for node in (head, other)] == [0, 1]
    command.send_signal(signal.SIGINT)
    assert command.wait(60) == 130

    assert impala("sweep", "--vary", "optim.lr=1e-3", "--frames", 1000, "--run", "grid").wait(PATIENCE) == 0
    assert [trial["status"] for trial in trials(tmp_path / "grid")] == ["finished"]
    assert (tmp_path / "grid/trials/000/summary.json").exists()

    population = "--vary", "optim.lr=1e-9,1e-3", "--method", "pbt", "--frames", 2500, "--run", "pbt"
    command = impala("sweep", *population)
    until(lambda: any(len(trial["lineage"] or ()) > 1 for trial in trials(tmp_path / "pbt")))
    command.send_signal(signal.SIGINT)
    assert command.wait(60) == 130 and impala("sweep", *population).wait(PATIENCE) == 0
    lineages = {trial["run"]: trial["lineage"] for trial in trials(tmp_path / "pbt")}
    copies = [
        pair for line in lineages.values() for pair in itertools.pairwise(line) if pair[0]["run"] != pair[1]["run"]
    ]
    assert copies and all(line[-1]["run"] == run and line[-1]["frames"] >= 2500 for run, line in lineages.items())
    assert all(parent["settings"] != child["settings"] for parent, child in copies)
    assert any("is from outside this run" in Path(f"{run}.log").read_text() for run in lineages)


def test_a_private_cluster_trains_and_ends_with_a_killed_command(cluster, run, log, tmp_path):
    flags = "--ray", "local", "--actors", 1, "--env", "CartPole-v1", "--frames", "1B", "--run", run.path
    command = cluster.start("-m", "impala", "train", *flags, log=log, cwd=tmp_path)
    until(lambda: run.status["frames"])
    started = command.children(recursive=True)
    assert "raylet" in {process.name() for process in started}
    tables = "".join(path.read_text() for path in Path(f"/proc/{command.pid}/net").glob("tcp*"))
    listening = re.findall(r"(\w{8}):\w{4} 0+:0000 0A", tables)
    assert set(listening) == {"0100007F"}  # 127.0.0.1
    command.kill()
    until(lambda: not living(started), seconds=60)


def test_auto_with_no_cluster_running_is_a_mistake(cluster, log, tmp_path):
    command = cluster.start("-m", "impala", "train", "--ray", "auto", "--env", "CartPole-v1", log=log, cwd=tmp_path)
    assert command.wait(PATIENCE) == 2 and "cannot use the Ray cluster 'auto'" in log.read_text()
    assert not list(tmp_path.glob("runs/*"))
