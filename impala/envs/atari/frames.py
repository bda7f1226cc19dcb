"""Atari's preprocessing: the brighter of the last two screens, in grey, shrunk to a square by averaging over areas.

Two screens are pooled because sprites flicker. The result is within one grey level of ale-py's vector env.
"""

from typing import Any, Protocol

import numpy as np
from ale_py import ALEInterface
from numpy.typing import NDArray

from impala import native

_UNKNOWN = -1  # In a palette.
_ALL_SPANS = 0xFFFF


class Frames(Protocol):
    def capture(self, which: int) -> None:
        """Keep the emulator's present screen as screen 0 or screen 1."""

    def frame(self) -> NDArray[np.uint8]:
        """Return the frame of those two screens. It holds until the next call."""


def make_frames(ale: ALEInterface, side: int) -> Frames:
    return NativeFrames(ale, side) if native.IS_BUILT else NumPyFrames(ale, side)


class NumPyFrames:
    """The plain way, for machines with no compiler, and for the tests to compare with."""

    def __init__(self, ale: ALEInterface, side: int) -> None:
        self._ale = ale
        height, width = ale.getScreenDims()
        self._greys = np.zeros((2, height, width), np.uint8)
        self._shrink_height = _Shrinker(height, side)
        self._shrink_width = _Shrinker(width, side)

    def capture(self, which: int) -> None:
        self._ale.getScreenGrayscale(self._greys[which])

    def frame(self) -> NDArray[np.uint8]:
        shrunk = self._shrink_width(self._shrink_height(self._greys.max(0)).T).T
        frame: NDArray[np.uint8] = shrunk.round().astype(np.uint8, order="C")
        return frame


class NativeFrames:
    """Converts and shrinks only the parts of the screen that have changed."""

    def __init__(self, ale: ALEInterface, side: int) -> None:
        self._ale = ale
        self._side = side
        size = ale.getScreenDims()
        self._screen = np.zeros(size, np.uint8)  # The emulator gives a colour's index for each pixel.
        self._screens = list(np.zeros((2, *size), np.uint8))
        self._greys = list(np.zeros((2, *size), np.uint8))
        self._stale = np.zeros(size[0], np.uint16)  # For each line, a bit for each span that the frame lags behind.
        self._frame = np.zeros((side, side), np.uint8)
        # The emulator does not give out its palette, so each colour's grey is looked up when it first appears.
        self._palette = np.full(256, _UNKNOWN, np.int16)
        self._learn_colours(0)
        self._learn_colours(1)

    def capture(self, which: int) -> None:
        self._ale.getScreen(self._screen)
        previous = self._screens[which]
        if not native.kernels.to_grey(self._screen, self._palette, previous, self._greys[which], self._stale):
            self._learn_colours(which)

    def frame(self) -> NDArray[np.uint8]:
        native.kernels.shrink(self._greys[0], self._greys[1], self._stale, self._frame, self._side)
        return self._frame

    def _learn_colours(self, which: int) -> None:
        self._ale.getScreen(self._screens[which])
        self._ale.getScreenGrayscale(self._greys[which])
        self._palette[self._screens[which]] = self._greys[which]
        self._stale.fill(_ALL_SPANS)


class _Shrinker:
    """Averages an image's rows down to fewer, from the few old rows that each new one covers.

    A matrix product would do the same on the threads of NumPy's BLAS, which wait long for each other on a busy machine.
    """

    def __init__(self, old_size: int, new_size: int) -> None:
        weights = _area_weights(old_size, new_size)
        most_covered = np.count_nonzero(weights, axis=1).max()
        self._rows = weights.argsort(axis=1)[:, -most_covered:]
        self._weights = np.take_along_axis(weights, self._rows, axis=1)

    def __call__(self, image: NDArray[Any]) -> NDArray[np.float32]:
        covered = image[self._rows].astype(np.float32, copy=False)
        shrunk: NDArray[np.float32] = np.einsum("nc,ncx->nx", self._weights, covered)
        return shrunk


def _area_weights(old_size: int, new_size: int) -> NDArray[np.float32]:
    """Return how much of each new pixel each old one covers, along one side, as [new_size, old_size]."""
    edges = np.linspace(0, old_size, new_size + 1)[:, None]
    covered = np.diff(np.clip(edges - np.arange(old_size), 0, 1), axis=0)
    return (covered * new_size / old_size).astype(np.float32)
