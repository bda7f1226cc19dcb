"""With `--algo lib.sleeping_ranks:Impala`, every rank's update becomes a sleep and one all-reduce.

The other ranks are processes of the package's own, into which no wrapper can be passed. But each imports the
algorithm's module before it builds its learner, so this module puts a subclass in the learner's place.
"""

import os
import time

import torch

import impala.learner.learner
from impala.algorithms.base import Algorithm
from impala.algorithms.impala import Impala
from impala.config.schema import Config
from impala.learner.data.buffer import Batch
from impala.learner.learner import LocalLearner
from impala.learner.metric_sums import MetricSums
from impala.nets.all_reduce import AllReduce
from lib.simulated import frames_in, placeholder_metrics

__all__ = ["Impala"]


class SleepingRank(LocalLearner):
    """Sleeps as long as a device of $PACE frames a second would work, and sums a gradient of the real size."""

    def __init__(
        self, algorithm: Algorithm, config: Config, device: torch.device, all_reduce: AllReduce, *others: object
    ) -> None:
        super().__init__(algorithm, config, device, all_reduce, *others)
        self._sum = all_reduce.sum
        self._gradient = torch.zeros(sum(parameter.numel() for parameter in algorithm.parameters()), device=device)
        self._pace = float(os.environ["PACE"])

    def update(self, batch: Batch, *_: object) -> MetricSums:
        time.sleep(frames_in(batch, self) / self._pace)
        self._sum(self._gradient)
        return placeholder_metrics()


impala.learner.learner.LocalLearner = SleepingRank
