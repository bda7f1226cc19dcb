"""Maps a Gymnasium observation space to the flat, named arrays that an agent takes."""

from collections.abc import Iterator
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
    """One array of an observation: where it is, what the agent takes it as, and how the env gives it."""

    path: Path
    input: Input
    space: spaces.Space[Any]
    channel_axis: int | None = None  # Of an image that has one.
    start: NDArray[Any] | None = None  # Of each discrete entry.

    def find(self, observation: Any) -> NDArray[Any]:
        for key in self.path:
            observation = observation[key]
        return np.asarray(observation)

    def read(self, observation: Any) -> NDArray[Any]:
        value = self.find(observation)
        if self.channel_axis is not None:
            return np.moveaxis(value, self.channel_axis, -1)
        value = value.reshape(self.input.shape)
        return value if self.start is None else value.astype(np.int64) - self.start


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
            yield _discrete(path, space, np.ravel(space.n), np.ravel(space.start))
        case spaces.MultiDiscrete():
            yield _discrete(path, space, space.nvec.ravel(), space.start.ravel())
        case spaces.Box() if len(space.shape) in (2, 3) and sorted(space.shape)[-2] >= MIN_IMAGE_SIDE:
            yield _image(path, space)
        case spaces.Box() | spaces.MultiBinary():
            yield Leaf(path, Input(kind="vector", shape=(int(np.prod(space.shape)),), dtype="float32"), space)


def _discrete(path: Path, space: spaces.Space[Any], classes: NDArray[Any], start: NDArray[Any]) -> Leaf:
    if (total := sum(classes.tolist())) > MAX_CLASSES:
        raise UsageError(f"a discrete observation with {total} values is over the limit of {MAX_CLASSES}; use a Box")
    item = Input(kind="discrete", shape=classes.shape, dtype="int64", classes=tuple(classes.tolist()))
    return Leaf(path, item, space, start=start.astype(np.int64))


def _image(path: Path, space: spaces.Box) -> Leaf:
    shape, axis = [*space.shape, 1], None
    if len(space.shape) == 3:
        shape = list(space.shape)
        axis = 2 if shape[2] == min(shape) else shape.index(min(shape))  # The channels are the shortest axis.
        shape.append(shape.pop(axis))
    span = float(space.high.max()) - float(space.low.min())
    dtype: Literal["uint8", "float32"] = "uint8" if space.dtype in (np.uint8, np.bool_) else "float32"
    item = Input(kind="image", shape=tuple(shape), dtype=dtype, span=span if 0 < span < 2**17 else 1.0)
    return Leaf(path, item, space, channel_axis=axis)
