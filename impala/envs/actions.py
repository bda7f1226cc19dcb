"""Maps an agent's flat actions to a Gymnasium action space, and the env's masks to the agent's logits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from impala.envs.spaces import MAX_CLASSES, Path, Space, as_array, walk
from impala.errors import UsageError
from impala.spec import Actions

_FAR = 1e9  # A bound beyond this stands for none.


class Part(NamedTuple):
    """A leaf of the action space."""

    path: Path
    space: Space
    span: slice  # Of the flat action.
    classes: list[int]  # Of each of its choices.


class ActionMap:
    """The env's action is `offset + scale × action`, kept between `low` and `high`, all flat."""

    def __init__(self, space: Space, edition: int = 2) -> None:
        self.space, leaves = space, list(walk(space))
        self.is_tree = isinstance(space, spaces.Dict | spaces.Tuple)
        self.is_off_centre = False
        parts, bounds, place = {}, [], 0
        for path, leaf in sorted(leaves, key=lambda pair: isinstance(pair[1], spaces.Box)):
            bounds.append(self._amounts(leaf, edition) if isinstance(leaf, spaces.Box) else _choices(leaf, path))
            low, high, *_ = bounds[-1]
            classes = [] if isinstance(leaf, spaces.Box) else (high - low + 1).tolist()
            parts[path] = Part(path, leaf, slice(place, place := place + len(low)), classes)
        if not place:
            raise UsageError(f"the env's actions are {space}, which leaves nothing to choose")
        self.parts = [parts[path] for path, _ in leaves]
        self.low, self.high, self.offset, self.scale = map(np.concatenate, zip(*bounds, strict=True))

        choices = [size for part in self.parts for size in part.classes]
        if sum(choices) > MAX_CLASSES:
            raise UsageError(f"the env's {sum(choices)} actions are over the limit of {MAX_CLASSES}")
        if amounts := place - len(choices):
            self.spec = Actions(kind="Mixed" if choices else "Box", sizes=(*choices, amounts))
        else:
            is_one = len(leaves) == 1 and isinstance(leaves[0][1], spaces.Discrete)
            self.spec = Actions(kind="Discrete" if is_one else "MultiDiscrete", sizes=tuple(choices))
        self._starts = np.cumsum([0, *choices[:-1]])

    def to_env(self, actions: NDArray[Any]) -> list[Any]:
        """Turn [B, ...] actions into a new object for each env."""
        if isinstance(self.space, spaces.Discrete):
            return list((actions + self.offset).tolist())
        arrays = self.split(actions)
        return [self.nest(arrays, index) for index in range(len(actions))]

    def split(self, actions: NDArray[Any]) -> list[NDArray[Any]]:
        """Turn [B, ...] actions into a batch for each part."""
        values = np.clip(self.offset + self.scale * actions.reshape(len(actions), -1), self.low, self.high)
        batches = [(values[:, part.span].reshape(-1, *part.space.shape or ()), part.space) for part in self.parts]
        return [(batch.round() if is_whole(space) else batch).astype(space.dtype) for batch, space in batches]

    def nest(self, batches: Sequence[NDArray[Any]], index: int | None = None) -> Any:
        """Arrange the parts as the space does: whole batches, or one env's action."""
        if index is None:
            return _nest(self.space, iter(batches))
        pairs = zip(self.parts, batches, strict=True)
        return _nest(
            self.space, (int(b[index]) if isinstance(p.space, spaces.Discrete) else b[index, ...] for p, b in pairs)
        )

    def read_mask(self, mask: Any, count: int = 1) -> NDArray[np.bool_]:
        """Return [count, options]. A mask is flat, or nested as the space is. One that allows nothing allows all."""
        sizes = self.spec.discrete
        if isinstance(mask, np.ndarray) and mask.dtype == object and len(mask) == count:  # As vector envs batch some.
            return np.concatenate([np.ones((1, sum(sizes)), bool) if m is None else self.read_mask(m) for m in mask])
        if isinstance(mask, Mapping) and not mask.keys() & {part.path[0] for part in self.parts if part.path}:
            raise ValueError(f"its keys, {list(mask)}, name no part of the actions")
        try:
            legal = np.concatenate([as_array(piece).reshape(count, -1) for piece in self._pieces(mask, count)], 1)
        except (LookupError, TypeError):
            raise ValueError("it is not nested as the actions are") from None
        if legal.shape[1] != sum(sizes) or legal.dtype.kind not in "biuf":
            raise ValueError(f"it should have {sum(sizes)} numbers, one for each option, not {legal.shape[1]}")
        if legal.dtype != bool and not (legal >= 0).all():
            raise ValueError("it should be 1 for what is legal and 0 for the rest, and not be added to logits")
        legal = legal != 0
        has_any = np.logical_or.reduceat(legal, self._starts, 1)
        return legal if has_any.all() else legal | ~has_any.repeat(sizes, 1)  # type: ignore[no-any-return]

    def _pieces(self, mask: Any, count: int) -> Iterator[Any]:
        is_nested = isinstance(mask, Mapping) or (isinstance(mask, tuple | list) and not np.isscalar(mask[0]))
        if not (self.is_tree and is_nested):
            yield from _arrays(mask) if isinstance(mask, tuple) or count == 1 else [mask]
            return
        for part in (part for part in self.parts if part.classes):
            piece = mask
            for key in part.path:
                piece = piece if piece is None else piece.get(key) if isinstance(piece, Mapping) else piece[key]
            yield from [np.ones((count, sum(part.classes)), bool)] if piece is None else _arrays(piece)

    def _amounts(self, space: spaces.Box, edition: int) -> tuple[NDArray[Any], ...]:
        """An action of ±1 reaches the bounds. With one bound, 0 is at least a step of 1 inside it."""
        low, high = (bound.ravel().astype(np.float64) for bound in (space.low, space.high))
        reach = np.maximum(abs(low), abs(high))
        plain = _spanning(low, high, reach < _FAR, 0, 1)
        nearest = np.clip(0, low, high)
        step = np.maximum(1, abs(nearest) / 1000)  # Any finer would be lost to rounding.
        is_closed = (reach < _FAR) | ((abs(nearest) >= _FAR) & np.isfinite(reach))
        anchored = _spanning(low, high, is_closed, np.clip(0, low + step, high - step), step)
        self.is_off_centre |= not np.array_equal(plain, anchored)
        return low, high, *(anchored if edition > 1 else plain)


