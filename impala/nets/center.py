"""Keeps the features that the heads read centred on zero."""

from typing import Any

import torch
from torch import Tensor, nn

from impala.nets.all_reduce import AllReduce
from impala.nets.real_rows import RealRows
from impala.nets.task_statistics import TaskRows

_RATE = 0.03  # How far the running mean moves toward each minibatch's mean.


class Center(nn.Module):
    """Subtracts each feature's running mean.

    This is batch normalisation of the mean alone. It uses the running mean in training too, so that the actors compute
    what the learner does.

    Rectified features consist mostly of their mean. Without centring, every gradient step on a head therefore moves
    its output in the same way in all states, and the policy drifts away from the one that the actors play.
    """

    mean: Tensor  # [features], or [tasks, features]

    def __init__(self, features: int, all_reduce: AllReduce, tasks: int = 1) -> None:
        super().__init__()
        self.is_per_task = tasks > 1
        self._all_reduce = all_reduce
        self.register_buffer("mean", torch.zeros(tasks, features) if self.is_per_task else torch.zeros(features))

    def forward(self, features: Tensor, real: Tensor, task: Tensor | None = None) -> Tensor:
        """`features` are [(T+1) × B, features], and the rest [T+1, B]."""
        task = task.flatten() if task is not None and self.is_per_task else None
        if not (self.training and features.requires_grad):
            return features - self._mean_for(task)
        rows: RealRows | TaskRows
        if task is None:
            rows = RealRows(real.flatten(), self._all_reduce)
        else:
            rows = TaskRows(task, real.flatten(), len(self.mean), self._all_reduce)
        with torch.no_grad():
            self.mean.lerp_(rows.mean(features).where(rows.count.unsqueeze(-1) > 0, self.mean), _RATE)
        centred: Tensor = _SubtractMean.apply(features, self._mean_for(task), rows)
        return centred

    def _mean_for(self, task: Tensor | None) -> Tensor:
        return self.mean if task is None else self.mean[task]


class _SubtractMean(torch.autograd.Function):
    """Centres the gradient too. Otherwise the encoder keeps learning an offset that the running mean removes."""

    @staticmethod
    def forward(context: Any, features: Tensor, mean: Tensor, rows: RealRows | TaskRows) -> Tensor:
        context.rows = rows
        return features - mean

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.rows.centred(gradient), None, None
