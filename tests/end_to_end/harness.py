"""Starts real commands, and waits for what they do."""

import contextlib
import json
import os
import random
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
from tests import forks
from tests.builders import lines, toy

ROOT = Path(__file__).parents[2]
TOKEN = "a-token-for-the-tests"
SHORT = ["--fleet.unroll", "32", "--optim.passes", "2"]  # Tests wait for updates, so these make them come often.
FEW = ["--fleet.envs", "2", "--fleet.batch", "2", "--fleet.unroll", "16", "--optim.passes", "1"]
# A run that mostly sleeps, which leaves the cores to the processes that are starting.
LIGHT = ["--env", toy("Faulty"), "--env-arg", "delay=0.005", *FEW]
FORKED = ("train", "learner", "actor", "sweep", "eval")
PATIENCE = 120  # Seconds, for what must only happen at some time. A Ray cluster on a busy machine can need a minute.


def until(condition, seconds=PATIENCE):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value:
            return value
        where = f"{Path(condition.__code__.co_filename).name}:{condition.__code__.co_firstlineno}"
        assert time.monotonic() < deadline, f"the condition at {where} did not hold in {seconds} s"
        time.sleep(0.1)


def free_port():
    """Return a port whose neighbour is free too, for a second learner. No outgoing connection takes one so low."""
    for port in random.SystemRandom().sample(range(20_000, 32_000, 2), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            socket.create_server(("127.0.0.1", port + 1)).close()
            return port
    return pytest.fail("there is no free port")


def living(processes):
    return [process for process in processes if _is_alive(process)]


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def need(is_there, program):
    """Skip a test whose program is missing, or fail it where every program is meant to be installed."""
    if is_there:
        return
    if os.environ.get("IMPALA_TEST_NEEDS_PROGRAMS"):
        pytest.fail(f"{program} is not installed")
    pytest.skip(f"{program} is not installed")


class Command(psutil.Process):
    """A Python process that writes to a log. A command that needs torch is forked, unless it must start `afresh`."""

    def __init__(self, arguments, log, cwd, env, afresh):
        self.args = [str(argument) for argument in arguments]
        self.log_path = log
        env = os.environ | {"PYTHONPATH": str(ROOT), "IMPALA_TOKEN": TOKEN} | env
        can_fork = self.args[:2] == ["-m", "impala"] and self.args[2] in FORKED
        with log.open("wb") as file:
            if can_fork and not afresh:
                started = forks.start(self.args[2:], log, cwd, env)
                self.poll = lambda: started.exitcode
            else:
                started = subprocess.Popen([sys.executable, *self.args], stdout=file, stderr=file, cwd=cwd, env=env)
                self.poll = started.poll
        super().__init__(started.pid)

    def wait(self, timeout=PATIENCE):
        """Return the exit code."""
        until(lambda: self.poll() is not None, timeout)
        return self.poll()

    @property
    def log(self):
        return self.log_path.read_text()

    def says(self, text):
        """Wait for the text to be in the log. Fail at once if the command ends without writing it."""
        until(lambda: self.poll() is not None or text in self.log)
        assert text in self.log
        return True

    def actors(self):
        """List the actor processes that it has started, directly or not."""
        return self.running("impala.actor.worker")

    def running(self, module):
        """List the processes that it has started, directly or not, that run this module."""
        found = []
        for child in self.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if module in " ".join(child.cmdline()).split():
                    found.append(child)
        return found


class Run:
    """A run folder, read while it is written."""

    def __init__(self, path):
        self.path = path

    @property
    def status(self):
        file = self.path / "status.json"
        if not file.exists():
            return {"frames": 0, "actors": [], "refused": {}}
        return json.loads(file.read_text())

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
        for actor in self.status["actors"]:
            if actor["name"] == name:
                return actor
        return {}

    def next_report(self):
        """Wait for a status that was written after now, and return it."""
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
    """A host whose every message the test writes itself."""

    def __init__(self, address, name="puppet", token=TOKEN, actors=1):
        self.link = Link(Address.parse(address), token)
        self.id = os.urandom(8).hex()
        self.inbox = []
        self.link.send(messages.Hello(host=self.id, name=name, actors=actors))

    def expect(self, kind):
        """Wait for a message of this class, and return it with its payload."""
        deadline = time.monotonic() + PATIENCE
        while True:
            for index, (message, _) in enumerate(self.inbox):
                if isinstance(message, kind):
                    return self.inbox.pop(index)
            assert time.monotonic() < deadline, f"no {kind.__name__} came"
            self.link.wait([], 0.1)
            self.inbox += self.link.receive()

    def ask_for_work(self):
        """Say that its one actor is ready, and return the grant that follows."""
        pulse = messages.Pulse(ready=True, steps=0, waited=0.0)
        self.link.send(messages.Heartbeat(actors=[pulse], load=0.0))
        grant, _ = self.expect(messages.Grant)
        return grant
