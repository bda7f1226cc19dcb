"""Keeps as many actors running on each node as it has CPUs reserved."""

import itertools
import logging
import math
import time
from collections import Counter
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from impala.errors import RunError, UsageError
from impala.launch.ray import node
from impala.launch.ray.reservations import Reservations, cpus_by_node
from impala.wire.address import Address
from impala.wire.messages import MAX_ACTORS_A_HOST

log = logging.getLogger(__name__)

_REMIND_SECONDS = 60.0
_LEAVE_SECONDS = 5.0


class Placement(NamedTuple):
    """The actors of one `impala actor` command."""

    node: str
    first: int  # Above 0 only on a node with more than one command can run.
    actors: int


def start_learners(meeting: Address, token: str, learners: int, gpus: bool) -> list[Any]:
    """Start every rank but the first: where there is a GPU, or else on the other nodes in turn."""
    here = ray.get_runtime_context().get_node_id()
    if gpus:
        if (count := int(ray.cluster_resources().get("GPU", 0))) < learners:
            raise UsageError(f"{learners} learners need a GPU each, and the Ray cluster has {count}")
        first = placement_group([{"GPU": 1}], bundle_label_selector=[{"ray.io/node-id": here}])  # That of rank 0.
        first.wait(_LEAVE_SECONDS)
    nodes = itertools.cycle(sorted((entry["NodeID"] for entry in ray.nodes() if entry["Alive"]), key=here.__eq__))
    learn = ray.remote(num_cpus=0, num_gpus=int(gpus), max_retries=0, max_calls=1)(node.learn)
    places = ("SPREAD" if gpus else NodeAffinitySchedulingStrategy(next(nodes), soft=True) for _ in range(1, learners))
    return [
        learn.options(scheduling_strategy=place).remote(meeting, token, rank, learners)
        for rank, place in enumerate(places, 1)
    ]


class Job:
    def __init__(self, learner: Address, token: str, actors: int, learners: int) -> None:
        self._learner = learner
        self._most = min(MAX_ACTORS_A_HOST, math.ceil(actors / learners))  # For a command, which feeds one learner.
        self._token = token
        self._reservations = Reservations(actors)
        self._play = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(node.play)  # Its CPUs are reserved.
        self._tasks: dict[Placement, Any] = {}
        self._placed_on: Counter[str] | None = None
        self._said: tuple[int, int] | None = None
        self._said_at = -math.inf

    def tend(self, ranks: list[Any]) -> None:
        """`ranks` are the tasks of the other learners. Rank 0 notices when one ends, but not why one cannot start."""
        for task in ray.wait(ranks, timeout=0)[0] if ranks else ():
            ranks.remove(task)
            try:
                ray.get(task)
            except RayError as error:
                raise RunError(f"a learner has failed: {str(error).strip().splitlines()[-1]}") from None
        self._reap()
        before, self._placed_on = self._placed_on, self._reservations.by_node()
        if self._placed_on != before:
            return  # Let Ray finish moving them, for each change restarts a node's actors.
        wanted = {
            Placement(node_id, first, min(self._most, count - first))
            for node_id, count in self._placed_on.items()
            for first in range(0, count, self._most)
        }
        self._dismiss(self._tasks.keys() - wanted)
        for placement in wanted - self._tasks.keys():
            there = self._play.options(scheduling_strategy=NodeAffinitySchedulingStrategy(placement.node, soft=False))
            self._tasks[placement] = there.remote(self._learner, self._token, placement.actors)
        self._report(self._placed_on)

    def _reap(self) -> None:
        for placement, task in list(self._tasks.items()):
            if not ray.wait([task], timeout=0)[0]:
                continue
            del self._tasks[placement]
            try:
                if ray.get(task) in (1, 2):
                    self._bar(placement.node, "its actors keep failing, or lack the env")
            except (RayTaskError, RuntimeEnvSetupError) as error:
                self._bar(placement.node, f"{str(error).strip().splitlines()[-1]}; install impala-rl on every node")
            except RayError:  # Its node or its worker was lost.
                pass

    def _bar(self, node_id: str, why: str) -> None:
        self._reservations.barred.add(node_id)
        names = {entry["NodeID"]: entry["NodeName"] for entry in ray.nodes()}
        log.warning("leaving out the Ray node %s: %s", names.get(node_id, node_id), why)
        if cpus_by_node().keys() <= self._reservations.barred:
            raise RunError("no node of the Ray cluster can play this run")

    def _dismiss(self, placements: set[Placement]) -> None:
        """Wait for them to leave, so that their successors get their names and charts."""
        tasks = [self._tasks.pop(placement) for placement in placements]
        for task in tasks:
            ray.cancel(task)
        for task in ray.wait(tasks, num_returns=len(tasks), timeout=_LEAVE_SECONDS)[1] if tasks else []:
            ray.cancel(task, force=True)

    def _report(self, placed_on: Counter[str]) -> None:
        placed, wanted, now = placed_on.total(), self._reservations.count, time.monotonic()
        if (placed, len(placed_on)) == self._said and (placed or now < self._said_at + _REMIND_SECONDS):
            return
        self._said, self._said_at = (placed, len(placed_on)), now
        if placed == wanted:
            log.info("ray    all actors are placed, on %d of the cluster's nodes", len(placed_on))
        else:
            remedy = "the rest start when nodes join or CPUs come free; or lower --actors"
            log.warning("the Ray cluster has free CPUs for only %d of %d actors; %s", placed, wanted, remedy)
