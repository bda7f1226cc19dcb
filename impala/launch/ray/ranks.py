"""Starts every rank but rank 0 as a Ray task."""

import itertools
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from impala.errors import RunError, UsageError
from impala.launch.ray import node
from impala.launch.ray.job import last_line
from impala.wire.address import Address

_RESERVE_SECONDS = 5.0


class RankJob:
    """Puts each rank where there is a free GPU or, for learners on CPUs, on the other nodes in turn."""

    def __init__(self, leader: Address, token: str, learners: int, use_gpus: bool) -> None:
        own_node = ray.get_runtime_context().get_node_id()
        strategies: Iterator[Any]
        if use_gpus:
            _reserve_first_gpu(own_node, learners)
            strategies = itertools.repeat("SPREAD")
        else:
            strategies = _nodes_in_turn(last=own_node)
        learn: Any = ray.remote(num_cpus=0, num_gpus=int(use_gpus), max_retries=0, max_calls=1)(node.learn)
        self._tasks = []
        for rank in range(1, learners):
            placed = learn.options(scheduling_strategy=next(strategies))
            self._tasks.append(placed.remote(leader=leader, token=token, rank=rank))

    def check(self) -> None:
        """Raise if Ray could not run a rank. Rank 0 notices when one ends, but cannot know why one never started."""
        if not self._tasks:
            return
        ended, self._tasks = ray.wait(self._tasks, timeout=0)
        try:
            ray.get(ended)
        except RayError as error:
            raise RunError(f"a learner has failed: {last_line(error)}") from None


def _reserve_first_gpu(own_node: str, learners: int) -> None:
    """Keep Ray from giving away the GPU of rank 0, which is not one of its tasks."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if gpus < learners:
        raise UsageError(f"{learners} learners need a GPU each, and the Ray cluster has {gpus}")
    reservation = placement_group([{"GPU": 1}], bundle_label_selector=[{"ray.io/node-id": own_node}])
    reservation.wait(_RESERVE_SECONDS)


def _nodes_in_turn(last: str) -> Iterator[NodeAffinitySchedulingStrategy]:
    others = [entry["NodeID"] for entry in ray.nodes() if entry["Alive"] and entry["NodeID"] != last]
    for node_id in itertools.cycle([*others, last]):
        yield NodeAffinitySchedulingStrategy(node_id, soft=True)
