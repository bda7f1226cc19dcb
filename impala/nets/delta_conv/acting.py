"""An actor's side: one step at a time, with no gradient."""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from impala.nets.delta_conv.layers import RUN, Array, Layers, as_linear
from impala.nets.encoders import ImageTorso
from impala.nets.normalizers import Normalizer
from impala.spec import STACK

_CALLS_A_START = 1000  # A running sum gathers rounding errors, about 1e-7 a call.
_REST = 32  # Calls left to the plain layers after a busy step, for starting again costs several steps' work.


class StepByStep(Layers):
    """It keeps whole tables, and overwrites what changed since its last call.

    It uses NumPy where it can: the emulator leaves the caches cold, and a call to torch then costs 10 to 20 µs.
    """

    def __init__(self, normalizer: Normalizer, torso: ImageTorso) -> None:
        super().__init__(normalizer, torso)
        self._linear, self._after_linear = cast(nn.Linear, torso.dense[0]), torso.dense[1:]
        self._before = np.empty(0, np.int32)  # The pixels of the last call.
        self._calls_left = 0  # Until the tables are made anew.
        self._resting = 0
        self._sums = torch.empty(0)  # The linear layer's output.

    def forget(self) -> None:
        """Call it when the weights have changed."""
        self._calls_left = 0

    def __call__(self, images: Tensor) -> Tensor | None:
        """Map [1, B, H, W, 4] to [B, features], or return None to leave it to the plain layers."""
        self._resting = max(0, self._resting - 1)
        if self._resting > 1:
            return None
        pixels = self._pixels(images)[0]
        count = len(pixels)
        before, self._before = self._before, pixels.copy()
        if self._resting:  # Its last call only notes the pixels.
            return None
        if before.shape != pixels.shape:
            before, self._calls_left = pixels, 0
        if (changes := self._spread(self._differences(pixels, before).T)) is None:
            self._resting, self._calls_left = _REST, 0
            return None
        if not self._calls_left:
            self._start(count)
            changes = [np.ones_like(changed) for changed in changes]
        self._calls_left -= 1

        where = np.flatnonzero(changes[0])
        place, image = np.divmod(where, count)
        rows = self._runs(pixels, image, place, *self._statistics)
        for (table, sources, weight, bias), changed in zip(self._timer, changes[1:], strict=True):
            table[where] = rows
            where = np.flatnonzero(changed)
            patches = table.take(sources.take(where, 0), 0)
            # By torch, whose threads are held to this process's share of the cores; NumPy's are not.
            rows = torch.addmm(bias, torch.from_numpy(patches.reshape(len(where), len(weight))), weight).numpy()
            np.maximum(rows, 0, out=rows)
        return self._add_changes(rows, *np.divmod(where, count))

    def _add_changes(self, rows: Array, place: Array, image: Array) -> Tensor:
        """The linear layer is too large for the cache, so read only the weights of the inputs that differ."""
        change = np.zeros_like(self._inputs)
        change[image, place] = rows - self._inputs[image, place]
        self._inputs[image, place] = rows
        found, size = np.flatnonzero(change != 0), change[0].size
        bounds = found.searchsorted(np.arange(0, change.size, size))
        inputs, starts, amounts = map(torch.from_numpy, (found % size, bounds, change.take(found)))
        added = functional.embedding_bag(inputs, self._columns, starts, mode="sum", per_sample_weights=amounts)
        self._sums = added.add_(self._sums)
        features: Tensor = self._after_linear(self._sums)
        return features

    def _start(self, count: int) -> None:
        self._calls_left = _CALLS_A_START
        self._statistics = self._standardizer()
        self._timer = []
        places, channels = self._places, RUN * STACK
        for layer, windows in zip(self._convolutions, self._windows, strict=True):
            table = np.empty((places * count, channels), np.float32)
            places, channels = len(windows), layer.out_channels
            sources = (windows[:, None] * count + np.arange(count)[:, None]).reshape(places * count, -1)
            weight, bias = as_linear(layer)
            self._timer.append((table, sources, weight.T.contiguous(), bias))
        self._inputs = np.zeros((count, places, channels), np.float32)
        self._columns = self._linear.weight.T.contiguous().float()
        self._sums = self._linear.bias.float().repeat(count, 1)
