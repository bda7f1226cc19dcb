"""A learner in this process, which starts its own actors or waits for others."""

import contextlib
import logging
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from impala.build.device import will_use_gpu
from impala.build.resolve import names_main
from impala.config.schema import Config
from impala.distributed.balancer import Balancer
from impala.distributed.rendezvous import Meeting
from impala.errors import UsageError
from impala.fleet.supervise import kept_running, local_actors
from impala.launch.ray import Cluster
from impala.launch.session import Request, Session, Summary
from impala.metrics.callback import Callback
from impala.system import machine
from impala.system.console import logging_to_stderr
from impala.system.processes import Child, StopSignals
from impala.system.text import user_path
from impala.wire.address import Address
from impala.wire.keys import new_token
from impala.wire.messages import MAX_ACTORS, MAX_ACTORS_A_HOST

log = logging.getLogger(__name__)

_MAX_ACTORS_FOR_A_CPU = 8  # A learner on a CPU can feed on no more.
_DESCRIPTORS = 2 * MAX_ACTORS + 256  # Each host has two connections, and the usual soft limit is only 1,024.


def train(
    config: Config | None = None,
    run: str | os.PathLike[str] | None = None,
    actors: int | Literal["auto"] = "auto",
    serial: bool = False,
    *,
    device: str = "auto",
    callback: Callback | None = None,
) -> Summary:
    """Train, with the learner in this process, and return what the run's summary.json holds.

    `run` is the run folder: a new one under runs/ by default, and resumed if it exists. With `serial`, one actor plays
    in this process too, and a seed repeats exactly. `device` is auto, cpu or cuda.

    `callback` gets each row of metrics.jsonl, in this thread. If it returns False, the run is saved and ends as
    `stopped`. If it raises, the run is saved and the exception reaches the caller.

    Raises ValueError for bad settings, RuntimeError if the run fails, and KeyboardInterrupt on a signal, after saving.
    """
    if not isinstance(config, Config | None):
        raise UsageError(f"config should be an impala.Config, not {type(config).__name__}")
    if callback is not None and not callable(callback):
        raise UsageError(f"callback should be a function that takes a row of metrics, not {type(callback).__name__}")
    settings = config.model_dump(exclude_unset=True) if config else {}
    folder = None if run is None else user_path(run)
    request = Request(settings, folder, str(device), time.monotonic(), callback=callback)
    with logging_to_stderr():
        return train_with_actors(request, actors, serial)


def train_with_actors(
    request: Request,
    actors: int | Literal["auto"],
    serial: bool,
    tensorboard: bool = False,
    cluster: Cluster | None = None,
) -> Summary:
    meeting = Meeting(request.learners, cluster)
    count = 1 if serial else meeting.auto_actors(auto_actors(request.device)) if actors == "auto" else actors
    if type(count) is not int or not 1 <= count <= (MAX_ACTORS if cluster else MAX_ACTORS_A_HOST):
        limits = f"from 1 to {MAX_ACTORS_A_HOST}, or to {MAX_ACTORS} with --ray"
        raise UsageError(f"actors should be 'auto' or {limits}; not {actors!r}")

    with contextlib.ExitStack() as stack:
        stack.enter_context(meeting)
        session = Session(request, stack, count)
        meeting.check(session)
        if not serial and names_main(session.config):
            raise UsageError("actors cannot import from __main__; move that code to a module, or pass serial=True")
        if summary := session.earlier_result():
            return summary
        stop = stack.enter_context(StopSignals())  # Only now: until here there is nothing to save.
        if tensorboard:
            stack.enter_context(_tensorboard(session.folder.tensorboard))
        if serial:
            return session.train(session.serial_feed(), stop)
        token = new_token()  # Its own, so that two runs on a machine cannot take each other's actors.
        if cluster:
            machine.allow_descriptors(_DESCRIPTORS)
            server, balancer, shares = session.listen(cluster.listen, token), Balancer(), [0] * request.learners
            command = cluster.command(server.address.port, count, request.learners, *meeting.for_ray(session))
        else:
            server, balancer = session.listen(Address("127.0.0.1", 0), token), None
            shares = [len(range(rank, count, request.learners)) for rank in range(request.learners)]
            command = local_actors(server.address, shares[0])
        feed = session.fleet_feed(server, balancer if request.learners > 1 else None)
        stack.enter_context(kept_running(command, token, feed))
        stack.callback(feed.close, run_is_over=False)
        stack.callback(meeting.dismiss, run_is_over=False)  # First, for Ray's driver takes its ranks with it.
        listen = server.address._replace(port=0)
        return session.train(meeting.open(session, feed, stop, listen, token, balancer, shares), stop)


def serve(
    request: Request, address: Address, token: str | None, announce: Callable[[Address], None], actors: int = 1
) -> Summary:
    """Run a learner for whichever actors connect, with defaults that suit `actors` of them."""
    machine.allow_descriptors(_DESCRIPTORS)
    with contextlib.ExitStack() as stack:
        meeting = stack.enter_context(Meeting(request.learners))
        session = Session(request, stack, actors)
        meeting.check(session, address)
        server = session.listen(address, token)
        if summary := session.earlier_result(server):
            return summary
        stop = stack.enter_context(StopSignals())
        announce(server.address)
        feed = session.fleet_feed(server, balancer := Balancer() if request.learners > 1 else None)
        try:
            summary = session.train(meeting.open(session, feed, stop, address, token, balancer), stop)
            return summary
        finally:
            meeting.dismiss(is_over := summary is not None and summary["status"] != "interrupted")
            feed.close(run_is_over=is_over)


def auto_actors(device: str) -> int:
    cores = machine.cores()
    if will_use_gpu(device):
        # The learner needs a core to drive the GPU, and one in sixteen to decode and to serve the socket.
        return min(MAX_ACTORS_A_HOST, max(1, cores - 1 - cores // 16))
    # One more than the cores that the learner leaves, for each side waits now and then for the other.
    return min(_MAX_ACTORS_FOR_A_CPU, cores - machine.learner_threads() + 1)


@contextlib.contextmanager
def _tensorboard(logs: Path) -> Iterator[None]:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", 6006))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    logs.mkdir(exist_ok=True)
    arguments = ["tensorboard.main", f"--logdir={logs.absolute()}", "--host=127.0.0.1", f"--port={port}"]
    with contextlib.closing(Child(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)):
        log.info("charts http://127.0.0.1:%d/", port)
        yield
