"""Keeps as many actors running on each node as it has CPUs reserved."""

import logging
import math
import time
from collections import Counter
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from impala.errors import RunError
from impala.launch.ray import node
from impala.launch.ray.reservations import Reservations
from impala.wire.address import Address
from impala.wire.messages import MAX_ACTORS_A_HOST

log = logging.getLogger(__name__)

_REMIND_SECONDS = 60.0  # Between warnings, while no actor at all has a place.
_LEAVE_SECONDS = 5.0
_GAVE_UP_CODES = (1, 2)  # The exit codes of an `impala actor` command that cannot play this run.


class Placement(NamedTuple):
    """The actors of one `impala actor` command."""

    node: str
    first: int  # The number of actors that earlier commands run on this node.
    actors: int


class ActorJob:
    def __init__(self, learner: Address, token: str, actors: int, learners: int) -> None:
        self._learner = learner
        self._token = token
        # A command feeds one learner, so there must be at least as many commands as learners.
        self._most_per_command = min(MAX_ACTORS_A_HOST, math.ceil(actors / learners))
        self._reservations = Reservations(actors)
        # A task asks for no CPUs, because those of its actors are reserved already.
        self._play: Any = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(node.play)
        self._tasks: dict[Placement, Any] = {}
        self._reserved: Counter[str] | None = None
        self._reported: tuple[int, int] | None = None  # The actors that had a place, and their nodes.
        self._reported_at = -math.inf

    def maintain(self) -> None:
        """Start and stop commands until they match the reservations. Call it about once a second."""
        self._collect_ended()
        reserved = self._reservations.count_by_node()
        has_settled = reserved == self._reserved
        self._reserved = reserved
        if not has_settled:
            return  # Ray may still be moving reservations, and each change restarts a node's actors.

        wanted = self._placements(reserved)
        self._stop(self._tasks.keys() - wanted)
        for placement in wanted - self._tasks.keys():
            self._start(placement)
        self._report(reserved)

    def _placements(self, reserved: Counter[str]) -> set[Placement]:
        placements = set()
        for node_id, count in reserved.items():
            for first in range(0, count, self._most_per_command):
                placements.add(Placement(node_id, first, min(self._most_per_command, count - first)))
        return placements

    def _start(self, placement: Placement) -> None:
        strategy = NodeAffinitySchedulingStrategy(placement.node, soft=False)
        placed = self._play.options(scheduling_strategy=strategy)
        self._tasks[placement] = placed.remote(learner=self._learner, token=self._token, actors=placement.actors)

    def _stop(self, placements: set[Placement]) -> None:
        """Wait for these commands to leave, so that their successors get their names and charts."""
        tasks = [self._tasks.pop(placement) for placement in placements]
        if not tasks:
            return
        for task in tasks:
            ray.cancel(task)
        _, stuck = ray.wait(tasks, num_returns=len(tasks), timeout=_LEAVE_SECONDS)
        for task in stuck:
            ray.cancel(task, force=True)

    def _collect_ended(self) -> None:
        for placement, task in list(self._tasks.items()):
            ended, _ = ray.wait([task], timeout=0)
            if not ended:
                continue
            del self._tasks[placement]
            try:
                if ray.get(task) in _GAVE_UP_CODES:
                    self._exclude(placement.node, "its actors keep failing, or lack the env")
            except (RayTaskError, RuntimeEnvSetupError) as error:
                self._exclude(placement.node, f"{last_line(error)}; install this package on every node")
            except RayError:
                pass  # Its node or its worker was lost, so the command is started again wherever there is room.

    def _exclude(self, node_id: str, why: str) -> None:
        self._reservations.exclude(node_id)
        names = {entry["NodeID"]: entry["NodeName"] for entry in ray.nodes()}
        log.warning("leaving out the Ray node %s: %s", names.get(node_id, node_id), why)
        if not self._reservations.has_usable_node():
            raise RunError("no node of the Ray cluster can play this run")

    def _report(self, reserved: Counter[str]) -> None:
        placed = reserved.total()
        nodes = len(reserved)
        now = time.monotonic()
        needs_reminder = placed == 0 and now >= self._reported_at + _REMIND_SECONDS
        if (placed, nodes) == self._reported and not needs_reminder:
            return
        self._reported = (placed, nodes)
        self._reported_at = now
        wanted = self._reservations.count
        if placed == wanted:
            log.info("ray    all actors are placed, on %d of the cluster's nodes", nodes)
        else:
            remedy = "the rest start when nodes join or CPUs come free; or lower --actors"
            log.warning("the Ray cluster has free CPUs for only %d of %d actors; %s", placed, wanted, remedy)


def last_line(error: RayError) -> str:
    """Return the cause of a task's failure, without the traceback that Ray puts before it."""
    return str(error).strip().splitlines()[-1]
