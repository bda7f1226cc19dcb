"""Turns an agent's flat actions into those of a Gymnasium action space, and the env's masks into flat ones.

`describe_actions` decides once where each part lies in the flat action and how it is scaled. `ActionMap` then does the
converting, from the spec, for training, evaluation, `load_policy` and ONNX alike.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from impala.envs.observations import Array
from impala.envs.spaces import MAX_CLASSES, Space, as_array, leaves
from impala.errors import UsageError
from impala.spaces import to_gymnasium
from impala.spec import ActionPart, Actions, EnvSpec, Path, SpaceSpec, part_name

UNBOUNDED = 1e9
"""A bound beyond this stands for no bound."""


class Part(NamedTuple):
    """A part of the action space that is not nested any further."""

    name: str
    path: Path
    space: Space
    span: slice  # Its place in the agent's flat action.
    classes: list[int]  # The number of options of each of its choices. A Box has none.


class ActionMap:
    """The env's action is `offset + scale × action`, clipped between `low` and `high`. All four are flat."""

    def __init__(self, spec: EnvSpec, space: Space | None = None) -> None:
        """`space` is that of an env that fits the spec. It may list the keys of a Dict in another order."""
        self.spec = spec.actions
        self.space = to_gymnasium(spec.action_space) if space is None else space

        spans = {}
        start = 0
        for stored in spec.action_parts:
            spans[stored.name] = slice(start, start + len(stored.offset))
            start += len(stored.offset)

        self.parts: list[Part] = []  # In the order of `space`.
        for path, leaf in leaves(self.space):
            name = part_name(path, "action")
            self.parts.append(Part(name, path, leaf, spans[name], _classes(leaf)))

        in_flat_order = sorted(self.parts, key=lambda part: part.span.start)
        bounds = [_bounds(part.space) for part in in_flat_order]
        self.low = np.concatenate([low for low, _ in bounds])
        self.high = np.concatenate([high for _, high in bounds])
        self.offset = np.array([value for stored in spec.action_parts for value in stored.offset])
        self.scale = np.array([value for stored in spec.action_parts for value in stored.scale])

        self._choice_starts = np.cumsum([0, *self.spec.discrete[:-1]])
        self._mask_order = self._find_mask_order()

    def to_env(self, actions: NDArray[Any]) -> list[Any]:
        """Turn [B, ...] actions into a new object for each env."""
        if isinstance(self.space, spaces.Discrete):
            return list((actions + self.offset).tolist())
        batches = self.split(actions)
        return [self.nest(batches, index) for index in range(len(actions))]

    def split(self, actions: NDArray[Any]) -> list[NDArray[Any]]:
        """Turn [B, ...] actions into a batch for each of `parts`, in the env's units and dtypes."""
        batches = self.rescale(actions.reshape(len(actions), -1))
        return [batch.astype(part.space.dtype) for batch, part in zip(batches, self.parts, strict=True)]

    def rescale(self, flat: Array) -> list[Array]:
        """Do what `split` does to actions [B, N], but for the dtypes. It takes tensors too, so ONNX can trace it."""
        constants: list[Any] = [self.offset, self.scale, self.low, self.high]
        if isinstance(flat, torch.Tensor):
            constants = [torch.from_numpy(constant).to(flat.dtype) for constant in constants]
        offset, scale, low, high = constants
        values = (offset + scale * flat).clip(low, high)
        return [_take_part(values, part) for part in self.parts]

    def nest(self, batches: Sequence[NDArray[Any]], index: int | None = None) -> Any:
        """Arrange the parts as the space does: whole batches, or else the action of the env at `index`."""
        if index is None:
            return _nest(self.space, iter(batches))
        values: list[Any] = []
        for part, batch in zip(self.parts, batches, strict=True):
            is_number = isinstance(part.space, spaces.Discrete)
            values.append(int(batch[index]) if is_number else batch[index, ...])
        return _nest(self.space, iter(values))

    def chosen_options(self, action: Any) -> list[int]:
        """Return the options that an env's action takes, as indexes of what `read_mask` returns.

        Raises ValueError if the action is not of the space. The values of a Box may lie beyond its bounds.
        """
        options = []
        for part in self.parts:
            try:
                values = as_array(_follow(action, part.path)).ravel()
            except (LookupError, TypeError):
                raise ValueError("it is not nested as the actions are") from None
            kinds = "biu" if part.classes else "biuf"
            if values.dtype.kind not in kinds or len(values) != len(self.low[part.span]):
                raise ValueError(f"{part.name} has the wrong type or size")
            if not part.classes:
                continue
            if (values < self.low[part.span]).any() or (values > self.high[part.span]).any():
                raise ValueError(f"{part.name} is out of range")
            options += (self._choice_starts[part.span] + values - self.low[part.span]).astype(int).tolist()
        return options

    def read_mask(self, mask: Any, count: int = 1) -> NDArray[np.bool_]:
        """Return which options are legal, as [count, options]. A choice with no legal option allows them all.

        A mask is nested as the space is, or has the space's choices end to end. Raises ValueError for any other.
        """
        sizes = self.spec.discrete
        if isinstance(mask, np.ndarray) and mask.dtype == object and len(mask) == count:
            # A vector env batches masks that are no arrays in this way.
            return np.concatenate([self._read_optional_mask(own) for own in mask])

        legal = self._flatten_mask(mask, count)
        if legal.shape[1] != sum(sizes) or legal.dtype.kind not in "biuf":
            raise ValueError(f"it should have {sum(sizes)} numbers, one for each option, not {legal.shape[1]}")
        if legal.dtype != bool and not (legal >= 0).all():
            raise ValueError("it should be 1 for what is legal and 0 for the rest, and not be added to logits")
        legal = legal.astype(bool)
        if self._mask_order is not None:
            legal = legal[:, self._mask_order]
        has_legal_option = np.logical_or.reduceat(legal, self._choice_starts, 1)
        if not has_legal_option.all():
            legal |= ~has_legal_option.repeat(sizes, 1)
        return legal

    def _read_optional_mask(self, mask: Any) -> NDArray[np.bool_]:
        if mask is None:
            return np.ones((1, sum(self.spec.discrete)), bool)
        return self.read_mask(mask)

    def _flatten_mask(self, mask: Any, count: int) -> NDArray[Any]:
        """Put the choices end to end, in the order of `space`."""
        if isinstance(mask, Mapping) and not any(part.path and part.path[0] in mask for part in self.parts):
            raise ValueError(f"its keys, {list(mask)}, name no part of the actions")
        try:
            pieces = [as_array(piece).reshape(count, -1) for piece in self._mask_pieces(mask, count)]
        except (LookupError, TypeError):
            raise ValueError("it is not nested as the actions are") from None
        return np.concatenate(pieces, 1)

    def _mask_pieces(self, mask: Any, count: int) -> list[Any]:
        is_nested = isinstance(mask, Mapping) or _is_list_of_arrays(mask)
        if not (is_nested and isinstance(self.space, spaces.Dict | spaces.Tuple)):
            # In a batch, a list has a row for each env, while a tuple has an array for each choice.
            return _arrays(mask) if isinstance(mask, tuple) or count == 1 else [mask]

        pieces = []
        for part in self.parts:
            if not part.classes:
                continue
            piece = _follow(mask, part.path)
            if piece is None:
                piece = np.ones((count, sum(part.classes)), bool)
            pieces += _arrays(piece)
        return pieces

    def _find_mask_order(self) -> NDArray[np.int64] | None:
        """Return where each of the agent's options is in a flattened mask, or None if the orders are the same."""
        places = []
        start = 0
        for part in self.parts:
            places.append((part.span.start, range(start, start + sum(part.classes))))
            start += sum(part.classes)
        places.sort(key=lambda place: place[0])
        order = [index for _, indexes in places for index in indexes]
        return None if order == sorted(order) else np.array(order)


