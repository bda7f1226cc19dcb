"""Rank 0's side of bringing several learners together: here, under torchrun, or on Ray. With one, it does nothing."""

import contextlib
import os
import tempfile
import time
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import distributed

from impala.config.layers import to_toml
from impala.distributed.balancer import Balancer
from impala.distributed.collectives import Group
from impala.distributed.lockstep import Leader
from impala.distributed.worker import Posting, key_of, route_to, torchrun_seat
from impala.errors import RunError, UsageError
from impala.fleet.feed import FleetFeed
from impala.launch.ray import Cluster
from impala.launch.session import Session
from impala.learner.loop import Feed
from impala.system.processes import Child, StopSignals
from impala.wire.address import Address
from impala.wire.messages import Redirect

_ARRIVAL_SECONDS = 180.0
_TIMEOUTS = 3  # Of the fleet's, for which a rank may be silent.
_LEAVING_SECONDS = 35.0  # Its actors may have envs to close.


class Meeting:
    def __init__(self, learners: int, cluster: Cluster | None = None) -> None:
        self._size, self._stack = learners, contextlib.ExitStack()
        self._seat = torchrun_seat(learners)
        self._is_on_ray = learners > 1 and cluster is not None and cluster.address != "local"
        if self._seat and cluster:
            raise UsageError("torchrun and --ray would both start the learners; use one of them")
        self._here = int(os.environ["LOCAL_WORLD_SIZE"]) if self._seat else 1 if self._is_on_ray else learners
        self._store: Any = self._seat and self._seat.store
        self._children: list[Child] = []
        self._leader: Leader | None = None
        self._is_told = self._is_dismissed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss(run_is_over=False)
        if self._seat and not self._is_told:
            self._store.set("job", "")
        for child in self._children:
            child.close(grace=_LEAVING_SECONDS * self._is_orderly())
        self._stack.close()

    def auto_actors(self, for_one_machine: int) -> int:
        return max(self._size, for_one_machine * (self._size // self._here if self._seat else 1))

    def check(self, session: Session, listen: Address | None = None) -> None:
        if self._size == 1:
            return
        if session.plan.device.type == "cuda" and self._here > (gpus := torch.cuda.device_count()):
            remedy = f"ask for {gpus}, or say --device cpu"
            raise UsageError(f"{self._here} learners need a GPU each, and this machine has {gpus}; {remedy}")
        if listen and self._here < self._size and listen.host != "0.0.0.0":
            raise UsageError("learners on several machines need --listen 0.0.0.0:PORT")
        if listen and listen.port + self._size > 2**16:
            raise UsageError(f"each learner takes the next port, so --listen needs one below {2**16 - self._size}")

    def for_ray(self, session: Session) -> tuple[int, bool]:
        """Return the port at which the ranks that Ray starts should call, or 0; and whether they need GPUs."""
        if self._is_on_ray:
            self._store = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        return self._store.port if self._is_on_ray else 0, session.plan.device.type == "cuda"

    def open(
        self,
        session: Session,
        feed: FleetFeed,
        stop: StopSignals,
        listen: Address,
        token: str | None,
        balancer: Balancer | None,
        actors: Sequence[int] = (),
    ) -> Feed:
        """Wait for the others, and return the feed of them all. `actors` is how many each starts for itself."""
        if self._size == 1:
            return feed
        if self._store is None:
            path = f"{self._stack.enter_context(tempfile.TemporaryDirectory())}/store"
            self._store = distributed.FileStore(path)
            arguments = (
                ["impala.distributed.worker", str(rank), str(self._size), path] for rank in range(1, self._size)
            )
            self._children = [Child(each, token) for each in arguments]
        (config, spec, device), is_one_machine = session.plan, self._here == self._size
        job = Posting(
            config=to_toml(session.own_config),
            spec=spec,
            is_atari=spec.is_atari,
            joystick=spec.joystick,
            optimizer=list(session.trainer.state()),
            device=device.type,
            threads=torch.get_num_threads(),
            is_one_machine=is_one_machine,
            listen=listen,
            key=key_of(token),
            actors=list(actors or [0] * self._size),
        )
        self._store.set("job", job.model_dump_json())
        self._is_told, deadline = True, time.monotonic() + _ARRIVAL_SECONDS
        arrivals = [self._arrival(rank, feed, stop, deadline).split() for rank in range(1, self._size)]
        if stop.received():
            return feed  # The loop ends at once.
        ours = max((leader for leader, *_ in arrivals), key=lambda host: not host.startswith("127."))
        host = "127.0.0.1" if is_one_machine else route_to(ours)[0]
        self._group = Group(self._store, 0, self._size, host, device, _TIMEOUTS * config.fleet.timeout)
        if balancer:
            balancer.doors = [
                Redirect(host="" if theirs == host else theirs, port=int(port)) for _, theirs, port in arrivals
            ]
        self._leader = Leader(self._group, session.trainer, feed, session.own_config.fleet.batch, balancer)
        return self._leader

    def dismiss(self, run_is_over: bool) -> None:
        if self._leader and not self._is_dismissed:
            self._leader.end(run_is_over)
            self._is_dismissed = True

    def _is_orderly(self) -> bool:
        return self._leader is not None and not self._group.is_broken

    def _arrival(self, rank: int, feed: FleetFeed, stop: StopSignals, deadline: float) -> str:
        while not stop.received():
            has_ended = bool(self._children) and self._children[rank - 1].exit_code() is not None
            if self._store.check([key := f"rank-{rank}"]):
                if (text := self._store.get(key).decode()).startswith("!"):
                    raise UsageError(f"learner {rank} cannot start: {text[1:]}")
                return str(text)
            feed.check()
            if has_ended or time.monotonic() > deadline:
                raise RunError(f"learner {rank} {'has ended' if has_ended else 'has not come'}; any error is above")
            time.sleep(0.1)
        return ""
