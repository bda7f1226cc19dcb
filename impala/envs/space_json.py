"""Gymnasium spaces as JSON, so that a checkpoint can say what its policy takes and gives."""

import json
from typing import Any

import numpy as np
from gymnasium import spaces

from impala.envs.spaces import Space, walk
from impala.spec import EnvSpec


def spaces_to_json(observations: Space, actions: Space) -> str:
    """Of an observation's bounds only the extremes are kept, for an image has very many."""
    return json.dumps([_describe(observations, exact=False), _describe(actions, exact=True)], default=str)


def spaces_from_json(text: str) -> tuple[Space, Space]:
    observations, actions = map(_build, json.loads(text))
    return observations, actions


def forms(spec: EnvSpec) -> str:
    """Describe how the env gives its observations and takes its actions, which the layout itself does not say."""
    if spec.spaces is None:
        return str(spec)
    observations, actions = spaces_from_json(spec.spaces)
    leaves = (f"Box{leaf.shape}" if isinstance(leaf, spaces.Box) else str(leaf) for _, leaf in walk(observations))
    return f"observations of {', '.join(leaves)} and actions of {actions}"


def _describe(space: Space, exact: bool) -> list[Any]:
    match space:
        case spaces.Dict():
            return ["Dict", [[key, _describe(child, exact)] for key, child in space.spaces.items()]]
        case spaces.Tuple():
            return ["Tuple", [_describe(child, exact) for child in space.spaces]]
        case spaces.Discrete():
            return ["Discrete", int(space.n), int(space.start)]
        case spaces.MultiDiscrete():
            return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist(), str(space.dtype)]
        case spaces.MultiBinary():
            return ["MultiBinary", [int(size) for size in space.shape]]
        case spaces.Box():
            low, high = (space.low, space.high) if exact or not space.low.size else (space.low.min(), space.high.max())
            return ["Box", low.tolist(), high.tolist(), [int(size) for size in space.shape], str(space.dtype)]
    return ["Unread"]


def _build(description: list[Any]) -> Space:
    match description:
        case ["Dict", children]:
            return spaces.Dict([(key, _build(child)) for key, child in children])
        case ["Tuple", children]:
            return spaces.Tuple(map(_build, children))
        case ["Discrete", count, start]:
            return spaces.Discrete(count, start=start)
        case ["MultiDiscrete", counts, start, dtype]:
            return spaces.MultiDiscrete(counts, dtype, start=start)
        case ["MultiBinary", shape]:
            return spaces.MultiBinary(shape)
        case ["Box", low, high, shape, dtype]:
            return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype)
    return spaces.Text(1)  # Like any other, it is not read.
