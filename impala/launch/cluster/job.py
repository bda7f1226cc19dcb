"""Keeps as many actors running on each node as it has seats."""

import logging
import math
import time
from collections import Counter
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from impala.errors import RunError
from impala.launch.cluster import node
from impala.launch.cluster.seats import Seats, cpus_by_node
from impala.wire.address import Address
from impala.wire.messages import MAX_ACTORS_A_HOST

log = logging.getLogger(__name__)

_REMIND_SECONDS = 60.0
_LEAVE_SECONDS = 5.0


class Share(NamedTuple):
    """The actors of one `impala actor` command."""

    node: str
    first: int  # Above 0 only on a node with more than one command can run.
    actors: int


class Job:
    def __init__(self, learner: Address, token: str, actors: int) -> None:
        self._learner = learner
        self._token = token
        self._seats = Seats(actors)
        self._play = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(node.play)  # The seats hold its CPUs.
        self._tasks: dict[Share, Any] = {}
        self._seated: Counter[str] | None = None
        self._said: tuple[int, int] | None = None
        self._said_at = -math.inf

    def tend(self) -> None:
        self._reap()
        before, self._seated = self._seated, self._seats.by_node()
        if self._seated != before:
            return  # Let Ray finish moving them, for each change restarts a node's actors.
        wanted = {
            Share(node_id, first, min(MAX_ACTORS_A_HOST, count - first))
            for node_id, count in self._seated.items()
            for first in range(0, count, MAX_ACTORS_A_HOST)
        }
        self._dismiss(self._tasks.keys() - wanted)
        for share in wanted - self._tasks.keys():
            there = self._play.options(scheduling_strategy=NodeAffinitySchedulingStrategy(share.node, soft=False))
            self._tasks[share] = there.remote(self._learner, self._token, share.actors)
        self._report(self._seated)

    def _reap(self) -> None:
        for share, task in list(self._tasks.items()):
            if not ray.wait([task], timeout=0)[0]:
                continue
            del self._tasks[share]
            try:
                if ray.get(task) in (1, 2):
                    self._bar(share.node, "its actors keep failing, or lack the env")
            except (RayTaskError, RuntimeEnvSetupError) as error:
                self._bar(share.node, f"{str(error).strip().splitlines()[-1]}; install impala-rl on every node")
            except RayError:  # Its node or its worker was lost.
                pass

    def _bar(self, node_id: str, why: str) -> None:
        self._seats.barred.add(node_id)
        names = {entry["NodeID"]: entry["NodeName"] for entry in ray.nodes()}
        log.warning("leaving out the Ray node %s: %s", names.get(node_id, node_id), why)
        if cpus_by_node().keys() <= self._seats.barred:
            raise RunError("no node of the Ray cluster can play this run")

    def _dismiss(self, shares: set[Share]) -> None:
        """Wait for them to leave, so that their successors get their names and charts."""
        tasks = [self._tasks.pop(share) for share in shares]
        for task in tasks:
            ray.cancel(task)
        for task in ray.wait(tasks, num_returns=len(tasks), timeout=_LEAVE_SECONDS)[1] if tasks else []:
            ray.cancel(task, force=True)

    def _report(self, seated: Counter[str]) -> None:
        placed, wanted, now = seated.total(), self._seats.count, time.monotonic()
        if (placed, len(seated)) == self._said and (placed or now < self._said_at + _REMIND_SECONDS):
            return
        self._said, self._said_at = (placed, len(seated)), now
        if placed == wanted:
            log.info("ray    all actors are placed, on %d of the cluster's nodes", len(seated))
        else:
            remedy = "the rest start when nodes join or CPUs come free; or lower --actors"
            log.warning("the Ray cluster has free CPUs for only %d of %d actors; %s", placed, wanted, remedy)
