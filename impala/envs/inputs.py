"""Decides how a new run takes each part of an observation, from its space alone."""

import math
from typing import NamedTuple

import numpy as np

from impala.envs.spaces import MAX_CLASSES
from impala.errors import UsageError
from impala.spec import STACK, Codes, EnvSpec, Grid, Input, SpaceSpec, part_name

_MIN_IMAGE_SIDE = 36  # The smallest side that every image torso can take.
_MAX_AXES = 4  # Of an image or a grid.
_MAX_SPAN = 2**17  # Bounds that are further apart than this say nothing about an image's brightness.
_MIN_GRID_SIDE = 3

# The integers of a Box may be codes if they take no more values than this. Otherwise they are only amounts.
_MAX_GRID_CODES = 8192
_MAX_VECTOR_CODES = 64
# Embedding takes time for each entry, so it is kept to grids with few channels, and to short vectors.
_MAX_CODED_CHANNELS = 8
_MAX_ONE_HOT_SIZE = 4096

# Unless `env_max_length` makes more room.
_SEQUENCE_ITEMS = 64
_MAX_TEXT_BYTES = 1024


class Inputs(NamedTuple):
    """The fields of an `EnvSpec` that say how observations are read."""

    inputs: dict[str, Input]
    image_axes: dict[str, tuple[int, ...]]


def describe_inputs(space: SpaceSpec, is_atari: bool = False) -> Inputs:
    """Decide how the agent takes each part of an observation that is not ignored."""
    inputs = {}
    axes_by_name = {}
    for path, leaf in space.leaves():
        name = part_name(path, "observation")
        if leaf.kind in ("Discrete", "MultiDiscrete"):
            inputs[name] = _discrete_input(leaf)
        elif leaf.kind == "Text":
            inputs[name] = Input(kind="text", shape=(min(leaf.text_bytes, _MAX_TEXT_BYTES),), dtype="uint8")
        elif leaf.kind == "Sequence":
            inputs[name] = _sequence_input(leaf.item)
        elif _is_image(leaf):
            inputs[name] = _image_input(leaf, is_atari)
            if len(leaf.shape) > 2:
                axes_by_name[name] = image_axes(leaf.shape)
        elif leaf.kind != "Ignored":
            inputs[name] = _vector_input(leaf)
    return Inputs(inputs, axes_by_name)


def with_max_length(spec: EnvSpec, length: int | None) -> EnvSpec:
    """Pad each sequence to `length` items, and each text to at least as many bytes."""
    if length is None:
        return spec
    inputs = dict(spec.inputs)
    for name, item in spec.inputs.items():
        if item.kind == "sequence":
            inputs[name] = item.with_length(length)
        elif item.kind == "text":
            inputs[name] = item.with_length(max(length, item.shape[0]))
    return spec.model_copy(update={"inputs": inputs})


def image_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the height's axis, the width's, and then those of the channels, all counted from the end."""
    axes = range(-len(shape), 0)
    # The channels are the shortest axes. Among equals, the last axis is taken first, and then the earliest.
    shortest_first = sorted(axes, key=lambda axis: (shape[axis], axis != -1))
    channels = sorted(shortest_first[:-2])
    height, width = sorted(shortest_first[-2:])
    return height, width, *channels


def _is_image(leaf: SpaceSpec) -> bool:
    if leaf.kind != "Box" or not 2 <= len(leaf.shape) <= _MAX_AXES:
        return False
    return sorted(leaf.shape)[-2] >= _MIN_IMAGE_SIDE


def _image_input(leaf: SpaceSpec, is_atari: bool) -> Input:
    height, width, *channel_sizes = (leaf.shape[axis] for axis in image_axes(leaf.shape))
    channels = math.prod(channel_sizes)
    span = float(max(leaf.high)) - float(min(leaf.low))
    return Input(
        kind="image",
        shape=(height, width, channels),
        dtype="uint8" if leaf.dtype in ("uint8", "bool") else "float32",
        # A wrapped game's frames are put in the order of the built-in game's, so that weights suit both.
        flipped=is_atari and channels == STACK,
        span=span if 0 < span < _MAX_SPAN else 1.0,
    )


def _discrete_input(leaf: SpaceSpec) -> Input:
    classes = tuple(codes.size for codes in _classes(leaf))
    _check_classes(sum(classes))
    grid = _grid(leaf.shape)
    if grid and grid.channels > _MAX_CODED_CHANNELS:
        grid = None
    return Input(kind="discrete", shape=(len(classes),), dtype="int64", classes=classes, grid=grid)


def _vector_input(leaf: SpaceSpec) -> Input:
    size = math.prod(leaf.shape)
    # Two axes of floats are usually a table, such as the features of several vehicles, whose columns are not alike.
    is_table = len(leaf.shape) == 2 and np.dtype(leaf.dtype).kind == "f"
    grid = None if is_table else _grid(leaf.shape)
    if grid:
        codes = _box_codes(leaf, _MAX_GRID_CODES if grid.channels <= _MAX_CODED_CHANNELS else 0)
    else:
        codes = _box_codes(leaf, min(_MAX_VECTOR_CODES, _MAX_ONE_HOT_SIZE // max(1, size)))
    return Input(kind="vector", shape=(size,), dtype="float32", grid=grid, codes=(codes,) if codes.size else ())


def _sequence_input(item: SpaceSpec) -> Input:
    codes: list[Codes] = []
    for _, leaf in item.leaves():
        if leaf.kind in ("Discrete", "MultiDiscrete"):
            codes += _classes(leaf)
        else:
            size = math.prod(leaf.shape)
            codes += size * [_box_codes(leaf, _MAX_GRID_CODES if size <= _MAX_CODED_CHANNELS else 0)]
    _check_classes(sum(column.size for column in codes))
    return Input(kind="sequence", shape=(_SEQUENCE_ITEMS, 1 + len(codes)), dtype="float32", codes=tuple(codes))


def _grid(shape: tuple[int, ...]) -> Grid | None:
    """Find two neighbouring axes that can be a height and a width: equal ones if there are any, or else the largest."""
    if len(shape) > _MAX_AXES:
        return None
    candidates = []
    for axis in range(len(shape) - 1):
        height, width = shape[axis : axis + 2]
        if min(height, width) >= _MIN_GRID_SIDE:
            candidates.append(Grid(math.prod(shape[:axis]), height, width, math.prod(shape[axis + 2 :])))
    return max(candidates, key=lambda grid: (grid.height == grid.width, grid.height * grid.width), default=None)


def _classes(leaf: SpaceSpec) -> list[Codes]:
    """Return the values of each entry of a Discrete or a MultiDiscrete."""
    entries = math.prod(leaf.shape)
    lows = np.broadcast_to(leaf.low, entries).tolist()
    highs = np.broadcast_to(leaf.high, entries).tolist()
    return [Codes(low, high - low + 1) for low, high in zip(lows, highs, strict=True)]


def _box_codes(leaf: SpaceSpec, limit: int) -> Codes:
    """Return the integers of a Box, or none if they are over the limit. Two values gain nothing from an embedding."""
    if np.dtype(leaf.dtype).kind in "iu" and leaf.low:
        first = int(min(leaf.low))
        size = int(max(leaf.high)) - first + 1
        if 2 < size <= limit:
            return Codes(first, size)
    return Codes(0, 0)


def _check_classes(total: int) -> None:
    if total > MAX_CLASSES:
        raise UsageError(f"a discrete observation with {total} values is over the limit of {MAX_CLASSES}; use a Box")