class FlatActions(NamedTuple):
    """The fields of an `EnvSpec` that say how actions are converted."""

    actions: Actions
    action_parts: tuple[ActionPart, ...]


def describe_actions(space: SpaceSpec) -> FlatActions:
    """Lay out the agent's flat action: the discrete parts in the order of the space, and then the Boxes."""
    discrete_parts = []
    box_parts = []
    choices = []
    for path, stored in space.leaves():
        name = part_name(path, "action")
        leaf = to_gymnasium(stored)
        low, high = _bounds(leaf)
        if stored.kind == "Box":
            offset, scale = _box_scaling(low, high)
            box_parts.append(ActionPart(name=name, offset=offset.tolist(), scale=scale.tolist()))
        else:
            discrete_parts.append(ActionPart(name=name, offset=low.tolist(), scale=(1,) * len(low)))
            choices += _classes(leaf)

    continuous = sum(len(part.offset) for part in box_parts)
    if not choices and not continuous:
        raise UsageError(f"the env's actions are {space}, which leaves nothing to choose")
    if sum(choices) > MAX_CLASSES:
        raise UsageError(f"the env's {sum(choices)} actions are over the limit of {MAX_CLASSES}")

    if continuous:
        actions = Actions(kind="Mixed" if choices else "Box", sizes=(*choices, continuous))
    elif [stored.kind for _, stored in space.leaves()] == ["Discrete"]:
        actions = Actions(kind="Discrete", sizes=tuple(choices))
    else:
        actions = Actions(kind="MultiDiscrete", sizes=tuple(choices))
    return FlatActions(actions, (*discrete_parts, *box_parts))


