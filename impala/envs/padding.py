"""Turns a text or a sequence into an array of a fixed shape. One that does not fit raises ValueError."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impala.envs.spaces import as_array, brief
from impala.spec import Path, SpaceSpec


def pad_text(text: Any, length: int) -> NDArray[np.uint8]:
    """Return the text's bytes in UTF-8, followed by zeros."""
    if not isinstance(text, str):
        raise ValueError(f"it is {brief(text)}, and not text")
    encoded = text.encode()
    _check_length(len(encoded), length, "bytes")
    return np.frombuffer(bytearray(encoded.ljust(length, b"\0")), np.uint8)


def pad_sequence(sequence: Any, space: SpaceSpec, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Return a row for each item, which holds a 1 and then the item's numbers, followed by rows of zeros."""
    columns = []
    for path, leaf in space.item.leaves():
        values = _find(sequence, path) if space.stack else [_find(item, path) for item in sequence]
        columns.append(_as_rows(as_array(values), leaf))
    items = np.concatenate(columns, 1)
    _check_length(len(items), shape[0], "items")
    padded = np.zeros(shape, np.float32)
    padded[: len(items), 0] = 1
    padded[: len(items), 1:] = items
    return padded


def _find(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def _as_rows(values: NDArray[Any], leaf: SpaceSpec) -> NDArray[Any]:
    """Check one part of every item, and flatten each item's to a row."""
    is_empty = values.shape == (0,)
    if values.dtype.kind not in "biuf" or not values.ndim or not (is_empty or values.shape[1:] == leaf.shape):
        raise ValueError(f"its items should each have a {leaf}, and have {brief(values.tolist())}")
    rows = values.reshape(len(values), math.prod(leaf.shape))
    if leaf.kind in ("Discrete", "MultiDiscrete"):
        is_outside = (rows < leaf.low) | (rows > leaf.high) | (rows != rows // 1)
        if is_outside.any():
            raise ValueError(f"it holds {rows[is_outside][0]}")
    return rows


def _check_length(length: int, limit: int, unit: str) -> None:
    if length > limit:
        raise ValueError(f"it has {length} {unit}, and this run has room for {limit}; raise --env-max-length")
