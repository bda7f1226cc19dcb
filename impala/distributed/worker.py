"""A learner other than rank 0. It has a socket, a store and actors of its own, and no run folder."""

import contextlib
import hashlib
import logging
import os
import socket
import sys
from datetime import timedelta
from typing import Any, NamedTuple

from impala.system.startup import importing

with importing():
    import torch
    from pydantic import BaseModel
    from torch import distributed

    from impala.build.device import choose_device
    from impala.build.factories import make_feed, make_learner, unroll_codec
    from impala.config.layers import from_toml
    from impala.distributed.collectives import Group
    from impala.distributed.lockstep import Follower
    from impala.errors import Interrupted, RunError, UsageError
    from impala.fleet.supervise import kept_running, local_actors
    from impala.spec import EnvSpec
    from impala.system import machine
    from impala.system.console import logging_to_stderr
    from impala.system.processes import StopSignals
    from impala.wire.address import Address
    from impala.wire.keys import derive_keys, new_token, token_from_environment
    from impala.wire.messages import MAX_ACTORS
    from impala.wire.server import Server

PATIENCE = timedelta(minutes=15)  # With rank 0, which may be saving, or waiting for a callback.


class Posting(BaseModel):
    """What rank 0 leaves in the store for the others."""

    config: str  # TOML, for one rank.
    spec: EnvSpec
    is_atari: bool
    joystick: tuple[str, ...]
    optimizer: list[str]  # The names of its tensors.
    device: str
    threads: int
    is_one_machine: bool
    listen: Address  # A rank adds its number to any port but 0.
    key: str  # Tells whether a rank has the run's token.
    actors: list[int]  # How many each rank starts for itself.


class Seat(NamedTuple):
    store: Any
    rank: int
    size: int
    leader: str  # Rank 0's host.
    gpu: int = 0  # Among those that this process can see.


def torchrun_seat(learners: int) -> Seat | None:
    if learners == 1 or not distributed.is_torchelastic_launched():
        return None
    if (size := int(os.environ["WORLD_SIZE"])) != learners:
        raise UsageError(f"torchrun has started {size} processes; say --learners {size}")
    store, rank, _ = next(distributed.rendezvous("env://", timeout=PATIENCE))
    attempt = distributed.PrefixStore(f"impala-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    return Seat(attempt, rank, size, os.environ["MASTER_ADDR"], int(os.environ["LOCAL_RANK"]))


def follows_under_torchrun(learners: int, token: str | None) -> bool:
    """If torchrun has started this process as another rank than 0, be that until the run ends."""
    if os.environ.get("RANK", "0") == "0" or (seat := torchrun_seat(learners)) is None:
        return False
    follow(seat, token)
    return True


def key_of(token: str | None) -> str:
    return hashlib.sha256(derive_keys(token, "learner").public).hexdigest() if token else ""


def route_to(host: str) -> tuple[str, str]:
    """Return this machine's address on the way to a host, and that host's. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return probe.getsockname()[0], probe.getpeername()[0]


def follow(seat: Seat, token: str | None) -> None:
    with contextlib.ExitStack() as stack:
        try:
            if not (text := seat.store.get("job")):
                return  # The run was refused, or is over already.
        except RuntimeError:
            raise RunError("the first learner has ended before it gave this one its work") from None
        job = Posting.model_validate_json(text)
        try:
            parts, is_over = _prepare(seat, job, token, stack), False
        except Exception as error:
            seat.store.set(f"rank-{seat.rank}", f"!{error}")
            raise
        config, trainer, feed, device, host = parts
        stop = stack.enter_context(StopSignals())
        try:
            group = Group(seat.store, seat.rank, seat.size, host, device, PATIENCE.total_seconds())
            is_over = Follower(group, trainer, feed, config.fleet.batch).follow(stop.received)
        finally:
            feed.close(run_is_over=is_over)


def _prepare(seat: Seat, job: Posting, token: str | None, stack: contextlib.ExitStack) -> tuple[Any, ...]:
    if job.device == "cuda":  # Before CUDA starts, so that every thread's GPU is this one.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = "".join(visible.split(",")[seat.gpu :][:1]) if visible else str(seat.gpu)
    device, config, actors = choose_device(job.device), from_toml(job.config), job.actors[seat.rank]
    spec = job.spec.model_copy(update={"is_atari": job.is_atari, "joystick": job.joystick})
    if any(job.actors):
        token = new_token()
    elif key_of(token) != job.key:
        raise UsageError("its token is not the first learner's; give every machine the same --token-file")
    machine.allow_descriptors(2 * MAX_ACTORS + 256)
    machine.reuse_freed_memory()
    trainer = make_learner(config, spec, device, job.optimizer)
    torch.set_num_threads(job.threads)
    listen = job.listen._replace(port=job.listen.port and job.listen.port + seat.rank)
    server = Server(listen, token, unroll_codec(config, trainer.agent).max_payload)
    feed = make_feed(stack.enter_context(contextlib.closing(server)), config, trainer, device, seat.rank)
    if actors and token:
        stack.enter_context(kept_running(local_actors(server.address, actors), token, feed))
    host, leader = ("127.0.0.1", "127.0.0.1") if job.is_one_machine else route_to(seat.leader)
    seat.store.set(f"rank-{seat.rank}", f"{leader} {host} {server.address.port}")
    return config, trainer, feed, device, host


def main(rank: str, size: str, meeting: str) -> int:
    """`meeting` is the path of a file on this machine, or the HOST:PORT of rank 0's store."""
    with logging_to_stderr(logging.WARNING):
        try:
            if meeting.startswith("/"):
                (store := distributed.FileStore(meeting)).set_timeout(PATIENCE)
                seat = Seat(store, int(rank), int(size), "127.0.0.1", gpu=int(rank))
            else:
                host, port = Address.parse(meeting)
                seat = Seat(distributed.TCPStore(host, port, timeout=PATIENCE), int(rank), int(size), host)
            follow(seat, token_from_environment())
        except (UsageError, RunError, Interrupted):
            return 1  # Rank 0 says why.
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
