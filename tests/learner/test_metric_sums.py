import math

import pytest
import torch

from impala.errors import Diverged
from impala.learner.metric_sums import MetricSums, StepMetrics


def step(lr, grad_norms, **metrics):
    return MetricSums.of_step(StepMetrics(tuple(metrics), torch.tensor([*metrics.values(), *grad_norms])), lr)


def test_each_metric_is_the_mean_over_the_steps_that_reported_it():
    sums = step(0.3, [1.0], loss=1.0) + step(0.2, [2.0], loss=2.0, extra=7.0) + step(0.1, [6.0], loss=6.0)
    assert (MetricSums() + sums + MetricSums()).means() == {"loss": 3, "extra": 7, "grad_norm": 3, "lr": 0.1}
    assert MetricSums().means() == {}


@pytest.mark.parametrize("grad_norms", [[math.nan, 1.0], [1.0, math.inf]])
def test_a_gradient_of_any_network_that_is_not_finite_is_a_divergence(grad_norms):
    with pytest.raises(Diverged, match="the gradient is not finite"):
        step(0.1, grad_norms, loss=1.0).means()
