"""Where running statistics and gradients meet those of other learners. A learner on its own has this one."""

from torch import Tensor


class AllReduce:
    learners = 1  # That have data for this update.
    has_data = True

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        return x

    def mean(self, x: Tensor) -> Tensor:
        return x

    def moments(self, variance: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        return variance, mean
