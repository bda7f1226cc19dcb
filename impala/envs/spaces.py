"""Maps a Gymnasium observation space to the flat, named arrays that an agent takes."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from impala.errors import UsageError
from impala.spec import STACK, Input

MIN_IMAGE_SIDE = 36  # The least that every image torso can take; smaller grids are flattened.
MAX_CLASSES = 65_536

Path = tuple[str | int, ...]
Space = spaces.Space[Any]


class Leaf(NamedTuple):
    """One array of an observation: where it is, what the agent takes it as, and how the env gives it."""

    path: Path
    input: Input
    space: Space
    axes: tuple[int, ...] = ()  # Of an image with channels, from the end: its height, its width and then the rest.
    start: NDArray[Any] | None = None  # Of each discrete entry.

    def find(self, observation: Any) -> NDArray[Any]:
        for key in self.path:
            observation = observation[key]
        return as_array(observation)

    def read(self, observation: Any, batch: tuple[int, ...] = ()) -> NDArray[Any]:
        """Raises ValueError for what is not of its space, and could be taken in more ways than one."""
        value, shape = self.find(observation), batch + (self.space.shape or ())
        if value.shape != shape or value.dtype != self.space.dtype:
            value = self.conformed(value, shape)
        if self.axes:
            value = value.transpose(*range(len(batch)), *self.axes)
        value = value.reshape(batch + self.input.shape)
        if self.start is not None:
            value = value.astype(np.int64) - self.start
        return value[..., ::-1] if self.input.flipped else value

    def conformed(self, value: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        if value.dtype.kind not in "biuf":
            raise ValueError(f"it is {brief(value.tolist())}, and not numbers")
        is_bent = self.input.kind == "image" and value.ndim > 1 and value.squeeze().shape != _squeezed(shape)
        if value.size != math.prod(shape) or is_bent:
            raise ValueError(f"it has the shape {value.shape}: {brief(value)}")
        if self.input.dtype != "float32" and value.dtype != self.space.dtype:
            least, most, has_fractions = value.min(), value.max(), (value != value // 1).any()
            if has_fractions if self.input.classes else not 0 <= least <= most < 256 or (has_fractions and most <= 1):
                raise ValueError(f"it is {value.dtype}, from {least:g} to {most:g}")
        return value.reshape(shape)


def as_array(value: Any) -> NDArray[Any]:
    if type(value) is np.ndarray:
        return value
    return np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)


def brief(value: object) -> str:
    return " ".join(repr(value).split())[:80]


def walk(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    """Yield the leaves of a space."""
    match space:
        case spaces.Dict():
            for key, child in space.spaces.items():
                yield from walk(child, (*path, key))
        case spaces.Tuple():
            for index, child in enumerate(space.spaces):
                yield from walk(child, (*path, index))
        case _:
            yield path, space


def observation_leaves(space: Space, edition: int = 2, is_atari: bool = False) -> dict[str, Leaf]:
    """Name each array in the space. Parts that are no array, such as text, are left out."""
    found = (_leaf(*pair, edition, is_atari) for pair in walk(space))
    leaves = {".".join(map(str, leaf.path)) or "observation": leaf for leaf in found if leaf}
    if not leaves:
        raise UsageError(f"cannot learn from observations of {space}; use Box, Discrete, or a Dict or Tuple of them")
    return leaves


def _leaf(path: Path, space: Space, edition: int, is_atari: bool) -> Leaf | None:
    most_axes = 4 if edition > 1 else 3
    match space:
        case spaces.Discrete():
            return _discrete(path, space, np.ravel(space.n), np.ravel(space.start))
        case spaces.MultiDiscrete():
            return _discrete(path, space, space.nvec.ravel(), space.start.ravel())
        case spaces.Box() if 2 <= len(space.shape) <= most_axes and sorted(space.shape)[-2] >= MIN_IMAGE_SIDE:
            return _image(path, space, is_atari)
        case spaces.Box() | spaces.MultiBinary():
            return Leaf(path, Input(kind="vector", shape=(int(np.prod(space.shape)),), dtype="float32"), space)
    return None


def _discrete(path: Path, space: Space, classes: NDArray[Any], start: NDArray[Any]) -> Leaf:
    if (total := sum(classes.tolist())) > MAX_CLASSES:
        raise UsageError(f"a discrete observation with {total} values is over the limit of {MAX_CLASSES}; use a Box")
    item = Input(kind="discrete", shape=classes.shape, dtype="int64", classes=tuple(classes.tolist()))
    return Leaf(path, item, space, start=start.astype(np.int64))


def _image(path: Path, space: spaces.Box, is_atari: bool) -> Leaf:
    sizes, axes = space.shape, list(range(-len(space.shape), 0))
    # The channels are the shortest axes. Of equals, the last and then the first.
    channels = sorted(sorted(axes, key=lambda axis: (sizes[axis], axis != -1))[:-2])
    height, width = (axis for axis in axes if axis not in channels)
    shape = sizes[height], sizes[width], math.prod(sizes[axis] for axis in channels)
    span = float(space.high.max()) - float(space.low.min())
    dtype: Literal["uint8", "float32"] = "uint8" if space.dtype in (np.uint8, np.bool_) else "float32"
    is_stack = is_atari and shape[2] == STACK  # In the order of the game's own, so that their weights are alike.
    item = Input(kind="image", shape=shape, dtype=dtype, flipped=is_stack, span=span if 0 < span < 2**17 else 1.0)
    return Leaf(path, item, space, axes=(height, width, *channels) if channels else ())


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
