"""A torso of your own: impala train --env CartPole-v1 --model.torso examples.my_torso:wide"""

import math

from torch import nn


def wide(shape: tuple[int, ...]) -> nn.Module:
    """Map [N, *shape] to [N, features]. An image's shape is (channels, height, width)."""
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 128), nn.Tanh())
