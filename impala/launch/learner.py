"""A learner in this process, which starts its own actors or waits for others."""

import contextlib
import logging
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from impala import machine
from impala.actor.host import CLOSING_SECONDS, supervised_command
from impala.build.device import will_use_gpu
from impala.build.resolve import names_main
from impala.config.schema import Config
from impala.errors import RunError, UsageError
from impala.launch.cluster import Cluster
from impala.launch.console import logging_to_stderr
from impala.launch.session import Request, Session, Summary
from impala.learner.feed import FleetFeed
from impala.processes import Child, StopSignals
from impala.run.hook import Callback
from impala.text import user_path
from impala.wire.address import Address
from impala.wire.keys import new_token
from impala.wire.messages import MAX_ACTORS, MAX_ACTORS_A_HOST

log = logging.getLogger(__name__)

_MAX_ACTORS_FOR_A_CPU = 8  # A learner on a CPU can feed on no more.
_DESCRIPTORS = 2 * MAX_ACTORS + 256  # Each host has two connections, and the usual soft limit is only 1,024.
_MAX_QUICK_RESTARTS = 3
_QUICK_SECONDS = 10.0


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
    count = 1 if serial else auto_actors(request.device) if actors == "auto" else actors
    if type(count) is not int or not 1 <= count <= (MAX_ACTORS if cluster else MAX_ACTORS_A_HOST):
        limits = f"from 1 to {MAX_ACTORS_A_HOST}, or to {MAX_ACTORS} with --ray"
        raise UsageError(f"actors should be 'auto' or {limits}; not {actors!r}")

    with contextlib.ExitStack() as stack:
        session = Session(request, stack, count)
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
            server = session.listen(cluster.listen, token)
            command = cluster.command(server.address.port, count)
        else:
            server = session.listen(Address("127.0.0.1", 0), token)
            command = [*supervised_command(server.address, count, "local"), "--quiet"]
        feed = session.fleet_feed(server)
        stack.enter_context(kept_running(command, token, feed))
        stack.callback(feed.close, run_is_over=False)
        return session.train(feed, stop)


def serve(
    request: Request, address: Address, token: str | None, announce: Callable[[Address], None], actors: int = 1
) -> Summary:
    """Run a learner for whichever actors connect, with defaults that suit `actors` of them."""
    machine.allow_descriptors(_DESCRIPTORS)
    with contextlib.ExitStack() as stack:
        session = Session(request, stack, actors)
        server = session.listen(address, token)
        if summary := session.earlier_result(server):
            return summary
        stop = stack.enter_context(StopSignals())
        announce(server.address)
        feed = session.fleet_feed(server)
        try:
            summary = session.train(feed, stop)
            return summary
        finally:
            feed.close(run_is_over=summary is not None and summary["status"] != "interrupted")


def auto_actors(device: str) -> int:
    cores = machine.cores()
    if will_use_gpu(device):
        # The learner needs a core to drive the GPU, and one in sixteen to decode and to serve the socket.
        return min(MAX_ACTORS_A_HOST, max(1, cores - 1 - cores // 16))
    # One more than the cores that the learner leaves, for each side waits now and then for the other.
    return min(_MAX_ACTORS_FOR_A_CPU, cores - machine.learner_threads() + 1)


@contextlib.contextmanager
def kept_running(arguments: list[str], token: str, feed: FleetFeed) -> Iterator[None]:
    """Keep the process that supplies the actors running."""
    done = threading.Event()

    def supervise() -> None:
        quick_ends = 0
        while not done.is_set():
            began, host = time.monotonic(), Child(arguments, token)
            while (code := host.exit_code()) is None and not done.wait(0.2):
                pass
            host.terminate()
            host.close(grace=CLOSING_SECONDS + 1)
            quick_ends = quick_ends + 1 if time.monotonic() - began < _QUICK_SECONDS else 0
            if code in (1, 2) or quick_ends > _MAX_QUICK_RESTARTS:
                done.wait(1)  # The actors' own account may be on its way, and says more.
                feed.fail((UsageError if code == 2 else RunError)("the actors cannot go on; their errors are above"))
                return

    thread = threading.Thread(target=supervise, name="impala-actors", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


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
