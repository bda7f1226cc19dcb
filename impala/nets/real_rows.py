"""Means over the rows that an env really showed, so that idle rows count in no running statistic."""

import torch
from torch import Tensor

from impala.nets.all_reduce import AllReduce


class RealRows:
    """The rows for which `real` [N] is true, over all learners.

    Idle rows are zeroed and not removed, because shapes must not depend on the data on a GPU. If no row is idle, a mean
    is the plain one to the last bit.
    """

    def __init__(self, real: Tensor, all_reduce: AllReduce) -> None:
        self._real = real
        self._all_reduce = all_reduce
        self.count = all_reduce.sum(real.sum())
        self._share = self.count.clamp(min=1) / (len(real) * all_reduce.learners)

    def mask(self, x: Tensor) -> Tensor:
        """Return `real` in a shape that broadcasts against `x` [N, ...]."""
        return self._real.view(-1, *[1] * (x.ndim - 1))

    def mean(self, x: Tensor) -> Tensor:  # [N, ...] to [...]
        """Return the mean of the real rows in float32, or zeros if there are none."""
        mean_of_all = (x * self.mask(x)).mean(0, dtype=torch.float32)
        return self._all_reduce.mean(mean_of_all) / self._share
