"""One reserved CPU for each actor.

Each is a placement group of its own. So Ray moves those of a lost node as far as there is room, shows the rest to its
autoscaler, and frees them all when the driver ends, however it ends.
"""

import time
from collections import Counter

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

_PINNED_SECONDS = 3.0  # After which one that its node cannot hold may go anywhere.


class Reservations:
    def __init__(self, count: int) -> None:
        """Deal them round the nodes: left to itself, Ray would fill the largest first."""
        self.count = count
        self.barred: set[str] = set()  # Nodes.
        places = sorted((turn, node) for node, cpus in cpus_by_node().items() for turn in range(cpus))
        self._groups = {self._reserve(node): True for _, node in places[:count]}  # Whether each is pinned.
        self._groups |= {self._reserve(): False for _ in range(count - len(self._groups))}
        self._began = time.monotonic()

    def by_node(self) -> Counter[str]:
        """Count those that are placed, and ask anew for any that is stuck."""
        table, placed = placement_group_table(), Counter[str]()
        for group, is_pinned in list(self._groups.items()):
            entry = table.get(group.id.hex(), {})
            node = entry["bundles_to_node_id"][0] if entry.get("state") == "CREATED" else None
            if node in self.barred or (node is None and is_pinned and time.monotonic() > self._began + _PINNED_SECONDS):
                remove_placement_group(group)
                del self._groups[group]
                self._groups[self._reserve()] = False
            elif node:
                placed[node] += 1
        return placed

    def _reserve(self, node: str | None = None) -> PlacementGroup:
        wanted = node or (self.barred and f"!in({','.join(self.barred)})")
        selector = {"ray.io/node-id": wanted} if wanted else {}
        group: PlacementGroup = placement_group([{"CPU": 1}], "SPREAD", bundle_label_selector=[selector])
        return group


def cpus_by_node() -> dict[str, int]:
    nodes = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]}
    return {node: cpus for node, cpus in nodes.items() if cpus}
