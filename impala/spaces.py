"""Rebuilds a Gymnasium space from the plain data that a spec stores of it."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from impala.spec import SpaceSpec


def to_gymnasium(space: SpaceSpec) -> spaces.Space[Any]:
    """An ignored part becomes the base class, which says nothing about its values."""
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
        case "Text":
            return spaces.Text(space.text_bytes, min_length=0)
        case "Sequence":
            return spaces.Sequence(to_gymnasium(space.item), stack=space.stack)
    return spaces.Space()


def _expand(bounds: tuple[int | float, ...], space: SpaceSpec) -> NDArray[Any]:
    if len(bounds) == 1:
        return np.full(space.shape, bounds[0], space.dtype)
    return np.array(bounds, space.dtype).reshape(space.shape)
