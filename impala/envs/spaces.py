"""Maps a Gymnasium observation space to the flat, named arrays that an agent takes."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from impala.errors import UsageError
from impala.layout import Input

MIN_IMAGE_SIDE = 36  # The least that every image torso can take; smaller grids are flattened.
MAX_CLASSES = 65_536

Path = tuple[str | int, ...]


class Leaf(NamedTuple):
    """One array of an observation: where it is, what it is, and how to arrange it."""

    path: Path
    input: Input
    arrange: Callable[[NDArray[Any]], NDArray[Any]]

    def read(self, observation: Any) -> NDArray[Any]:
        for key in self.path:
            observation = observation[key]
        return self.arrange(np.asarray(observation))


def observation_leaves(space: spaces.Space[Any]) -> dict[str, Leaf]:
    """Name each array in the space. Parts that are no array, such as text, are left out."""
    leaves = {".".join(map(str, leaf.path)) or "observation": leaf for leaf in _walk(space, ())}
    if not leaves:
        raise UsageError(f"cannot learn from observations of {space}; use Box, Discrete, or a Dict or Tuple of them")
    return leaves


def _walk(space: spaces.Space[Any], path: Path) -> Iterator[Leaf]:
    match space:
        case spaces.Dict():
            for key, child in space.spaces.items():
                yield from _walk(child, (*path, key))
        case spaces.Tuple():
            for index, child in enumerate(space.spaces):
                yield from _walk(child, (*path, index))
        case spaces.Discrete():
            yield _discrete(path, np.ravel(space.n), np.ravel(space.start))
        case spaces.MultiDiscrete():
            yield _discrete(path, space.nvec.ravel(), space.start.ravel())
        case spaces.Box() if len(space.shape) in (2, 3) and sorted(space.shape)[-2] >= MIN_IMAGE_SIDE:
            yield _image(path, space)
        case spaces.Box() | spaces.MultiBinary():
            yield Leaf(path, Input(kind="vector", shape=(int(np.prod(space.shape)),), dtype="float32"), np.ravel)


def _discrete(path: Path, classes: NDArray[Any], start: NDArray[Any]) -> Leaf:
    if (total := sum(classes.tolist())) > MAX_CLASSES:
        raise UsageError(f"a discrete observation with {total} values is over the limit of {MAX_CLASSES}; use a Box")
    item = Input(kind="discrete", shape=classes.shape, dtype="int64", classes=tuple(classes.tolist()))
    offset = start.astype(np.int64)
    return Leaf(path, item, lambda value: value.ravel().astype(np.int64) - offset)


def _image(path: Path, space: spaces.Box) -> Leaf:
    def arrange(image: NDArray[Any]) -> NDArray[Any]:
        """Put the channels, which are the shortest axis, last."""
        if image.ndim == 2:
            return image[..., None]
        return image if image.shape[2] == min(image.shape) else np.moveaxis(image, int(np.argmin(image.shape)), -1)

    span = float(space.high.max()) - float(space.low.min())
    dtype: Literal["uint8", "float32"] = "uint8" if space.dtype in (np.uint8, np.bool_) else "float32"
    item = Input(kind="image", shape=arrange(space.low).shape, dtype=dtype, span=span if 0 < span < 2**17 else 1.0)
    return Leaf(path, item, arrange)
