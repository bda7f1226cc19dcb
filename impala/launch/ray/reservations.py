"""Reserves one CPU for each actor.

Each reservation is a placement group of its own. So Ray moves those of a lost node as far as there is room, shows the
rest to its autoscaler, and frees them all when the driver ends, however it ends.
"""

import time
from collections import Counter

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

_PINNED_SECONDS = 3.0  # After this, a reservation that its chosen node cannot hold may go anywhere.


class Reservations:
    def __init__(self, count: int) -> None:
        self.count = count
        self._excluded: set[str] = set()  # Nodes.
        self._is_pinned: dict[PlacementGroup, bool] = {}
        # They are pinned to the nodes in turn, because Ray by itself would fill the largest node first.
        for node in _cpus_in_turn()[:count]:
            self._reserve(node)
        while len(self._is_pinned) < count:
            self._reserve()
        self._began = time.monotonic()

    def exclude(self, node: str) -> None:
        """Move the reservations off this node, and make no more there."""
        self._excluded.add(node)

    def has_usable_node(self) -> bool:
        return any(node not in self._excluded for node in _cpus_by_node())

    def count_by_node(self) -> Counter[str]:
        """Count the reservations that have a place, and ask again for any that is stuck."""
        table = placement_group_table()
        pins_have_expired = time.monotonic() > self._began + _PINNED_SECONDS
        placed: Counter[str] = Counter()
        for group, is_pinned in list(self._is_pinned.items()):
            entry = table.get(group.id.hex(), {})
            node = entry["bundles_to_node_id"][0] if entry.get("state") == "CREATED" else None
            is_stuck = node is None and is_pinned and pins_have_expired
            if is_stuck or node in self._excluded:
                remove_placement_group(group)
                del self._is_pinned[group]
                self._reserve()
            elif node:
                placed[node] += 1
        return placed

    def _reserve(self, node: str | None = None) -> None:
        selector = {}
        if node:
            selector["ray.io/node-id"] = node
        elif self._excluded:
            selector["ray.io/node-id"] = f"!in({','.join(self._excluded)})"
        group = placement_group([{"CPU": 1}], "SPREAD", bundle_label_selector=[selector])
        self._is_pinned[group] = node is not None


def _cpus_by_node() -> dict[str, int]:
    """Count the CPUs of each living node that has any."""
    counts = {}
    for node in ray.nodes():
        cpus = int(node["Resources"].get("CPU", 0))
        if node["Alive"] and cpus:
            counts[node["NodeID"]] = cpus
    return counts


def _cpus_in_turn() -> list[str]:
    """Name the node of each CPU: every node's first CPU, then every node's second, and so on."""
    cpus = [(turn, node) for node, count in _cpus_by_node().items() for turn in range(count)]
    return [node for _, node in sorted(cpus)]
