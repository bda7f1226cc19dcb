"""What every optimiser has.

These are not the classes of `torch.optim`, because those import the compiler stack, which costs 1.6 s and 250 MB.
"""

from collections.abc import Iterable
from typing import Protocol, cast

import torch
from torch import Tensor

Parameters = dict[str, Tensor]
"""Parameters by name. Each must have a gradient."""

OptimizerState = dict[str, dict[str, Tensor]]
"""All that an optimiser remembers, as a checkpoint holds it: by kind, and then by the parameter's name."""


class Optimizer(Protocol):
    state: OptimizerState

    def step(self, lr: Tensor) -> None:
        """Move the parameters. The learning rate is a tensor, so that it can change under a CUDA graph."""


def zeros_like(parameters: Parameters) -> dict[str, Tensor]:
    return {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [cast(Tensor, parameter.grad) for parameter in parameters]


def merged_state(states: Iterable[OptimizerState]) -> OptimizerState:
    """Join the states of optimisers that step different parameters."""
    merged: OptimizerState = {}
    for state in states:
        for kind, values in state.items():
            merged[kind] = merged.get(kind, {}) | values
    return merged
