"""Converts between Gymnasium spaces and the plain data that a spec stores of them."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from impala.spec import Path, SpaceSpec, part_name

MAX_CLASSES = 65_536
"""The most values that a discrete observation may take, and the most options that the actions may have."""

# An image has very many bounds. Of an observation with more entries than this, only the extremes are stored.
_MAX_STORED_BOUNDS = 1024

Space = spaces.Space[Any]
ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def as_array(value: Any) -> NDArray[Any]:
    """Convert whatever an env returns, be it a number, a list or a tensor on any device."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
    return np.asarray(value)


def brief(value: object) -> str:
    """Show a value on part of one line."""
    return " ".join(repr(value).split())[:80]


def children(space: Space) -> list[tuple[Any, Space]] | None:
    """Return the keys and parts of a Dict or a Tuple, or None for a space that is not nested."""
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return list(enumerate(space.spaces))
    return None


def leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    """Yield each part that is not nested any further, with its path."""
    parts = children(space)
    if parts is None:
        yield path, space
        return
    for key, child in parts:
        yield from leaves(child, (*path, key))


def describe_observation_space(space: Space, ignored: Collection[str] = ()) -> SpaceSpec:
    """Parts that are named in `ignored`, and parts that are no array, are marked as ignored."""
    return _describe(space, (), ignored, _MAX_STORED_BOUNDS)


def describe_action_space(space: Space) -> SpaceSpec:
    return _describe(space, (), (), np.inf)


def to_gymnasium(space: SpaceSpec) -> Space:
    """Rebuild a space. An ignored part becomes the base class, which says nothing about its values."""
    match space.kind:
        case "Dict":
            return spaces.Dict([(key, to_gymnasium(child)) for key, child in space.children])  # type: ignore[misc]
        case "Tuple":
            return spaces.Tuple([to_gymnasium(child) for _, child in space.children])
        case "Discrete":
            start = int(space.low[0])
            return spaces.Discrete(int(space.high[0]) - start + 1, start=start)
        case "MultiBinary":
            return spaces.MultiBinary(space.shape)
        case "MultiDiscrete":
            low = _expand(space.low, space)
            classes = _expand(space.high, space) - low + 1
            return spaces.MultiDiscrete(classes, space.dtype, start=low)
        case "Box":
            low = _expand(space.low, space)
            high = _expand(space.high, space)
            return spaces.Box(low, high, space.shape, np.dtype(space.dtype).type)
    return spaces.Space()


def _describe(space: Space, path: Path, ignored: Collection[str], max_bounds: float) -> SpaceSpec:
    if part_name(path, "observation") in ignored:
        return SpaceSpec(kind="Ignored")
    parts = children(space)
    if parts is None:
        return _describe_leaf(space, max_bounds)
    described = []
    for key, child in parts:
        stored_key = key if type(key) is int else str(key)
        described.append((stored_key, _describe(child, (*path, key), ignored, max_bounds)))
    return SpaceSpec(kind="Dict" if isinstance(space, spaces.Dict) else "Tuple", children=tuple(described))


def _describe_leaf(space: Space, max_bounds: float) -> SpaceSpec:
    shape = tuple(int(size) for size in space.shape or ())
    match space:
        case spaces.Discrete():
            start = int(space.start)
            return SpaceSpec(kind="Discrete", dtype="int64", low=(start,), high=(start + int(space.n) - 1,))
        case spaces.MultiBinary():
            return SpaceSpec(kind="MultiBinary", shape=shape, dtype="int8", low=(0,), high=(1,))
        case spaces.MultiDiscrete():
            start_values = space.start.astype(np.int64)
            low = _compact(start_values)
            high = _compact(start_values + space.nvec.astype(np.int64) - 1)
            return SpaceSpec(kind="MultiDiscrete", shape=shape, dtype=str(space.dtype), low=low, high=high)
        case spaces.Box():
            is_large = space.low.size > max_bounds
            low = _compact(space.low.min() if is_large else space.low)
            high = _compact(space.high.max() if is_large else space.high)
            return SpaceSpec(kind="Box", shape=shape, dtype=str(space.dtype), low=low, high=high)
    return SpaceSpec(kind="Ignored")


def _compact(bounds: NDArray[Any]) -> tuple[int | float, ...]:
    """Flatten the bounds, and keep only one if they are all the same."""
    number = float if bounds.dtype.kind == "f" else int
    values = tuple(number(value) for value in np.ravel(bounds))
    return values[:1] if len(set(values)) == 1 else values


def _expand(bounds: tuple[int | float, ...], space: SpaceSpec) -> NDArray[Any]:
    if len(bounds) == 1:
        return np.full(space.shape, bounds[0], space.dtype)
    return np.array(bounds, space.dtype).reshape(space.shape)