def is_whole(space: Space) -> bool:
    return not np.issubdtype(space.dtype or int, np.floating)


def _spanning(low: NDArray[Any], high: NDArray[Any], is_closed: Any, middle: Any, step: Any) -> list[NDArray[Any]]:
    low, high = np.where(is_closed, low, middle - step), np.where(is_closed, high, middle + step)
    return [(high + low) / 2, (high - low) / 2]


def _choices(space: Space, path: Path) -> tuple[NDArray[Any], ...]:
    match space:
        case spaces.Discrete():
            classes, start = np.ravel(space.n), np.ravel(space.start)
        case spaces.MultiDiscrete():
            classes, start = space.nvec.ravel(), space.start.ravel()
        case spaces.MultiBinary():
            classes, start = np.full(size := math.prod(space.shape), 2), np.zeros(size, int)
        case _:
            what = f"action {'.'.join(map(str, path))} is" if path else "actions are"
            raise UsageError(f"the env's {what} {space}; wrap it to take Discrete, MultiDiscrete or Box")
    low = start.astype(np.int64)
    return low, low + classes.astype(np.int64) - 1, low, np.ones_like(low)


def _arrays(mask: Any) -> list[Any]:
    """A MultiDiscrete's mask may be an array for each choice."""
    is_nested = isinstance(mask, tuple | list) and len(mask) and not np.isscalar(mask[0])
    return [array for piece in mask for array in _arrays(piece)] if is_nested else [mask]


def _nest(space: Space, leaves: Iterator[Any]) -> Any:
    match space:
        case spaces.Dict():
            return {key: _nest(child, leaves) for key, child in space.spaces.items()}
        case spaces.Tuple():
            return tuple(_nest(child, leaves) for child in space.spaces)
    return next(leaves)
