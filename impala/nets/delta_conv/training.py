"""Delta convolution for the learner: all the steps of a minibatch at once, with gradients."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from impala.nets.delta_conv.layers import DeltaLayers, as_linear

_PATCHES_PER_THREAD = 1024  # This many at a time stay in the cache, and are still worth a call.


class OverTime(DeltaLayers):
    """A table has rows only for what changed, and an index says which row each place uses at each step."""

    def __call__(self, images: Tensor) -> Tensor | None:
        """Map [T, B, H, W, 4] to [T × B, features], or return None to leave the images to the plain layers."""
        pixels = self._pixels(images)
        steps, width = pixels.shape[:2]
        count = steps * width
        # Time is the last axis, and every first step counts as a change. A running count of the changes therefore
        # gives each place's latest row.
        changed_runs = np.ones((self._places, width, steps), bool)
        changed_runs[..., 1:] = self._changed_runs(pixels[1:], pixels[:-1]).T
        changes = self._propagate(changed_runs.reshape(self._places, -1))
        if changes is None:
            return None
        indexes = [changed.cumsum(dtype=np.int32) - 1 for changed in changes]
        time_major = np.arange(count).reshape(steps, width).T.ravel()  # Each image's position in `images`.

        place, image = np.divmod(np.flatnonzero(changes[0]), count)
        table = torch.from_numpy(self._normalized_runs(pixels, time_major[image], place, *self._run_statistics()))
        layers = zip(self._convolutions, self._windows, indexes[:-1], changes[1:], strict=True)
        for layer, windows, index, changed in layers:
            place, image = np.divmod(np.flatnonzero(changed), count)
            sources = (windows * count).take(place, 0) + image[:, None]
            rows = torch.from_numpy(index.take(sources))
            table = _Convolve.apply(table, rows, *as_linear(layer)).relu_()

        rows = torch.from_numpy(indexes[-1].reshape(-1, count).T[time_major.argsort()])
        features: Tensor = self._torso.dense(_Gather.apply(table, rows))
        return features


def _gather(table: Tensor, rows: Tensor) -> Tensor:
    """Lay a table's rows end to end: [N, k] row numbers give [N, k × channels]."""
    return table.index_select(0, rows.flatten()).view(len(rows), -1)


def _scatter(gradient: Tensor, rows: Tensor, size: int) -> Tensor:
    """Return the gradient of `_gather`. Sorting and then summing takes half the time of torch's `index_add`."""
    rows = rows.flatten()
    starts = functional.pad(rows.bincount(minlength=size).cumsum(0), (1, 0))
    parts = gradient.reshape(len(rows), -1)
    return functional.embedding_bag(rows.argsort(), parts, starts, mode="sum", include_last_offset=True)


def _piece_size() -> int:
    return _PATCHES_PER_THREAD * torch.get_num_threads()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor, rows: Tensor) -> Tensor:
        context.rows = rows
        context.size = len(table)
        return _gather(table, rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _scatter(gradient, context.rows, context.size), None


class _Convolve(torch.autograd.Function):
    """A linear layer on gathered patches. They are gathered piece by piece, and again for the gradient, never whole."""

    @staticmethod
    def forward(context: Any, table: Tensor, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(table, rows, weight)
        output = table.new_empty(len(rows), len(weight))
        transposed = weight.T
        size = _piece_size()
        for piece, piece_output in zip(rows.split(size), output.split(size), strict=True):
            torch.addmm(bias, _gather(table, piece), transposed, out=piece_output)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor, Tensor]:
        table, rows, weight = context.saved_tensors
        weight_grad = torch.zeros_like(weight)
        size = _piece_size()
        for piece, piece_grad in zip(rows.split(size), gradient.T.split(size, 1), strict=True):
            weight_grad.addmm_(piece_grad, _gather(table, piece))
        table_grad = None
        if context.needs_input_grad[0]:
            table_grad = _scatter(gradient @ weight, rows, len(table))
        return table_grad, None, weight_grad, gradient.sum(0)
