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
from tests.end_to_end.harness import ROOT, Run, free_port, need, until

SLOW = 180  # Seconds, for a whole command to start, train and end.

pytestmark = [pytest.mark.extended, pytest.mark.docker, pytest.mark.xdist_group("docker")]

OWNER = 4321 if os.getuid() == 0 else os.getuid()  # Neither root nor the image's user, where that is possible.
FLAGS = "--fleet.unroll 32 --optim.passes 2 --fleet.envs 2 --fleet.batch 2 --fleet.timeout 4 --checkpoint-every 2"
# An env that mostly sleeps, which leaves the cores to the containers that are starting.
NAPPING = """
import time, gymnasium

class Napping(gymnasium.ActionWrapper):
    def action(self, action):
        time.sleep(0.01)
        return action

def make():
    return Napping(gymnasium.make("CartPole-v1"))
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
    """A copy of the checkout. Calling it runs Compose there."""

    def __init__(self, folder):
        self.folder = folder
        self.compose = find_compose()
        self.name = f"impala-test-{os.getpid()}"
        self.port = free_port()
        self.run = Run(folder / "runs/my run")
        self._copy_checkout()
        base_image, volumes = self._prepare_base_image()
        self.variables = {"IMPALA_BASE_IMAGE": base_image, "IMPALA_IMAGE": self.name}
        self._write_overrides([f"{folder / 'code'}:/code:ro", *volumes])

    def __call__(self, *arguments, suffix="", **variables):
        env = os.environ | self.variables | variables
        return output(*self.compose, "-p", self.name + suffix, *arguments, cwd=self.folder, env=env)

    def containers(self, service):
        return self("ps", "--all", "--quiet", service).split()

    def playing(self):
        return {actor["name"] for actor in self.run.status["actors"] if actor["state"] in ("acting", "waiting")}

    def charted_scores(self):
        """Return the names of the actors' score charts for which TensorBoard serves some points."""
        url = f"http://127.0.0.1:{self.port}/data/plugin/scalars"
        try:
            tags = read_json(f"{url}/tags").get("my run/tensorboard", {})
            scores = [tag for tag in tags if tag.startswith("actors/") and tag.endswith("/score")]
            return {tag for tag in scores if read_json(f"{url}/scalars?run=my+run/tensorboard&tag={tag}")}
        except OSError:
            return set()

    def _copy_checkout(self):
        for name in ("impala", "docker"):
            shutil.copytree(ROOT / name, self.folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.whl"))
        package = ("constraints.txt", "hatch_build.py", "LICENSE", "pyproject.toml", "README.md")
        for name in (".dockerignore", "compose.yaml", *package):
            shutil.copy(ROOT / name, self.folder)
        (self.folder / "runs").mkdir()
        os.chown(self.folder / "runs", OWNER, -1)
        (self.folder / "code").mkdir()
        (self.folder / "code/napping.py").write_text(NAPPING)

    def _prepare_base_image(self):
        """Return its name, and the volumes that a container of it needs."""
        given = os.environ.get("IMPALA_TEST_BASE_IMAGE")
        if given:
            return given, []
        need(shutil.which("mmdebstrap"), "mmdebstrap (or set IMPALA_TEST_BASE_IMAGE)")
        if os.getuid() != 0 or local_image.PYTHON not in local_image.SUITES:
            pytest.skip("no base image can be made by this user for this Python; set IMPALA_TEST_BASE_IMAGE")
        with ThreadPoolExecutor() as threads:
            wheels = threads.submit(local_image.fill_wheelhouse, self.folder / "docker/wheelhouse")
            image = local_image.base_image(mounted=True)
            wheels.result()
        return image, local_image.mounts()

    def _write_overrides(self, volumes):
        added = {"volumes": volumes, "environment": ["IMPALA_TEST_CLOCK_SPEED"]}
        (self.folder / "compose.override.yaml").write_text(json.dumps({"services": {"learner": added, "actor": added}}))
        (self.folder / "quota.yaml").write_text(json.dumps({"services": {"actors": added | {"cpus": 1}}}))
        settings = {"ENV": "napping:make", "RUN": "my run", "ACTORS": 1, "FLAGS": FLAGS, "TENSORBOARD_PORT": self.port}
        text = "".join(f"IMPALA_{key}={value}\r\n" for key, value in settings.items())
        (self.folder / ".env").write_bytes(text.encode("utf-8-sig"))  # As Notepad saves it.


def read_json(url):
    with urllib.request.urlopen(url, timeout=5) as reply:
        return json.load(reply)


def kill_command(container):
    """Kill the command inside. `docker kill` would count as a deliberate stop, after which nothing restarts."""
    restarts = inspect(container)["RestartCount"]
    subprocess.run(["docker", "exec", container, "sh", "-c", "kill -s KILL -- -1"], capture_output=True)
    until(lambda: inspect(container)["RestartCount"] > restarts)


def commands_of_root(container):
    rows = output("docker", "top", container, "-o", "pid,uid,args").splitlines()
    processes = [row.split(maxsplit=2) for row in rows]
    return [command for _, user, command in processes if user == "0" and "docker-init" not in command]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    if not shutil.which("docker") or subprocess.run(["docker", "info"], capture_output=True).returncode:
        pytest.skip("there is no Docker engine")
    project = Project(tmp_path_factory.mktemp("compose"))
    yield project
    print(project("logs", "--tail", "60"))
    project("down", "--volumes", "--timeout", "1")
    subprocess.run(["docker", "image", "rm", "--no-prune", project.name], capture_output=True)


def start_and_scale_up(project):
    project("up", "--detach")
    project.run.hears_from("actor")
    (learner,) = project.containers("learner")
    project("up", "--detach", "--scale", "actor=2")
    project.run.hears_from("actor-2")
    assert project.containers("learner") == [learner]
    until(lambda: project.charted_scores() == {"actors/actor/score", "actors/actor-2/score"})
    assert "napping:make" in (project.run.path / "config.toml").read_text()


def check_ports_and_users(project):
    (learner,) = project.containers("learner")
    (tensorboard,) = project.containers("tensorboard")
    assert not inspect(learner)["HostConfig"]["PortBindings"]
    bindings = inspect(tensorboard)["HostConfig"]["PortBindings"]["6006/tcp"]
    assert [binding["HostIp"] for binding in bindings] == ["127.0.0.1"]
    for container in (learner, tensorboard, project.containers("actor")[0]):
        assert commands_of_root(container) == []


def kill_an_actor_and_the_learner(project):
    run = project.run
    actors = project.containers("actor")
    kill_command(actors[0])
    until(lambda: any(actor["restarts"] for actor in run.status["actors"]) and len(project.playing()) == 2)
    run.rises()
    assert len(run.status["actors"]) == 2

    started = [inspect(actor)["State"]["StartedAt"] for actor in actors]
    kill_command(project.containers("learner")[0])
    until(lambda: "resuming" in project("logs", "learner"))
    run.rises()
    until(lambda: len(project.playing()) == 2)
    assert [inspect(actor)["State"]["StartedAt"] for actor in actors] == started


def cut_an_actor_off(project):
    run = project.run
    network = f"{project.name}_default"
    container = project.containers("actor")[1]
    output("docker", "network", "disconnect", network, container)
    until(lambda: len(project.playing()) == 1)
    (cut_off,) = {actor["name"] for actor in run.status["actors"]} - project.playing()
    run.rises()
    output("docker", "network", "connect", network, container)
    run.hears_from(cut_off)


def stop_and_finish_with_two_learners(project):
    run = project.run
    project("down")
    stopped = run.summary
    assert stopped["status"] == "interrupted"
    assert {path.stat().st_uid for path in run.path.rglob("*")} == {OWNER}

    flags = f"--frames {stopped['frames'] + 1500} --learners 2"
    project("up", "--detach", "learner", "actor", IMPALA_ACTORS="2", IMPALA_FLAGS=flags)
    containers = project.containers("learner") + project.containers("actor")
    assert output("docker", "wait", *containers, timeout=SLOW).split() == ["0"] * 3
    assert run.summary["status"] == "finished"
    assert run.summary["seconds"] > stopped["seconds"]
    assert {actor["name"] for actor in run.status["actors"]} == {"actor", "actor.1"}
    for details in map(inspect, containers):
        assert (details["State"]["Status"], details["RestartCount"]) == ("exited", 0)
    project("down", "--timeout", "1")


def test_a_fleet_under_compose_survives_its_faults_resumes_and_finishes(project):
    start_and_scale_up(project)
    check_ports_and_users(project)
    kill_an_actor_and_the_learner(project)
    cut_an_actor_off(project)
    stop_and_finish_with_two_learners(project)


def test_the_actors_file_joins_a_published_learner_and_respects_a_cpu_quota(project):
    run = Run(project.folder / "runs/published")
    # The port is published on the engine's own bridge, where containers can reach it and other machines cannot.
    bridge = json.loads(output("docker", "network", "inspect", "bridge"))[0]["IPAM"]["Config"][0]
    gateway = bridge.get("Gateway") or bridge["Subnet"].replace(".0/16", ".1")
    address = f"{gateway}:{free_port()}"
    files = ["-f", "compose.yaml", "-f", "compose.override.yaml", "-f", "docker/compose.publish.yaml"]
    flags = "--atari.max-game-frames 400 --fleet.envs 2 --fleet.batch 2"
    settings = {"IMPALA_RUN": "published", "IMPALA_ENV": "Breakout", "IMPALA_FLAGS": flags}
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


def test_the_gpu_override_gives_every_gpu_and_room_for_nccl_to_the_learner_alone(project):
    merged = project("-f", "compose.yaml", "-f", "docker/compose.gpu.yaml", "config", "--format", "json")
    services = json.loads(merged)["services"]
    assert [name for name, service in services.items() if "nvidia" in json.dumps(service)] == ["learner"]

    learner = services["learner"]
    (gpus,) = learner["deploy"]["resources"]["reservations"]["devices"]
    assert gpus["count"] == -1  # This is how Compose spells `all`.
    assert int(learner["shm_size"]) >= 2**30
    assert learner["build"]["args"]["TORCH_INDEX"] == ""

    plain = json.loads(project("config", "--format", "json"))["services"]["learner"]["command"]
    command = learner["command"]
    at = command.index("--device")
    assert command[at + 1] == "cuda"
    assert command[:at] + command[at + 2 :] == plain


def test_prometheus_is_off_by_default_and_listens_on_loopback(project):
    assert "prometheus" not in project("config", "--services").split()
    services = json.loads(project("--profile", "prometheus", "config", "--format", "json"))["services"]
    assert [port["host_ip"] for port in services["prometheus"]["ports"]] == ["127.0.0.1"]
    command = services["learner"]["command"]
    _, port = command[command.index("--prometheus") + 1].split(":")
    assert f"[learner:{port}]" in (ROOT / "docker/prometheus.yaml").read_text()
