"""Delta convolution for an actor: one step at a time, with no gradient."""

from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from impala.nets.delta_conv.layers import RUN, Array, DeltaLayers, as_linear
from impala.nets.normalizers import Normalizer
from impala.nets.torsos import ImageTorso
from impala.spec import STACK

_CALLS_BETWEEN_REBUILDS = 1000  # A running sum gathers rounding errors, about 1e-7 with each call.
# After a step with many changes, this many calls go to the plain layers, because a rebuild costs several steps' work.
_PAUSE = 32


class _Convolution(NamedTuple):
    table: Array  # [places × B, channels]; its inputs
    sources: Array  # [outputs × B, k]; the rows of the table that each output is made from
    weight: Tensor  # [k × channels, output channels]
    bias: Tensor


class StepByStep(DeltaLayers):
    """Keeps whole tables, and overwrites what has changed since its last call.

    It uses NumPy where it can, because the emulator leaves the caches cold and a call to torch then costs 10 to 20 µs.
    """

    def __init__(self, normalizer: Normalizer, torso: ImageTorso) -> None:
        super().__init__(normalizer, torso)
        self._linear = cast(nn.Linear, torso.dense[0])
        self._after_linear = torso.dense[1:]
        self._previous_pixels = np.empty(0, np.int32)
        self._calls_until_rebuild = 0
        self._paused_calls = 0
        self._linear_outputs = torch.empty(0)

    def forget(self) -> None:
        """Call this when the weights have changed."""
        self._calls_until_rebuild = 0

    def __call__(self, images: Tensor) -> Tensor | None:
        """Map [1, B, H, W, 4] to [B, features], or return None to leave the images to the plain layers."""
        self._paused_calls = max(0, self._paused_calls - 1)
        if self._paused_calls > 1:
            return None
        pixels = self._pixels(images)[0]
        previous = self._previous_pixels
        self._previous_pixels = pixels.copy()
        if self._paused_calls:  # The last call of a pause only notes the pixels.
            return None
        if previous.shape != pixels.shape:
            previous = pixels
            self.forget()

        changes = self._propagate(self._changed_runs(pixels, previous).T)
        if changes is None:
            self._paused_calls = _PAUSE
            self.forget()
            return None
        if self._calls_until_rebuild == 0:
            self._rebuild(len(pixels))
            changes = [np.ones_like(changed) for changed in changes]
        self._calls_until_rebuild -= 1
        return self._convolve(pixels, changes)

    def _convolve(self, pixels: Array, changes: list[Array]) -> Tensor:
        count = len(pixels)
        where = np.flatnonzero(changes[0])
        place, image = np.divmod(where, count)
        rows = self._normalized_runs(pixels, image, place, *self._statistics)
        for (table, sources, weight, bias), changed in zip(self._layers, changes[1:], strict=True):
            table[where] = rows
            where = np.flatnonzero(changed)
            patches = table.take(sources.take(where, 0), 0).reshape(len(where), len(weight))
            # Torch multiplies, because its threads are held to this process's share of the cores and NumPy's are not.
            rows = torch.addmm(bias, torch.from_numpy(patches), weight).numpy()
            np.maximum(rows, 0, out=rows)
        place, image = np.divmod(where, count)
        return self._update_linear(rows, place, image)

    def _update_linear(self, rows: Array, place: Array, image: Array) -> Tensor:
        """The linear layer is too large for the cache, so read only the weights of the inputs that have changed."""
        change = np.zeros_like(self._linear_inputs)
        change[image, place] = rows - self._linear_inputs[image, place]
        self._linear_inputs[image, place] = rows

        changed = np.flatnonzero(change != 0)
        image_size = change[0].size
        image_starts = changed.searchsorted(np.arange(0, change.size, image_size))
        added = functional.embedding_bag(
            torch.from_numpy(changed % image_size),
            self._linear_columns,
            torch.from_numpy(image_starts),
            mode="sum",
            per_sample_weights=torch.from_numpy(change.take(changed)),
        )
        self._linear_outputs = added.add_(self._linear_outputs)
        features: Tensor = self._after_linear(self._linear_outputs)
        return features

    def _rebuild(self, count: int) -> None:
        """Make empty tables for `count` images, and read the weights anew."""
        self._calls_until_rebuild = _CALLS_BETWEEN_REBUILDS
        self._statistics = self._run_statistics()
        self._layers: list[_Convolution] = []
        places = self._places
        channels = RUN * STACK
        for layer, windows in zip(self._convolutions, self._windows, strict=True):
            table = np.empty((places * count, channels), np.float32)
            places = len(windows)
            channels = layer.out_channels
            sources = (windows[:, None] * count + np.arange(count)[:, None]).reshape(places * count, -1)
            weight, bias = as_linear(layer)
            self._layers.append(_Convolution(table, sources, weight.T.contiguous(), bias))
        self._linear_inputs = np.zeros((count, places, channels), np.float32)
        self._linear_columns = self._linear.weight.T.contiguous().float()
        self._linear_outputs = self._linear.bias.float().repeat(count, 1)
