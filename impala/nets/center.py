"""Keeps the features that the heads see centred on zero."""

import torch
from torch import Tensor, nn

from impala.nets.all_reduce import AllReduce


class Center(nn.Module):
    """Batch normalisation of the mean alone, and by its running value, so that actors compute what the learner does.

    Rectified features are mostly their mean. Every step on a head then moves its output alike in all states, and the
    policy wanders: on Pong, that was half of its distance from the actors' policy.
    """

    _RATE = 0.03  # For each minibatch.

    all_reduce = AllReduce()
    mean: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))

    def forward(self, features: Tensor) -> Tensor:  # [N, features]
        if not (self.training and features.requires_grad):
            return features - self.mean
        with torch.no_grad():
            self.mean.lerp_(self.all_reduce.mean(features.mean(0)), self._RATE)
        centred = features - self.mean
        # Or the torso would chase a shift that the running mean takes away again.
        centred.register_hook(lambda gradient: gradient - self.all_reduce.mean(gradient.mean(0)))
        return centred
