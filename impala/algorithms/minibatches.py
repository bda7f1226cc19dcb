"""Deals a batch out in short runs of steps, which mix more envs and moments than whole unrolls do."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from impala.config.schema import OptimConfig
from impala.trajectory import Unroll


class Dealer:
    """With `optim.replay`, one pass is over the batch and the rest over earlier ones, all mixed together.

    That is LASER's recipe (Schmitt et al. 2019, arXiv:1909.11583): fresh steps in every minibatch keep V-trace sound.
    """

    def __init__(self, optim: OptimConfig, is_recurrent: bool, seed: int) -> None:
        self._optim = optim
        self._is_recurrent = is_recurrent
        self._generator = torch.Generator().manual_seed(seed)
        self._kept: Unroll | None = None  # The latest batches side by side, each in a slot that is later reused.
        self._batches = 0

    def deal(self, batch: Unroll) -> Iterator[Unroll]:
        """Yield the minibatches of every pass over a restacked batch."""
        optim, (steps, width) = self._optim, batch.valid.shape
        longest = steps if self._is_recurrent else optim.segment  # The state is known only at row 0.
        segment = next(length for length in range(min(steps, longest), 0, -1) if steps % length == 0)
        runs = steps // segment * width
        count = min(runs, max(1, round(steps * width / optim.minibatch)))

        # A run is numbered slot × runs + its number within the batch.
        if optim.replay and optim.passes > 1:
            source, order = self._with_earlier(batch, runs)
            orders, count = [order], count * optim.passes
        else:
            source, orders = batch, [torch.randperm(runs, generator=self._generator) for _ in range(optim.passes)]
        for order in orders:
            for chosen in order.to(batch.first.device, non_blocking=True).tensor_split(count):
                slot, run = chosen // runs, chosen % runs
                yield source.segments(run // width * segment, slot * width + run % width, segment)

    def _with_earlier(self, batch: Unroll, runs: int) -> tuple[Unroll, Tensor]:
        """Keep the batch. Return all that is kept, and an order with earlier runs after each of the batch's own."""
        slots = 1 + math.ceil(self._optim.replay / batch.valid.numel())
        slot, earlier = self._batches % slots, min(self._batches, slots - 1)
        self._batches += 1
        if self._kept is None:
            self._kept = Unroll.join([batch] * slots)
        place = self._kept.columns(slot * batch.width, (slot + 1) * batch.width)
        for target, value in zip(place.tensors().values(), batch.tensors().values(), strict=True):
            target.copy_(value)

        shape = runs, self._optim.passes - 1
        # At first every slot holds the first batch, so the one before it may be drawn too.
        older = (slot - 1 - torch.randint(max(1, earlier), shape, generator=self._generator)) % slots
        replayed = older * runs + torch.randint(runs, shape, generator=self._generator)
        fresh = slot * runs + torch.randperm(runs, generator=self._generator)
        return self._kept, torch.cat([fresh[:, None], replayed], 1).flatten()
