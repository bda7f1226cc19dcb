"""The `Learner` of data parallelism."""

from collections.abc import Callable

import numpy as np

from impala.distributed.collectives import Group, GroupAllReduce
from impala.distributed.messages import Restore, Update
from impala.learner.data.buffer import Batch
from impala.learner.interface import Learner, LearnerState, Weights
from impala.learner.metric_sums import MetricSums
from impala.stats import Progress


class DataParallelLearner:
    """Wraps rank 0's learner, and has every other rank do what it does.

    `local` must have been built with `all_reduce`, through which its gradients meet those of the other ranks.
    `share_size` is the number of unrolls in one rank's share of a batch.
    """

    def __init__(self, local: Learner, group: Group, all_reduce: GroupAllReduce, share_size: int) -> None:
        self._local = local
        self._group = group
        self._all_reduce = all_reduce
        self._share_size = share_size

    def update(self, batch: Batch, progress: Progress, should_stop: Callable[[], bool] | None = None) -> MetricSums:
        """Train on every rank's share. It ignores `should_stop`, because the others could not stop with it."""
        command = Update(frames=progress.frames, updates=progress.updates, warm_up=progress.warm_up)
        self._group.tell_others(command)
        with self._group.in_lockstep():
            return update_on_share(self._local, self._all_reduce, batch, self._share_size, progress)

    def weights(self) -> Weights:
        return self._local.weights()

    def state(self) -> LearnerState:
        return self._local.state()

    def restore(self, state: LearnerState) -> None:
        self._local.restore(state)
        self.send_state()

    def send_state(self) -> None:
        """Make every other rank's state equal to this one's."""
        self._group.tell_others(Restore())
        with self._group.in_lockstep():
            self._group.broadcast(self._local.state().tensors)


def update_on_share(
    local: Learner, all_reduce: GroupAllReduce, share: Batch, share_size: int, progress: Progress
) -> MetricSums:
    """Do one rank's part of an update. Every rank calls this at the same time.

    A rank whose share is empty must still join each all-reduce, and apply each step. So it goes through the update with
    a placeholder of the usual shape, whose gradients and statistics the all-reduce replaces with zeros.
    """
    has_data = len(share.slots) > 0
    all_reduce.has_data = has_data
    if not has_data:
        share = share._replace(slots=np.zeros(share_size, int))
    return local.update(share, progress)
