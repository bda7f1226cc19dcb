"""The interface through which gradients and running statistics are summed over learners."""

from typing import Self

from torch import Tensor


class AllReduce:
    """The all-reduce of a learner that trains alone. Data parallelism supplies a subclass."""

    has_data = True  # Whether this learner has data for the current update. If not, it adds nothing to the sums.

    def sum(self, x: Tensor) -> Tensor:
        """Replace `x` with its sum over the learners that have data, and return it."""
        return x

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of an agent, such as a target network, belongs to the same group of learners."""
        return self
