"""How many frames a second a learner takes, when actors are no limit.

    python benchmarks/learner.py                                # each torso, on the GPU if there is one
    python benchmarks/learner.py --preset gpu --torsos none     # receiving and decoding alone

Recorded unrolls arrive over loopback, encrypted, and go through the real socket, intake, store, update and logs;
the weights go back. The torso `none` leaves out the update, and sends the weights of `shallow`. It takes the options
of `impala train`.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import msgpack
import psutil
import torch
from processes import kill_tree

from impala.build.factories import make_actor
from impala.build.resolve import resolve
from impala.cli.run_options import add_run_options, read_request
from impala.config.defaults import merge
from impala.launch.learner import serve
from impala.launch.session import Request
from impala.learner.data.buffer import Batch
from impala.learner.learner import LocalLearner
from impala.stats import Status
from impala.system import machine
from impala.wire.address import Address
from impala.wire.keys import TOKEN_VARIABLE, new_token

RECORDED = 4  # Deliveries.


class Swarm(NamedTuple):
    hosts: int = 2
    actors: int = 8  # For each host.
    seconds: float = 0.0  # For an unroll.


class Usage(NamedTuple):
    """The learner's, after the warm-up."""

    cores: float
    memory: int  # The peak.
    descriptors: int


class Measured(NamedTuple):
    lines: list[dict]  # Of metrics.jsonl, after the warm-up.
    status: Status
    usage: Usage

    @property
    def rate(self) -> float:
        first, last = self.lines[0], self.lines[-1]
        return (last["frames"] - first["frames"]) / (last["seconds"] - first["seconds"])

    def mean(self, key: str) -> float:
        return statistics.fmean(line[key] for line in self.lines if key in line)


def record(request: Request, path: Path) -> None:
    """Play with an untrained agent, and keep the unrolls as they would travel."""
    config, spec, _ = resolve(request.settings, "cpu")
    parts, payloads = make_actor(config, spec, seed=1), []
    for _ in range(RECORDED):
        list(parts.actor.play())
        payloads.append(parts.codec.encode(parts.actor.buffer))
    parts.envs.close()
    path.write_bytes(msgpack.packb([parts.codec.signature, payloads]))


@contextlib.contextmanager
def without_updates(pace: float = math.inf) -> Iterator[None]:
    """Instead of training, sleep for as long as a device of `pace` frames/s would take."""

    def update(trainer: LocalLearner, batch: Batch, *_: float) -> Iterator[None]:
        time.sleep(batch.buffer.steps * len(batch.slots) * trainer.agent.spec.frame_skip / pace)
        return iter(())

    with mock.patch.object(LocalLearner, "update", update):
        yield


def watch_usage(warm_up: float, seconds: float) -> Usage:
    time.sleep(warm_up)
    this, began, used, memory, descriptors = psutil.Process(), time.monotonic(), time.process_time(), 0, 0
    while time.monotonic() < began + seconds - 1:
        memory, descriptors = max(memory, this.memory_info().rss), max(descriptors, this.num_fds())
        time.sleep(0.5)
    return Usage((time.process_time() - used) / (time.monotonic() - began), memory, descriptors)


def measure(request: Request, recording: Path, swarm: Swarm, seconds: float, warm_up: float) -> Measured:
    token, started = new_token(), []

    def start_swarm(address: Address) -> None:
        command = [sys.executable, Path(__file__).with_name("fake_actors.py"), address, recording, *swarm]
        started.append(psutil.Popen(list(map(str, command)), env=os.environ | {TOKEN_VARIABLE: token}))

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as watcher:
        folder, usage = request.run or scratch, watcher.submit(watch_usage, warm_up, seconds)
        # A tiny rate, for the same few unrolls would soon be overfitted.
        settings = merge(request.settings, {"frames": "1000B", "max_time": warm_up + seconds, "optim": {"lr": 1e-7}})
        try:
            serve(
                Request(settings, Path(folder), request.device, time.monotonic()),
                Address("127.0.0.1", 0),
                token,
                start_swarm,
            )
        finally:
            for process in started:
                kill_tree(process)
        lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
        status = Status.model_validate_json(Path(folder, "status.json").read_bytes())
    # The first line at each count of frames is the nearest to the end of an update.
    firsts = list({line["frames"]: line for line in reversed(lines)}.values())[::-1]
    steady = [line for line in firsts if line["frames"] and line["seconds"] >= warm_up]
    if len(steady) < 2:
        raise RuntimeError("too few updates to measure; raise --seconds, or --warm-up if the torso is compiled")
    return Measured(steady, status, usage.result())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torsos", nargs="+", default=["none", "shallow", "nature", "small", "deep"])
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--warm-up", type=float, default=4)
    add_run_options(parser)
    options = parser.parse_args(namespace=argparse.Namespace(began=0.0))
    request = read_request(options)
    device = resolve(request.settings, request.device).device
    print(
        torch.cuda.get_device_name()
        if device.type == "cuda"
        else f"{machine.cpu_name()}, with {machine.learner_threads()} of {machine.cores()} cores for updates"
    )
    print("\n| Torso | Frames/s | The learner waits |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        record(request, recording := Path(folder, "unrolls"))
        for torso in options.torsos:
            model = {} if torso == "none" else {"model": {"torso": torso}}
            with without_updates() if torso == "none" else contextlib.nullcontext():
                asked = request._replace(settings=merge(request.settings, model))
                result = measure(asked, recording, Swarm(), options.seconds, options.warm_up)
            print(f"| {torso} | {result.rate:,.0f} | {result.mean('learner_wait'):.0%} |", flush=True)


if __name__ == "__main__":
    main()
