"""The shipped Compose files, on a real Docker engine."""

import contextlib
import json
import os
import shutil
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.end_to_end import local_image
from tests.end_to_end.harness import PATIENCE, ROOT, Run, free_port, need, until

pytestmark = [pytest.mark.docker, pytest.mark.xdist_group("docker")]

OWNER = 4321 if os.getuid() == 0 else os.getuid()  # Neither root nor the image's user, where that can be had.
FLAGS = "--fleet.unroll 32 --optim.passes 2 --fleet.envs 2 --fleet.batch 2 --fleet.timeout 4 --checkpoint-every 2"
NAPPING = """import time, gymnasium
def make(): return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: time.sleep(0.01) or r)
"""


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout.strip()


def inspect(container):
    return json.loads(output("docker", "inspect", container))[0]


def find_compose():
    for command in (["docker", "compose"], ["docker-compose"]):
        with contextlib.suppress(OSError, AssertionError):
            if not output(*command, "version", "--short").startswith("1."):
                return command
    return need(False, "Compose v2")


class Project:
    """A copy of the checkout, and Compose run in it."""

    def __init__(self, folder):
        self.folder = folder
        self.compose = find_compose()
        self.name = f"impala-test-{os.getpid()}"
        self.port = free_port()
        self.run = Run(folder / "runs/my run")
        for name in ("impala", "docker"):
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.whl"))
        for name in (".dockerignore", "compose.yaml", "constraints.txt", "LICENSE", "pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, folder)
        (folder / "runs").mkdir()
        os.chown(folder / "runs", OWNER, -1)

        (folder / "code").mkdir()
        (folder / "code/napping.py").write_text(NAPPING)  # It leaves the cores to other tests.
        volumes = [f"{folder / 'code'}:/code:ro"]
        if not (base := os.environ.get("IMPALA_TEST_BASE_IMAGE")):
            need(shutil.which("mmdebstrap"), "mmdebstrap (or set IMPALA_TEST_BASE_IMAGE)")
            if os.getuid() or local_image.PYTHON not in local_image.SUITES:
                pytest.skip("no base image can be made by this user for this Python; set IMPALA_TEST_BASE_IMAGE")
            with ThreadPoolExecutor() as beside:
                filled = beside.submit(local_image.fill_wheelhouse, folder / "docker/wheelhouse")
                base, _ = local_image.base_image(mounted=True), filled.result()
            volumes += local_image.mounts()
        added = {"volumes": volumes, "environment": ["IMPALA_TEST_CLOCK_SPEED"]}
        (folder / "compose.override.yaml").write_text(json.dumps({"services": {"learner": added, "actor": added}}))
        (folder / "quota.yaml").write_text(json.dumps({"services": {"actors": added | {"cpus": 1}}}))
        self.variables = {"IMPALA_BASE_IMAGE": base, "IMPALA_IMAGE": self.name}
        settings = {"ENV": "napping:make", "RUN": "my run", "ACTORS": 3, "FLAGS": FLAGS, "TENSORBOARD_PORT": self.port}
        text = "".join(f"IMPALA_{key}={value}\r\n" for key, value in settings.items())
        (folder / ".env").write_bytes(text.encode("utf-8-sig"))  # As Notepad saves it.

    def __call__(self, *arguments, suffix="", **variables):
        env = os.environ | self.variables | variables
        return output(*self.compose, "-p", self.name + suffix, *arguments, cwd=self.folder, env=env)

    def containers(self, service):
        return self("ps", "--all", "--quiet", service).split()

    def living(self):
        return {actor["name"] for actor in self.run.status["actors"] if actor["state"] in ("acting", "waiting")}

    def score_series(self):
        url = f"http://127.0.0.1:{self.port}/data/plugin/scalars"
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/tags", timeout=5) as reply:
            tags = json.load(reply).get("my run/tensorboard", {})
            scores = [tag for tag in tags if tag.startswith("actors/") and tag.endswith("/score")]
            return {
                tag: json.load(urllib.request.urlopen(f"{url}/scalars?run=my+run/tensorboard&tag={tag}"))
                for tag in scores
            }
        return {}


def kill_command(container):
    """Kill the command inside. `docker kill` would count as a deliberate stop, after which nothing restarts."""
    restarts = inspect(container)["RestartCount"]
    subprocess.run(["docker", "exec", container, "sh", "-c", "kill -s KILL -- -1"], capture_output=True)
    until(lambda: inspect(container)["RestartCount"] > restarts)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    if not shutil.which("docker") or subprocess.run(["docker", "info"], capture_output=True).returncode:
        pytest.skip("there is no Docker engine")
    project = Project(tmp_path_factory.mktemp("compose"))
    yield project
    print(project("logs", "--tail", "60"))
    project("down", "--volumes", "--timeout", "1")
    subprocess.run(["docker", "image", "rm", "--no-prune", project.name], capture_output=True)


def test_a_fleet_under_compose_survives_its_faults_resumes_and_finishes(project):
    run = project.run
    project("up", "--detach")
    until(lambda: len(project.living()) == 3)
    run.rises()
    until(lambda: len(project.score_series()) == 3)
    assert all(project.score_series()[f"actors/{name}/score"] for name in ("actor", "actor-2", "actor-3"))
    assert "napping:make" in (run.path / "config.toml").read_text()

    (learner,), (tensorboard,) = project.containers("learner"), project.containers("tensorboard")
    assert not inspect(learner)["HostConfig"]["PortBindings"]
    assert [port["HostIp"] for port in inspect(tensorboard)["HostConfig"]["PortBindings"]["6006/tcp"]] == ["127.0.0.1"]
    for container in (learner, tensorboard, project.containers("actor")[0]):
        processes = [
            line.split(maxsplit=2) for line in output("docker", "top", container, "-o", "pid,uid,args").split("\n")
        ]
        assert [args for _, uid, args in processes if uid == "0" and "docker-init" not in args] == []

    project("up", "--detach", "--scale", "actor=4")
    run.hears_from("actor-4")
    assert project.containers("learner") == [learner]

    actors = project.containers("actor")
    kill_command(actors[0])
    until(lambda: any(actor["restarts"] for actor in run.status["actors"]) and len(project.living()) == 4)
    assert run.rises() and len(run.status["actors"]) == 4

    started = [inspect(actor)["State"]["StartedAt"] for actor in actors]
    kill_command(learner)
    until(lambda: "resuming" in project("logs", "learner"))
    run.rises()
    until(lambda: len(project.living()) == 4)
    assert [inspect(actor)["State"]["StartedAt"] for actor in actors] == started

    network = f"{project.name}_default"
    output("docker", "network", "disconnect", network, actors[1])
    until(lambda: len(project.living()) == 3)
    (cut_off,) = {actor["name"] for actor in run.status["actors"]} - project.living()
    run.rises()
    output("docker", "network", "connect", network, actors[1])
    run.hears_from(cut_off)

    project("down")
    stopped = run.summary
    assert stopped["status"] == "interrupted"
    assert {path.stat().st_uid for path in run.path.rglob("*")} == {OWNER}

    project("up", "--detach", IMPALA_ACTORS="2", IMPALA_FLAGS=f"--frames {stopped['frames'] + 1500} --learners 2")
    containers = project.containers("learner") + project.containers("actor")
    assert output("docker", "wait", *containers, timeout=PATIENCE).split() == ["0"] * 3
    assert run.summary["status"] == "finished" and run.summary["seconds"] > stopped["seconds"]
    assert {"actor", "actor.1"} == {actor["name"] for actor in run.status["actors"]}
    assert [(inspect(c)["State"]["Status"], inspect(c)["RestartCount"]) for c in containers] == [("exited", 0)] * 3
    project("down", "--timeout", "1")


def test_the_actors_file_joins_a_published_learner_and_respects_a_cpu_quota(project):
    run, port = Run(project.folder / "runs/published"), free_port()
    # Published on the engine's own bridge, where containers can reach it and other machines cannot.
    gateway = json.loads(output("docker", "network", "inspect", "bridge"))[0]["IPAM"]["Config"][0]
    address = f"{gateway.get('Gateway') or gateway['Subnet'].replace('.0/16', '.1')}:{port}"
    files = ["-f", "compose.yaml", "-f", "compose.override.yaml", "-f", "docker/compose.publish.yaml"]
    settings = {"IMPALA_RUN": "published", "IMPALA_ENV": "Breakout", "IMPALA_FLAGS": "--atari.max-game-frames 400"}
    project(*files, "up", "--detach", "learner", IMPALA_PUBLISH=address, **settings)
    run.next_report()

    token = project("exec", "-T", "learner", "cat", "/token/token")
    remote = {"suffix": "-remote", "IMPALA_CONNECT": address, "IMPALA_TOKEN": token, "IMPALA_PROCS": "auto"}
    files = ["-f", "docker/compose.actors.yaml", "-f", "quota.yaml"]
    try:
        project(*files, "up", "--detach", **remote)
        run.hears_from("remote")
        assert [actor["name"] for actor in run.next_report()["actors"]] == ["remote"]
    finally:
        print(project(*files, "logs", **remote))
        project(*files, "down", **remote)


def test_the_gpu_override_is_valid_and_reserves_one_for_the_learner_alone(project):
    config = json.loads(project("-f", "compose.yaml", "-f", "docker/compose.gpu.yaml", "config", "--format", "json"))
    assert [name for name, service in config["services"].items() if "nvidia" in json.dumps(service)] == ["learner"]
    assert config["services"]["learner"]["build"]["args"]["TORCH_INDEX"] == ""
    plain = json.loads(project("config", "--format", "json"))["services"]["learner"]["command"]
    command = config["services"]["learner"]["command"]
    at = command.index("--device")
    assert command[at + 1] == "cuda" and command[:at] + command[at + 2 :] == plain
