"""Convolutions that are computed only where the picture has changed since the step before.

Most of a game's screen stands still, and a convolution of the same pixels gives the same numbers. The result is that of
the plain layers, gradients included; only the order of the sums differs. It is for a CPU: a GPU does the whole picture
faster than it could find what to skip.

A layer's outputs are rows of a table, one for each *place* in an image. The first table holds runs of four pixels.
"""

from typing import Any, cast

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from impala.layout import STACK
from impala.nets.inputs import Normalizer
from impala.nets.torsos import ImageTorso

Array = NDArray[Any]

_RUN = 4  # Pixels: the first convolution's stride. Four flags are also one int32.
_MOST_CHANGED = 0.4  # Above this share of the first convolution's places, the plain layers are faster.
_CALLS_A_START = 1000  # A running sum gathers rounding errors, about 1e-7 a call.
_PIECE = 256  # Patches that stay in one core's cache.


class _Layers:
    """A normaliser and one of the plain torsos, on stacked images. It owns no parameters."""

    def __init__(self, normalizer: Normalizer, torso: ImageTorso) -> None:
        self._normalizer = normalizer
        self._torso = torso
        self._convolutions = [layer for layer in torso.convolutions if isinstance(layer, nn.Conv2d)]
        _, height, width = normalizer.shape
        self._width = width - width % _RUN  # The first convolution never reaches the rest.
        self._places = height * self._width // _RUN

        # For each convolution, [places, k]: the places of the layer before that each output is made from.
        self._windows: list[Array] = []
        grid, across = (height, self._width // _RUN), _RUN
        for layer in self._convolutions:
            size, stride = layer.kernel_size[0], layer.stride[0]
            places = np.arange(grid[0] * grid[1]).reshape(grid)
            windows = sliding_window_view(places, (size, size // across))[::stride, :: stride // across]
            grid, across = windows.shape[:2], 1
            self._windows.append(windows.reshape(grid[0] * grid[1], -1))

    def _pixels(self, images: Tensor) -> Array:  # [..., H, W, 4] bytes to [..., H, W] int32
        return np.ascontiguousarray(images.numpy()[..., : self._width, :]).view(np.int32)[..., 0]

    def _differences(self, now: Array, before: Array) -> Array:  # [..., H, W] to [..., places]
        differ: Array = (now != before).view(np.int32) != 0
        return differ.reshape(*differ.shape[:-2], self._places)

    def _spread(self, changed: Array) -> list[Array] | None:
        """Say for each table, [places, N], what has changed; or return None if that is too much to gain from."""
        changes = [changed]
        for windows in self._windows:
            changes.append(changes[-1].take(windows.T, 0).any(0))
        return changes if np.count_nonzero(changes[1]) <= _MOST_CHANGED * changes[1].size else None

    def _standardizer(self) -> tuple[Array, Array]:
        """Return the mean and the scale of each run."""
        mean, scale = (
            part.numpy()[:, : self._width].reshape(-1, _RUN * STACK) for part in self._normalizer.mean_and_scale()
        )
        return mean, scale

    def _runs(self, pixels: Array, image: Array, place: Array, mean: Array, scale: Array) -> Array:
        runs = pixels.view(np.uint8).reshape(-1, _RUN * STACK).take(image * self._places + place, 0).astype(np.float32)
        runs -= mean.take(place, 0)
        runs *= scale.take(place, 0)
        return runs.clip(-Normalizer.LIMIT, Normalizer.LIMIT, out=runs)


class OverTime(_Layers):
    """For the learner. A table has rows only for what changed, and an index says which row each place and step uses."""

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
        for layer, windows, index, changed in zip(
            self._convolutions, self._windows, indexes, changes[1:], strict=False
        ):
            place, image = np.divmod(np.flatnonzero(changed), count)
            rows = torch.from_numpy(index.take((windows * count).take(place, 0) + image[:, None]))
            table = _Convolve.apply(table, rows, _matrix(layer), layer.bias).relu_()
        rows = torch.from_numpy(indexes[-1].reshape(-1, count).T[order.argsort()])
        features: Tensor = self._torso.dense(_Gather.apply(table, rows))
        return features


class StepByStep(_Layers):
    """For an actor. It keeps whole tables, and overwrites what changed since its last call.

    It uses NumPy where it can: the emulator leaves the caches cold, and a call to torch then costs 10 to 20 µs.
    """

    def __init__(self, normalizer: Normalizer, torso: ImageTorso) -> None:
        super().__init__(normalizer, torso)
        self._linear, self._after_linear = cast(nn.Linear, torso.dense[0]), torso.dense[1:]
        self._before = np.empty(0, np.int32)  # The pixels of the last call.
        self._calls_left = 0  # Until the tables are made anew.

    def forget(self) -> None:
        """Call it when the weights have changed."""
        self._calls_left = 0

    def __call__(self, images: Tensor) -> Tensor | None:
        """Map [1, B, H, W, 4] to [B, features], or return None to leave it to the plain layers."""
        pixels = self._pixels(images)[0]
        count = len(pixels)
        if self._before.shape != pixels.shape:
            self._before, self._calls_left = pixels.copy(), 0
        changes = self._spread(self._differences(pixels, self._before).T)
        self._before[:] = pixels
        if changes is None:
            self.forget()
            return None
        if not self._calls_left:
            self._start(count)
            changes = [np.ones_like(changed) for changed in changes]
        self._calls_left -= 1

        where = np.flatnonzero(changes[0])
        place, image = np.divmod(where, count)
        rows = self._runs(pixels, image, place, *self._statistics)
        for (table, sources, weight, bias), changed in zip(self._stages, changes[1:], strict=True):
            table[where] = rows
            where = np.flatnonzero(changed)
            patches = table.take(sources.take(where, 0), 0)
            rows = patches.reshape(len(where), len(weight)) @ weight
            rows += bias
            np.maximum(rows, 0, out=rows)
        return self._add_changes(rows, *np.divmod(where, count))

    def _add_changes(self, rows: Array, place: Array, image: Array) -> Tensor:
        """The linear layer is too large for the cache, so read only the weights of the inputs that differ."""
        change = np.zeros_like(self._inputs)
        change[image, place] = rows - self._inputs[image, place]
        self._inputs[image, place] = rows
        found, size = np.flatnonzero(change != 0), change[0].size
        starts = found.searchsorted(np.arange(0, change.size, size))
        inputs, starts, amounts = map(torch.from_numpy, (found % size, starts, change.take(found)))
        self._sums += functional.embedding_bag(inputs, self._columns, starts, mode="sum", per_sample_weights=amounts)
        features: Tensor = self._after_linear(self._sums)
        return features

    def _start(self, count: int) -> None:
        self._calls_left = _CALLS_A_START
        self._statistics = self._standardizer()
        self._stages = []
        places, channels = self._places, _RUN * STACK
        for layer, windows in zip(self._convolutions, self._windows, strict=True):
            table = np.empty((places * count, channels), np.float32)
            places, channels = len(windows), layer.out_channels
            sources = (windows[:, None] * count + np.arange(count)[:, None]).reshape(places * count, -1)
            self._stages.append(
                (table, sources, _matrix(layer).T.contiguous().numpy(), cast(Tensor, layer.bias).numpy())
            )
        self._inputs = np.zeros((count, places, channels), np.float32)
        self._columns = self._linear.weight.T.contiguous()
        self._sums = self._linear.bias.repeat(count, 1)


def _matrix(layer: nn.Conv2d) -> Tensor:  # [outputs, the values of a patch]
    return layer.weight.permute(0, 2, 3, 1).flatten(1)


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
