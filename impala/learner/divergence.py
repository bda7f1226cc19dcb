"""Tells weights that training has ruined. No such weights are saved, or sent to actors."""

import math

import torch
from torch import Tensor

from impala.errors import Diverged

_LARGEST_WEIGHT = 1e4  # Healthy ones stay below 100, and a few layers of larger ones overflow a loss.


def check_sound(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel():
            size = float(torch.stack(tensor.aminmax()).abs().max())
            if not math.isfinite(size):
                raise Diverged(f"{name} is not finite")
            # The value's last layer is in the units of the rewards, and an optimiser's state in those of gradients.
            is_plain = name.endswith(".weight") and not name.startswith("optimizer.") and "value.linear" not in name
            if is_plain and size > _LARGEST_WEIGHT:
                raise Diverged(f"{name} has grown to {size:.2g}")
