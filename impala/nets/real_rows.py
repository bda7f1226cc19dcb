"""Means over the rows that an env really showed, so that idle rows count in no running statistic."""

from torch import Tensor

from impala.nets.all_reduce import AllReduce


class RealRows:
    """The rows for which `real` [N] is true, over all learners.

    Idle rows are zeroed and not removed, because shapes must not depend on the data on a GPU.
    """

    def __init__(self, real: Tensor, all_reduce: AllReduce) -> None:
        self._real = real
        self._all_reduce = all_reduce
        self.count = all_reduce.sum(real.sum())
        self._divisor = self.count.clamp(min=1)

    def mask(self, x: Tensor) -> Tensor:
        """Return `real` in a shape that broadcasts against `x` [N, ...]."""
        return self._real.view(-1, *[1] * (x.ndim - 1))

    def mean(self, x: Tensor) -> Tensor:  # [N, ...] to [...]
        """Return the mean of the real rows, or zeros if there are none."""
        return self._all_reduce.sum((x * self.mask(x)).sum(0)) / self._divisor

    def centred(self, x: Tensor) -> Tensor:
        """Subtract from each real row the mean of them all."""
        return x - self.mean(x) * self.mask(x)
