"""Keeps the features that the heads read centred on zero."""

from typing import Any

import torch
from torch import Tensor, nn

from impala.nets.all_reduce import AllReduce

_RATE = 0.03  # How far the running mean moves toward each minibatch's mean.


class Center(nn.Module):
    """Subtracts each feature's running mean.

    This is batch normalisation of the mean alone. It uses the running mean in training too, so that the actors compute
    what the learner does.

    Rectified features consist mostly of their mean. Without centring, every gradient step on a head therefore moves
    its output in the same way in all states, and the policy drifts away from the one that the actors play.
    """

    mean: Tensor

    def __init__(self, features: int, all_reduce: AllReduce) -> None:
        super().__init__()
        self._all_reduce = all_reduce
        self.register_buffer("mean", torch.zeros(features))

    def forward(self, features: Tensor) -> Tensor:  # [N, features]
        if not (self.training and features.requires_grad):
            return features - self.mean
        with torch.no_grad():
            self.mean.lerp_(self._all_reduce.mean(features.mean(0)), _RATE)
        centred: Tensor = _SubtractMean.apply(features, self.mean, self._all_reduce)
        return centred


class _SubtractMean(torch.autograd.Function):
    """Centres the gradient too. Otherwise the encoder keeps learning an offset that the running mean removes."""

    @staticmethod
    def forward(context: Any, features: Tensor, mean: Tensor, all_reduce: AllReduce) -> Tensor:
        context.all_reduce = all_reduce
        return features - mean

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient - context.all_reduce.mean(gradient.mean(0)), None, None
