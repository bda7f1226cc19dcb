"""Starts real commands, and waits for what they do."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from impala.wire import messages
from impala.wire.address import Address
from impala.wire.client import Link
from tests.builders import lines, toy
from tests.end_to_end import forks

ROOT = Path(__file__).parents[2]
TOKEN = "a-token-for-the-tests"
SHORT = ["--fleet.unroll", "32", "--optim.passes", "2"]  # Tests wait for updates, so those come often.
# A run that mostly sleeps, which leaves the cores to the processes that are starting.
FEW = ["--fleet.envs", "2", "--fleet.batch", "2", "--fleet.unroll", "16", "--optim.passes", "1"]
LIGHT = ["--env", toy("Faulty"), "--env-arg", "delay=0.005", *FEW]
PATIENCE = 400  # Seconds, for what must only happen at some time. A busy machine can be four times as slow.


def until(condition, seconds=PATIENCE):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"line {condition.__code__.co_firstlineno} did not hold in {seconds} s"
        time.sleep(0.1)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def living(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_alive(process)]


def need(is_there, program):
    """Skip a test whose program is missing; or fail it, where every program is meant to be installed."""
    if not is_there:
        (pytest.fail if os.environ.get("IMPALA_TEST_NEEDS_PROGRAMS") else pytest.skip)(f"{program} is not installed")


class Command(psutil.Process):
    """A learner is forked, unless it must start `afresh`. Anything else is a new Python."""

    def __init__(self, arguments, log, cwd, env, afresh):
        self.args, self.log_path = list(map(str, arguments)), log
        env = os.environ | {"PYTHONPATH": str(ROOT), "IMPALA_TOKEN": TOKEN} | env
        with log.open("wb") as file:
            if self.args[:2] == ["-m", "impala"] and self.args[2] in ("train", "learner", "sweep") and not afresh:
                started = forks.start(self.args[2:], log, cwd, env)
                self.poll = lambda: started.exitcode
            else:
                started = subprocess.Popen([sys.executable, *self.args], stdout=file, stderr=file, cwd=cwd, env=env)
                self.poll = started.poll
        super().__init__(started.pid)

    def wait(self, timeout=PATIENCE):
        until(lambda: self.poll() is not None, timeout)
        return self.poll()

    @property
    def log(self):
        return self.log_path.read_text()

    def says(self, text):
        return until(lambda: text in self.log)

    def actors(self):
        found = []
        for child in self.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [child] * ("impala.actor.worker" in child.cmdline())
        return found


class Run:
    """A run folder, read while it is written."""

    def __init__(self, path):
        self.path = path

    @property
    def status(self):
        file = self.path / "status.json"
        return json.loads(file.read_text()) if file.exists() else {"frames": 0, "actors": [], "refused": {}}

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    @property
    def metrics(self):
        return lines(self.path / "metrics.jsonl")

    @property
    def episodes(self):
        return lines(self.path / "episodes.jsonl")

    @property
    def checkpoints(self):
        return sorted(self.path.glob("checkpoints/*"))

    def actor(self, name):
        return next((actor for actor in self.status["actors"] if actor["name"] == name), {})

    def next_report(self):
        since = time.time()
        until(lambda: self.status.get("time", 0) > since)
        return self.status

    def rises(self):
        """Wait for frames that were trained on after now."""
        frames = self.next_report()["frames"]
        return until(lambda: self.status["frames"] > frames)

    def hears_from(self, name):
        """Wait for an episode that this actor finished after now."""
        frames = self.next_report()["frames"]
        return until(lambda: any(line["actor"] == name and line["frames"] > frames for line in self.episodes[-2000:]))


class Puppet:
    """A host that speaks the protocol by hand."""

    def __init__(self, address, name="puppet", token=TOKEN, actors=1):
        self.link = Link(Address.parse(address), token)
        self.id = os.urandom(8).hex()
        self.inbox = []
        self.link.send(messages.Hello(host=self.id, name=name, actors=actors))

    def expect(self, kind):
        deadline = time.monotonic() + PATIENCE
        while not (found := [item for item in self.inbox if isinstance(item[0], kind)]):
            assert time.monotonic() < deadline, f"no {kind.__name__} came"
            self.link.wait([], 0.1)
            self.inbox += self.link.receive()
        self.inbox.remove(found[0])
        return found[0]

    def ask_for_work(self):
        self.link.send(messages.Heartbeat(actors=[messages.Pulse(ready=True, steps=0, waited=0.0)], load=0.0))
        return self.expect(messages.Grant)[0]
