"""Converts the tensors of format 1, which did not record their roles, so that only their names can tell."""

import torch
from torch import Tensor

from impala.learner.interface import LearnerState, Roles

_MUON_MOMENTUM = "optimizer.momentum."


def migrate_tensors(old: dict[str, Tensor], tasks: int) -> LearnerState:
    roles = Roles(
        muon=tuple(name.removeprefix(_MUON_MOMENTUM) for name in old if name.startswith(_MUON_MOMENTUM)),
        bounded=tuple(name for name in old if _is_bounded(name)),
        epsilon_greedy="algorithm.agent.policy.annealed" in old,
    )
    tensors = _with_one_kind_of_value_head(old, tasks)
    tensors["reward_limit.size"] = torch.zeros(tasks)  # Format 1 did not follow the rewards' size.
    return LearnerState(tensors, roles)


def _is_bounded(name: str) -> bool:
    # The value's last layer is in the units of the rewards, and an optimiser's state in those of gradients.
    return name.endswith(".weight") and not name.startswith("optimizer.") and "value.linear" not in name


def _with_one_kind_of_value_head(old: dict[str, Tensor], tasks: int) -> dict[str, Tensor]:
    """Give every value head statistics for each task. With one task, format 1 had a head with scalar statistics."""
    tensors = dict(old)
    # The mean was saved apart from the head. The first release had none, and took the scale around zero.
    mean = tensors.pop("value_mean", torch.zeros(tasks))
    # An algorithm may hold copies of the agent, such as a target network.
    heads = [name.removesuffix("count") for name in old if name.endswith(".value.count")]
    for head in heads:
        if head + "scale" in tensors:
            tensors[head + "scales"] = tensors.pop(head + "scale").reshape(1)
            tensors[head + "count"] = tensors[head + "count"].reshape(1)
        tensors[head + "mean"] = mean.reshape(-1).clone()
    return tensors
