"""Runs a learner in this process. It starts actors of its own, or waits for others to connect."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Literal

from impala.build.device import will_use_gpu
from impala.build.resolve import names_main
from impala.config.schema import Config
from impala.errors import UsageError
from impala.fleet.supervise import kept_running, local_actors
from impala.launch.ranks import Ranks, open_ranks
from impala.launch.ray import Cluster
from impala.launch.session import Request, Session, Summary
from impala.launch.tensorboard import serving_tensorboard
from impala.metrics.callback import Callback
from impala.system import machine
from impala.system.console import logging_to_stderr
from impala.system.processes import StopSignals
from impala.system.text import user_path
from impala.wire.address import Address
from impala.wire.messages import MAX_ACTORS, MAX_ACTORS_A_HOST

_MAX_ACTORS_FOR_A_CPU = 8  # A learner on a CPU cannot keep up with more.
_DESCRIPTORS = 2 * MAX_ACTORS + 256  # Each host has two connections, and the usual soft limit is only 1,024.

ActorCount = int | Literal["auto"]


def train(
    config: Config | None = None,
    run: str | os.PathLike[str] | None = None,
    actors: ActorCount = "auto",
    serial: bool = False,
    *,
    device: str = "auto",
    callback: Callback | None = None,
    trust: bool = False,
) -> Summary:
    """Train, with the learner in this process, and return what the run's summary.json holds.

    `run` is the run folder: a new one under runs/ by default, and resumed if it exists. With `serial`, one actor plays
    in this process too, and a seed repeats exactly. `device` is auto, cpu or cuda.

    `callback` gets each row of metrics.jsonl, in this thread. If it returns False, the run is saved and ends as
    `stopped`. If it raises, the run is saved and the exception reaches the caller.

    `trust` allows a stored run to call any code that its settings name. Give it only for runs whose author you trust.

    Raises ValueError for bad settings, RuntimeError if the run fails, and KeyboardInterrupt on a signal, after saving.
    """
    if not isinstance(config, Config | None):
        raise UsageError(f"config should be an impala.Config, not {type(config).__name__}")
    if callback is not None and not callable(callback):
        raise UsageError(f"callback should be a function that takes a row of metrics, not {type(callback).__name__}")
    if not isinstance(trust, bool):  # Otherwise the text "false" would count as consent.
        raise UsageError(f"trust should be True or False, not {trust!r}")
    request = Request(
        settings=config.model_dump(exclude_unset=True) if config else {},
        run=None if run is None else user_path(run),
        device=str(device),
        began=time.monotonic(),
        callback=callback,
        trust=trust,
    )
    with logging_to_stderr():
        return train_with_actors(request, actors, serial)


def train_with_actors(
    request: Request,
    actors: ActorCount,
    serial: bool,
    tensorboard: bool = False,
    cluster: Cluster | None = None,
    private_network: bool = False,
) -> Summary:
    """Run a learner with actors of its own: in this process, on this machine, or on a Ray cluster."""
    with contextlib.ExitStack() as stack:
        ranks = stack.enter_context(open_ranks(request.learners, cluster, private_network))
        count = 0 if serial else _count_actors(actors, request, ranks, cluster)
        session = Session(request, stack, count, ranks.all_reduce)
        ranks.check(session.plan.device)
        if not serial and names_main(session.config):
            raise UsageError("actors cannot import from __main__; move that code to a module, or pass serial=True")
        summary = session.earlier_result()
        if summary:
            return summary

        # Until here there is nothing to save, so a signal ends the command at once.
        signals = stack.enter_context(StopSignals())
        if tensorboard:
            stack.enter_context(serving_tensorboard(session.folder.tensorboard))
        if serial:
            return session.train(session.learner, session.serial_feed(), signals)
        return _train_with_fleet(session, ranks, count, cluster, signals, stack)


def _train_with_fleet(
    session: Session,
    ranks: Ranks,
    actors: int,
    cluster: Cluster | None,
    signals: StopSignals,
    stack: contextlib.ExitStack,
) -> Summary:
    token = ranks.make_token()
    if cluster:
        machine.allow_descriptors(_DESCRIPTORS)
        address = cluster.listen
        server = session.listen(address, token)
        feed = session.fleet_feed(server, ranks.balancer)
        local_counts = [0] * ranks.size
        ranks.start(token)
        command = cluster.command(server.address.port, actors, ranks.size, ranks.for_ray(session.plan.device))
    else:
        address = Address("127.0.0.1", 0)
        server = session.listen(address, token)
        feed = session.fleet_feed(server)
        local_counts = [len(range(rank, actors, ranks.size)) for rank in range(ranks.size)]
        ranks.start(token)
        command = local_actors(server.address, local_counts[0])

    fleet = stack.enter_context(contextlib.ExitStack())
    fleet.enter_context(kept_running(command, token, feed))
    fleet.callback(feed.close, run_is_over=False)
    stack.callback(ranks.dismiss, run_is_over=False)  # This runs first, because Ray's driver takes its ranks with it.
    learner, whole_feed = ranks.join(session, feed, address, local_counts, signals)
    # Actors on this machine make room for the last evaluations, which would otherwise be the run's peak of memory.
    return session.train(learner, whole_feed, signals, after_training=None if cluster else fleet.close)


def serve(
    request: Request,
    address: Address,
    token: str | None,
    announce: Callable[[Address], None],
    actors: int | None = None,
    private_network: bool = False,
) -> Summary:
    """Run a learner for whichever actors connect, with defaults that suit `actors` of them if that is known.

    `announce` is called with the address once the learner listens there.
    """
    machine.allow_descriptors(_DESCRIPTORS)
    with contextlib.ExitStack() as stack:
        ranks = stack.enter_context(open_ranks(request.learners, None, private_network))
        session = Session(request, stack, actors, ranks.all_reduce)
        ranks.check(session.plan.device, address)
        server = session.listen(address, token)
        summary = session.earlier_result(server)
        if summary:
            return summary

        signals = stack.enter_context(StopSignals())
        announce(server.address)
        feed = session.fleet_feed(server, ranks.balancer)
        run_is_over = False
        try:
            ranks.start(token)
            learner, whole_feed = ranks.join(session, feed, address, [0] * ranks.size, signals)
            summary = session.train(learner, whole_feed, signals)
            run_is_over = summary["status"] != "interrupted"
            return summary
        finally:
            ranks.dismiss(run_is_over)
            feed.close(run_is_over=run_is_over)


def auto_actors(device: str) -> int:
    """Return the number of actors that suits this machine."""
    cores = machine.cores()
    if will_use_gpu(device):
        # The learner needs a core to drive the GPU, and one in sixteen to decode and to serve the socket.
        return min(MAX_ACTORS_A_HOST, max(1, cores - 1 - cores // 16))
    # One more than the cores that the learner leaves free, because each side sometimes waits for the other.
    return min(_MAX_ACTORS_FOR_A_CPU, cores - machine.learner_threads() + 1)


def _count_actors(actors: ActorCount, request: Request, ranks: Ranks, cluster: Cluster | None) -> int:
    count = actors
    if actors == "auto":
        count = max(ranks.size, auto_actors(request.device) * ranks.machines)
    most = MAX_ACTORS if cluster else MAX_ACTORS_A_HOST
    if type(count) is not int or not 1 <= count <= most:
        limits = f"from 1 to {MAX_ACTORS_A_HOST}, or to {MAX_ACTORS} with --ray"
        raise UsageError(f"actors should be 'auto' or {limits}; not {actors!r}")
    return count
