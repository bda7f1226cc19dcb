"""Walks Gymnasium spaces, and describes them as the plain data that a spec stores."""

from collections.abc import Callable, Collection, Iterator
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


def is_readable(leaf: Space) -> bool:
    """Say whether an agent can take this part of an observation: an array, text, or a sequence of arrays."""
    if isinstance(leaf, spaces.Sequence):
        parts = [part for _, part in leaves(leaf.feature_space)]
        return bool(parts) and all(isinstance(part, ARRAY_SPACES) for part in parts)
    return isinstance(leaf, ARRAY_SPACES) or _is_text(leaf)


def describe_observation_space(space: Space, ignored: Collection[str] = ()) -> SpaceSpec:
    """Parts that are named in `ignored`, and parts that are not readable, are marked as ignored."""
    return _describe(space, (), ignored, _describe_observed)


def describe_action_space(space: Space) -> SpaceSpec:
    return _describe(space, (), (), _describe_array)


def _is_text(space: Space) -> bool:
    """Go by the dtype, because some envs have a space of their own for text, as MiniGrid has for its missions."""
    return space.dtype is not None and np.dtype(space.dtype).kind == "U" and not space.shape


def _describe(
    space: Space, path: Path, ignored: Collection[str], describe_leaf: Callable[[Space], SpaceSpec]
) -> SpaceSpec:
    if part_name(path, "observation") in ignored:
        return SpaceSpec(kind="Ignored")
    parts = children(space)
    if parts is None:
        return describe_leaf(space)
    described = []
    for key, child in parts:
        stored_key = key if type(key) is int else str(key)
        described.append((stored_key, _describe(child, (*path, key), ignored, describe_leaf)))
    return SpaceSpec(kind="Dict" if isinstance(space, spaces.Dict) else "Tuple", children=tuple(described))


def _describe_observed(space: Space) -> SpaceSpec:
    if not is_readable(space):
        return SpaceSpec(kind="Ignored")
    if isinstance(space, spaces.Sequence):
        item = describe_observation_space(space.feature_space)
        return SpaceSpec(kind="Sequence", children=(("item", item),), stack=space.stack)
    if isinstance(space, spaces.Text):
        widest = max((len(character.encode()) for character in space.character_set), default=1)
        return SpaceSpec(kind="Text", shape=(space.max_length * widest,))
    if _is_text(space):
        return SpaceSpec(kind="Text")
    return _describe_array(space, _MAX_STORED_BOUNDS)


def _describe_array(space: Space, max_bounds: float = np.inf) -> SpaceSpec:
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