def _take_part(values: Any, part: Part) -> Any:
    """Cut one part from flat actions [B, N], which are an array or a tensor, and give it its own shape."""
    batch = values[:, part.span].reshape((-1, *(part.space.shape or ())))
    is_integer_box = isinstance(part.space, spaces.Box) and np.dtype(part.space.dtype).kind != "f"
    return batch.round() if is_integer_box else batch


def _box_scaling(low: NDArray[Any], high: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the offset and the scale. ±1 reach the bounds. With only one bound, 0 is at least a step inside it."""
    reach = np.maximum(abs(low), abs(high))
    nearest_to_zero = np.clip(0, low, high)
    is_far_from_zero = (abs(nearest_to_zero) >= UNBOUNDED) & np.isfinite(reach)
    is_bounded = (reach < UNBOUNDED) | is_far_from_zero

    step = np.maximum(1, abs(nearest_to_zero) / 1000)  # A finer step would be lost to rounding.
    middle = np.clip(0, low + step, high - step)
    bottom = np.where(is_bounded, low, middle - step)
    top = np.where(is_bounded, high, middle + step)
    return (top + bottom) / 2, (top - bottom) / 2


def _bounds(space: Space) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the lowest and the highest value of each entry, flat."""
    if isinstance(space, spaces.Box):
        return space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
    classes = np.array(_classes(space), np.int64)
    low = np.zeros_like(classes)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        low = np.ravel(space.start).astype(np.int64)
    return low, low + classes - 1


def _classes(space: Space) -> list[int]:
    match space:
        case spaces.Discrete():
            return [int(space.n)]
        case spaces.MultiDiscrete():
            return [int(count) for count in space.nvec.ravel()]
        case spaces.MultiBinary():
            return [2] * math.prod(space.shape)
    return []


def _is_list_of_arrays(mask: Any) -> bool:
    return isinstance(mask, tuple | list) and len(mask) > 0 and not np.isscalar(mask[0])


def _arrays(mask: Any) -> list[Any]:
    """The mask of a MultiDiscrete may hold an array for each choice."""
    if not _is_list_of_arrays(mask):
        return [mask]
    return [array for piece in mask for array in _arrays(piece)]


def _follow(mask: Any, path: Path) -> Any:
    """Return the piece of a nested mask at `path`, or None if the mask says nothing about that part."""
    for key in path:
        if mask is None:
            break
        mask = mask.get(key) if isinstance(mask, Mapping) else mask[key]
    return mask


def _nest(space: Space, values: Iterator[Any]) -> Any:
    match space:
        case spaces.Dict():
            return {key: _nest(child, values) for key, child in space.spaces.items()}
        case spaces.Tuple():
            return tuple(_nest(child, values) for child in space.spaces)
    return next(values)
