"""Where a picture changed, and which outputs of each layer that reaches."""

from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor, nn

from impala.nets.encoders import ImageTorso
from impala.nets.normalizers import Normalizer
from impala.spec import STACK

Array = NDArray[Any]

RUN = 4  # Pixels: the first convolution's stride. Four flags are also one int32.
_MOST_CHANGED = 0.4  # Above this share of the first convolution's places, the plain layers are faster.


class Layers:
    """A normaliser and one of the plain torsos, on stacked images. It owns no parameters."""

    def __init__(self, normalizer: Normalizer, torso: ImageTorso) -> None:
        self._normalizer = normalizer
        self._torso = torso
        self._convolutions = [layer for layer in torso.convolutions if isinstance(layer, nn.Conv2d)]
        _, height, width = normalizer.shape
        self._width = width - width % RUN  # The first convolution never reaches the rest.
        self._places = height * self._width // RUN

        # For each convolution, [places, k]: the places of the layer before that each output is made from.
        self._windows: list[Array] = []
        grid, across = (height, self._width // RUN), RUN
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
            changes.append(np.logical_or.reduce(changes[-1].take(windows.T, 0)))
        return changes if np.count_nonzero(changes[1]) <= _MOST_CHANGED * changes[1].size else None

    def _standardizer(self) -> tuple[Array, Array]:
        """Return the mean and the scale of each run."""
        parts = self._normalizer.mean, self._normalizer.scale
        mean, scale = (part.numpy()[:, : self._width].reshape(-1, RUN * STACK) for part in parts)
        return mean, scale

    def _runs(self, pixels: Array, image: Array, place: Array, mean: Array, scale: Array) -> Array:
        raw = pixels.view(np.uint8).reshape(-1, RUN * STACK)
        runs: Array = raw.take(image * self._places + place, 0).astype(np.float32)
        runs -= mean.take(place, 0)
        runs *= scale.take(place, 0)
        runs.clip(-Normalizer.LIMIT, Normalizer.LIMIT, out=runs)
        return runs


def as_linear(layer: nn.Conv2d) -> tuple[Tensor, Tensor]:
    """Return its weight, [outputs, the values of a patch], and its bias."""
    return layer.weight.permute(0, 2, 3, 1).flatten(1).float(), cast(Tensor, layer.bias).float()
