"""Detects weights that have diverged, so that they are neither saved nor sent to actors.

`learn_with_rollback` in loop.py catches the error, and checkpoints/rollback.py takes the run back to a checkpoint.
"""

import math
from collections.abc import Container, Mapping

import torch
from torch import Tensor

from impala.errors import Diverged

_LARGEST_WEIGHT = 1e4  # Healthy weights stay below 100, and a few layers of weights above this overflow a loss.


def check_sound(tensors: Mapping[str, Tensor], bounded: Container[str]) -> None:
    """Raise Diverged if a tensor is not finite, or if one that `bounded` names has grown enormous."""
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() or tensor.numel() == 0:
            continue
        largest = float(torch.stack(tensor.aminmax()).abs().max())
        if not math.isfinite(largest):
            raise Diverged(f"{name} is not finite")
        if largest > _LARGEST_WEIGHT and name in bounded:
            raise Diverged(f"{name} has grown to {largest:.2g}")
