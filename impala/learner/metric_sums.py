"""Sums of the metrics of gradient steps. They stay on the device until they are read, so no step waits for a GPU."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from torch import Tensor

from impala.errors import Diverged

SQUARES = {"value_target": "value_target²", "value_error": "value_error²"}
"""If a loss reports both of these metrics, their squares are summed too, which gives the explained variance."""


class StepMetrics(NamedTuple):
    """What one gradient step reports."""

    names: tuple[str, ...]
    values: Tensor  # One for each name, and then the gradient's norm for each network, the agent's first.


class _Sum(NamedTuple):
    values: Tensor
    steps: int


@dataclass(frozen=True, eq=False)
class MetricSums:
    """The metrics of any number of gradient steps. `MetricSums()` holds none, and `+` joins two."""

    # By the metrics' names, because a user's loss may report different ones at different steps.
    sums: Mapping[tuple[str, ...], _Sum] = field(default_factory=dict)
    lr: float = 0.0  # The learning rate of the latest step.

    @classmethod
    def of_step(cls, metrics: StepMetrics, lr: float) -> Self:
        # The values are copied, because a CUDA graph overwrites them at its next step.
        return cls({metrics.names: _Sum(metrics.values.clone(), steps=1)}, lr)

    def __bool__(self) -> bool:
        return bool(self.sums)

    def __add__(self, later: "MetricSums") -> "MetricSums":
        sums = dict(self.sums)
        for names, added in later.sums.items():
            if names in sums:
                sums[names] = _Sum(sums[names].values + added.values, sums[names].steps + added.steps)
            else:
                sums[names] = added
        return MetricSums(sums, later.lr if later else self.lr)

    def means(self) -> dict[str, float]:
        """Wait for the device, and return the mean of each metric. Raises Diverged if a gradient was not finite."""
        if not self:
            return {}
        totals: defaultdict[str, float] = defaultdict(float)
        counts: Counter[str] = Counter()
        for names, (tensor, steps) in self.sums.items():
            values = tensor.tolist()
            gradient_norms = values[len(names) :]
            if not all(math.isfinite(norm) for norm in gradient_norms):
                raise Diverged("the gradient is not finite")
            for name, value in zip((*names, "grad_norm"), values, strict=False):
                totals[name] += value
                counts[name] += steps

        means = {name: total / counts[name] for name, total in totals.items() if name not in SQUARES.values()}
        means["lr"] = self.lr
        if totals.keys() >= set(SQUARES.values()):
            mean_squares = {name: totals[square] / counts[square] for name, square in SQUARES.items()}
            means["explained_variance"] = _explained_variance(means, mean_squares)
        return means


def _explained_variance(means: Mapping[str, float], mean_squares: Mapping[str, float]) -> float:
    target_variance = mean_squares["value_target"] - means["value_target"] ** 2
    error_variance = max(0.0, mean_squares["value_error"] - means["value_error"] ** 2)
    # Targets that are almost equal leave nothing to explain, so their variance has a floor.
    floor = max((0.03 * means["value_target"]) ** 2, 1e-20)
    return 1 - error_variance / max(target_variance, floor)
