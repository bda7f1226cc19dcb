"""The learner's side: all the steps of a minibatch at once, with gradients."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from impala.nets.delta_conv.layers import Layers, as_linear

_PIECE = 1024  # Patches for each thread at a time: they stay in the cache, and are worth a call.


class OverTime(Layers):
    """A table has rows only for what changed, and an index says which row each place and step uses."""

    def __call__(self, images: Tensor) -> Tensor | None:
        """Map [T, B, H, W, 4] to [T × B, features], or return None to leave it to the plain layers."""
        pixels = self._pixels(images)
        steps, width = pixels.shape[:2]
        # With time as the last axis, and every first step counted as a change, a running count finds the latest row.
        changed = np.ones((self._places, width, steps), bool)
        changed[..., 1:] = self._differences(pixels[1:], pixels[:-1]).T
        if (changes := self._spread(changed.reshape(self._places, -1))) is None:
            return None
        count = steps * width
        order = np.arange(count).reshape(steps, width).T.ravel()
        indexes = [changed.cumsum(dtype=np.int32) - 1 for changed in changes]

        place, image = np.divmod(np.flatnonzero(changes[0]), count)
        table = torch.from_numpy(self._runs(pixels, order[image], place, *self._standardizer()))
        timer = zip(self._convolutions, self._windows, indexes[:-1], changes[1:], strict=True)
        for layer, windows, index, changed in timer:
            place, image = np.divmod(np.flatnonzero(changed), count)
            rows = torch.from_numpy(index.take((windows * count).take(place, 0) + image[:, None]))
            table = _Convolve.apply(table, rows, *as_linear(layer)).relu_()
        rows = torch.from_numpy(indexes[-1].reshape(-1, count).T[order.argsort()])
        features: Tensor = self._torso.dense(_Gather.apply(table, rows))
        return features


def _gather(table: Tensor, rows: Tensor) -> Tensor:
    """Lay a table's rows end to end: [N, k] numbers give [N, k × channels]."""
    return table.index_select(0, rows.flatten()).view(len(rows), -1)


def _scatter(gradient: Tensor, rows: Tensor, size: int) -> Tensor:
    """The gradient of `_gather`. Sorting and then summing takes half the time of torch's `index_add`."""
    rows = rows.flatten()
    starts = functional.pad(rows.bincount(minlength=size).cumsum(0), (1, 0))
    parts = gradient.reshape(len(rows), -1)
    return functional.embedding_bag(rows.argsort(), parts, starts, mode="sum", include_last_offset=True)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor, rows: Tensor) -> Tensor:
        context.rows, context.size = rows, len(table)
        return _gather(table, rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _scatter(gradient, context.rows, context.size), None


class _Convolve(torch.autograd.Function):
    """A linear layer on gathered patches. They are gathered piece by piece, and again for the gradient, never whole."""

    @staticmethod
    def forward(context: Any, table: Tensor, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(table, rows, weight)
        output, transposed, size = table.new_empty(len(rows), len(weight)), weight.T, _PIECE * torch.get_num_threads()
        for piece, out in zip(rows.split(size), output.split(size), strict=True):
            torch.addmm(bias, _gather(table, piece), transposed, out=out)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor, Tensor]:
        table, rows, weight = context.saved_tensors
        of_weight, size = torch.zeros_like(weight), _PIECE * torch.get_num_threads()
        for piece, part in zip(rows.split(size), gradient.T.split(size, 1), strict=True):
            of_weight.addmm_(part, _gather(table, piece))
        of_table = _scatter(gradient @ weight, rows, len(table)) if context.needs_input_grad[0] else None
        return of_table, None, of_weight, gradient.sum(0)
