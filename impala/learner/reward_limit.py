"""Keeps one enormous reward, such as a simulator's glitch, from ruining a run.

Unclipped, such a reward would set the value's scale. All real rewards would then be too small to learn from, for far
longer than most runs last.
"""

import math

import torch
from torch import Tensor, nn

from impala.nets.all_reduce import AllReduce
from impala.spec import TASK
from impala.unroll import Unroll

_GROWTH = 4  # The size that is taken for real grows by at most this factor with each batch.
_HEADROOM = 256  # The limit is this many times that size.

# Rewards are counted in bins, by the next power of two. Counts can be summed over learners, which a maximum cannot.
_MAX_EXPONENT = 64
_BINS = 2 * _MAX_EXPONENT + 1


class RewardLimit(nn.Module):
    """Clamps the rewards of each task to about a thousand times the largest in earlier batches.

    Ordinary rewards never come near the limit, and pass unchanged. A clamped reward still outweighs a thousand
    ordinary ones, and every batch that has one raises the limit fourfold. So if it is real and comes again, it soon
    counts in full.
    """

    size: Tensor  # [tasks]; the largest reward that is taken for real, or 0 before the task's first reward
    _limit: Tensor  # [tasks]
    _bin_sizes: Tensor  # [bins]

    def __init__(self, tasks: int, all_reduce: AllReduce) -> None:
        super().__init__()
        self._tasks = tasks
        self._all_reduce = all_reduce
        self.register_buffer("size", torch.zeros(tasks))
        self.register_buffer("_limit", torch.full((tasks,), math.inf), persistent=False)
        self.register_buffer("_bin_sizes", 2.0 ** (torch.arange(_BINS) - _MAX_EXPONENT), persistent=False)

    def forward(self, reward: Tensor, minibatch: Unroll) -> Tensor:  # [T, B]
        limit = self._limit[minibatch.observation[TASK][0]] if self._tasks > 1 else self._limit
        return reward.clamp(-limit, limit)

    def update(self, rewards: Tensor, task: Tensor) -> None:  # [T, B] and [B]
        """Set the limits for a batch, given its fresh rewards. Call it once for each batch, before training on it."""
        counts = self._histogram(rewards, task)
        largest = ((counts > 0) * self._bin_sizes).amax(1)
        known = self.size.where(self.size > 0, self._median(counts))
        grown = largest.clamp(known, _GROWTH * known)
        self.size.copy_(grown.where(largest > 0, self.size))
        self._limit.copy_(_HEADROOM * grown)

    def _histogram(self, rewards: Tensor, task: Tensor) -> Tensor:  # [tasks, bins]
        """Count the rewards that are not zero, over all learners."""
        magnitude = rewards.abs()
        exponent = magnitude.log2().ceil().nan_to_num().clamp(-_MAX_EXPONENT, _MAX_EXPONENT)
        bins = task * _BINS + exponent.long() + _MAX_EXPONENT
        counts = rewards.new_zeros(self._tasks * _BINS)
        counts.index_add_(0, bins.flatten(), (magnitude > 0).float().flatten())
        return self._all_reduce.sum(counts).view(self._tasks, _BINS)

    def _median(self, counts: Tensor) -> Tensor:  # [tasks]
        """Return what a task's first rewards are measured against.

        One imaginary reward of 1 joins them, so that a lone first reward is not taken for the usual size.
        """
        cumulative = (counts + (self._bin_sizes == 1)).cumsum(1)
        bins_below = (2 * cumulative < cumulative[:, -1:]).sum(1)
        return self._bin_sizes[bins_below]
