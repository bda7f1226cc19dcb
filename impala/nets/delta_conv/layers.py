"""Finds where a picture changed, and which outputs of each layer the changes reach."""

from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor, nn

from impala.nets.normalizers import Normalizer
from impala.nets.torsos import ImageTorso
from impala.spec import STACK

Array = NDArray[Any]

RUN = 4  # The pixels in a run. It is the first convolution's stride, and four flags are also one int32.
_MOST_CHANGED = 0.4  # Above this share of the first convolution's places, the plain layers are faster.


class DeltaLayers:
    """Reads a normaliser and one of the plain torsos, for stacked images. It owns no parameters."""

    def __init__(self, normalizer: Normalizer, torso: ImageTorso) -> None:
        self._normalizer = normalizer
        self._torso = torso
        self._convolutions = [layer for layer in torso.convolutions if isinstance(layer, nn.Conv2d)]
        _, height, width = normalizer.shape
        self._width = width - width % RUN  # The first convolution never reaches the remaining pixels.
        self._places = height * self._width // RUN
        self._windows = _find_windows(self._convolutions, height, self._width // RUN)

    def _pixels(self, images: Tensor) -> Array:  # [..., H, W, 4] bytes to [..., H, W] int32
        """Read each pixel's stack as one number, so that one comparison covers all four frames."""
        cropped = np.ascontiguousarray(images.numpy()[..., : self._width, :])
        return cropped.view(np.int32)[..., 0]

    def _changed_runs(self, now: Array, before: Array) -> Array:  # [..., H, W] to [..., places]
        changed: Array = (now != before).view(np.int32) != 0
        return changed.reshape(*changed.shape[:-2], self._places)

    def _propagate(self, changed_runs: Array) -> list[Array] | None:
        """Return what has changed in each table, [places, N], or None if that is too much for any gain."""
        changes = [changed_runs]
        for windows in self._windows:
            changes.append(np.logical_or.reduce(changes[-1].take(windows.T, 0)))
        if np.count_nonzero(changes[1]) > _MOST_CHANGED * changes[1].size:
            return None
        return changes

    def _run_statistics(self) -> tuple[Array, Array]:
        """Return the normaliser's mean and scale for each run."""
        mean = self._normalizer.mean.numpy()[:, : self._width]
        scale = self._normalizer.scale.numpy()[:, : self._width]
        return mean.reshape(-1, RUN * STACK), scale.reshape(-1, RUN * STACK)

    def _normalized_runs(self, pixels: Array, image: Array, place: Array, mean: Array, scale: Array) -> Array:
        """Return the runs at these places of these images, as the normaliser would give them."""
        raw = pixels.view(np.uint8).reshape(-1, RUN * STACK)
        runs: Array = raw.take(image * self._places + place, 0).astype(np.float32)
        runs -= mean.take(place, 0)
        runs *= scale.take(place, 0)
        runs.clip(-Normalizer.LIMIT, Normalizer.LIMIT, out=runs)
        return runs


def as_linear(layer: nn.Conv2d) -> tuple[Tensor, Tensor]:
    """Return a convolution's weight as [outputs, the values of a patch], and its bias."""
    weight = layer.weight.permute(0, 2, 3, 1).flatten(1).float()
    return weight, cast(Tensor, layer.bias).float()


def _find_windows(convolutions: list[nn.Conv2d], rows: int, columns: int) -> list[Array]:
    """Return for each convolution, as [places, k], the places of the layer before that each output is made from."""
    found = []
    place_width = RUN  # The pixels in a place, which is a run in the input and a single one after that.
    for layer in convolutions:
        size = layer.kernel_size[0]
        stride = layer.stride[0]
        places = np.arange(rows * columns).reshape(rows, columns)
        windows = sliding_window_view(places, (size, size // place_width))[::stride, :: stride // place_width]
        rows, columns = windows.shape[:2]
        place_width = 1
        found.append(windows.reshape(rows * columns, -1))
    return found
