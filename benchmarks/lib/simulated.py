"""Measures a real learner whose actors are simulated: they send recorded unrolls, and so are never the limit."""

import contextlib
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgpack
import psutil
import torch

from impala.actor.factory import ActorParts, make_actor
from impala.build.resolve import Plan, resolve
from impala.config.defaults import merge
from impala.launch.session import MonitoredFeed, Request, Session
from impala.learner.data.buffer import Batch
from impala.learner.interface import LearnerState, Weights
from impala.learner.learner import LocalLearner, make_learner
from impala.learner.metric_sums import MetricSums, StepMetrics
from impala.stats import FleetStatus, Progress, Row, Status
from impala.system import machine
from impala.system.processes import TOKEN_VARIABLE, StopSignals
from impala.wire.address import Address
from impala.wire.keys import new_token
from impala.wire.messages import MAX_ACTORS
from lib.common import BENCHMARKS, first_after_each_update, frame_rate, python, read_lines
from lib.processes import kill_tree
from lib.tape import DELIVERIES, taped_actor

_RECORDED_DELIVERIES = 4
_DESCRIPTORS = 2 * MAX_ACTORS + 256  # Each host has two connections.


class Swarm(NamedTuple):
    hosts: int = 2
    actors: int = 8  # For each host.
    unroll_seconds: float = 0.0

    def command(self, address: object, recording: Path) -> list[str]:
        return python(
            BENCHMARKS / "lib/fake_actors.py",
            f"--connect={address}",
            f"--recording={recording}",
            f"--hosts={self.hosts}",
            f"--actors={self.actors}",
            f"--unroll-seconds={self.unroll_seconds}",
        )


class Usage(NamedTuple):
    """What the learner's process used after the warm-up."""

    cores: float
    memory: int  # The peak.
    descriptors: int


class Measured(NamedTuple):
    lines: list[dict]  # Of metrics.jsonl, after the warm-up.
    status: Status
    usage: Usage
    turns: Counter  # For each actor, the batches that it had a part in.

    @property
    def rate(self) -> float:
        return frame_rate(self.lines[0], self.lines[-1])

    def mean(self, key: str) -> float:
        return statistics.fmean(line[key] for line in self.lines if key in line)


class SleepingLearner:
    """A `Learner` that does not train, but sleeps for as long as a device of `pace` frames a second would work."""

    def __init__(self, learner: LocalLearner, pace: float) -> None:
        self._learner = learner
        self._pace = pace

    def update(self, batch: Batch, progress: Progress, should_stop: Callable[[], bool] | None = None) -> MetricSums:
        time.sleep(frames_in(batch, self._learner) / self._pace)
        return placeholder_metrics()

    def weights(self) -> Weights:
        return self._learner.weights()

    def state(self) -> LearnerState:
        return self._learner.state()

    def restore(self, state: LearnerState) -> None:
        self._learner.restore(state)


class CountingFeed:
    """A `Feed` that counts the turns of each actor."""

    def __init__(self, feed: MonitoredFeed) -> None:
        self.turns: Counter[str] = Counter()
        self._feed = feed

    def take(self) -> Batch | None:
        batch = self._feed.take()
        if batch is not None:
            self.turns.update(part.actor for part in batch.stats)
        return batch

    def publish(self, weights: Weights) -> None:
        self._feed.publish(weights)

    def status(self) -> FleetStatus:
        return self._feed.status()


def placeholder_metrics() -> MetricSums:
    """Return one step with a gradient of zero, because a run logs no row until it has had metrics."""
    return MetricSums.of_step(StepMetrics(names=(), values=torch.zeros(1)), lr=0.0)


def frames_in(batch: Batch, learner: LocalLearner) -> int:
    return batch.buffer.steps * len(batch.slots) * learner.agent.spec.frame_skip


@contextlib.contextmanager
def recorded_unrolls(request: Request, tape: Path | None = None) -> Iterator[Path]:
    """Yield a file of unrolls, as they would travel. They are played on new envs, unless there is a tape."""
    plan = resolve(request.settings, "cpu")
    if tape is None:
        unrolls = _record(plan, make_actor(plan.config, plan.spec, seed=1), _RECORDED_DELIVERIES)
    else:
        unrolls = _record(plan, taped_actor(plan, tape), DELIVERIES)
    with tempfile.TemporaryDirectory() as folder:
        recording = Path(folder, "unrolls")
        recording.write_bytes(unrolls)
        yield recording


def measure(
    request: Request, recording: Path, swarm: Swarm, seconds: float, warm_up: float, pace: float | None = None
) -> Measured:
    """Train for `warm_up` and then `seconds`, or longer if that is too few updates to give a rate.

    With a `pace`, a `SleepingLearner` stands in for the update.
    """
    rows = []

    def needs_more(row: Row) -> bool:
        rows.append(row)
        return row["seconds"] < warm_up + seconds or len(_steady(rows, warm_up)) < 2

    # The rate is tiny, because the same few unrolls would soon be overfitted.
    settings = merge(request.settings, {"frames": "1000B", "optim": {"lr": 1e-7}})
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as watcher:
        folder = request.run or Path(scratch)
        usage = watcher.submit(_watch_usage, warm_up, seconds)
        request = Request(settings, folder, request.device, time.monotonic(), callback=needs_more)
        turns = _train(request, recording, swarm, pace)
        lines = _steady(read_lines(folder / "metrics.jsonl"), warm_up)
        status = Status.model_validate_json((folder / "status.json").read_bytes())
    return Measured(lines, status, usage.result(), turns)


def _steady(lines: list[dict], warm_up: float) -> list[dict]:
    return [line for line in first_after_each_update(lines) if line["seconds"] >= warm_up]


def _record(plan: Plan, parts: ActorParts, deliveries: int) -> bytes:
    """Play with the weights that a learner starts with, because it checks its first batch against those."""
    weights = make_learner(plan.config, plan.spec, plan.device).weights()
    with contextlib.closing(parts):
        parts.load_weights(parts.weights_codec.encode(weights.tensors))
        payloads = []
        for _ in range(deliveries):
            list(parts.actor.play())
            payloads.append(parts.encode_unroll())
    return msgpack.packb([parts.codec.signature, payloads])


def _train(request: Request, recording: Path, swarm: Swarm, pace: float | None) -> Counter:
    machine.allow_descriptors(_DESCRIPTORS)
    token = new_token()
    with contextlib.ExitStack() as stack:
        session = Session(request, stack)
        server = session.listen(Address("127.0.0.1", 0), token)
        fleet = session.fleet_feed(server)
        stack.callback(fleet.close, run_is_over=False)
        actors = psutil.Popen(swarm.command(server.address, recording), env=os.environ | {TOKEN_VARIABLE: token})
        stack.callback(kill_tree, actors)

        learner = session.learner if pace is None else SleepingLearner(session.learner, pace)
        feed = CountingFeed(fleet)
        session.train(learner, feed, stack.enter_context(StopSignals()))
    return feed.turns


def _watch_usage(warm_up: float, seconds: float) -> Usage:
    time.sleep(warm_up)
    process = psutil.Process()
    began = time.monotonic()
    cpu_before = time.process_time()
    memory = 0
    descriptors = 0
    while time.monotonic() < began + seconds - 1:
        memory = max(memory, process.memory_info().rss)
        descriptors = max(descriptors, process.num_fds())
        time.sleep(0.5)
    cores = (time.process_time() - cpu_before) / (time.monotonic() - began)
    return Usage(cores, memory, descriptors)
