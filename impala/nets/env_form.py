"""Gives a user's encoder its observations as the env gave them, by undoing what was done to store them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from impala.spaces import to_gymnasium
from impala.spec import EnvSpec, Input, Path, SpaceSpec, part_name


class Padded(NamedTuple):
    """A batch of sequences."""

    items: Any  # In the structure of one item, with the axes [N, length] in front. The padding is zeros.
    mask: Tensor  # [N, length]; true where there is an item


class EnvForm(nn.Module):
    """Maps the agent's inputs, each [N, ...], to a batch of observations in the env's structure, shapes and dtypes."""

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__()
        self._described = _without_ignored(spec.observation_space)
        self.space: spaces.Space[Any] = to_gymnasium(self._described)
        leaves = {part_name(path, "observation"): leaf for path, leaf in self._described.leaves()}
        self._parts = {name: _Part(item, leaves[name], spec.image_axes.get(name)) for name, item in spec.inputs.items()}
        self.parts = nn.ModuleList(self._parts.values())  # So that their buffers follow the agent to its device.

    def forward(self, inputs: Mapping[str, Tensor], real: Tensor) -> Any:
        values = {name: part(inputs[name], real) for name, part in self._parts.items()}
        return _nest(self._described, values)

    def example(self, count: int) -> Any:
        """Return a batch of observations that are within their space."""
        inputs = {name: part.stand_in.expand(count, *part.stand_in.shape) for name, part in self._parts.items()}
        return self(inputs, torch.ones(count, dtype=torch.bool))


class _Part(nn.Module):
    stand_in: Tensor
    start: Tensor

    def __init__(self, spec: Input, space: SpaceSpec, axes: tuple[int, ...] | None) -> None:
        super().__init__()
        self._spec = spec
        self._space = space
        self._axes = [axis % len(space.shape) for axis in axes] if axes else list(range(len(space.shape)))
        self.register_buffer("stand_in", _stand_in(spec, space), persistent=False)
        self.register_buffer("start", torch.tensor(space.low if spec.classes else ()), persistent=False)

    def forward(self, x: Tensor, real: Tensor) -> Any:
        spec = self._spec
        if spec.kind == "image":
            return self._image(x)
        # An idle row holds zeros. Those may be outside the space, or an empty sequence, and so make a module fail.
        x = x.where(real.view(-1, *[1] * len(spec.shape)), self.stand_in)
        if spec.kind == "text":
            return x
        if spec.kind == "sequence":
            return Padded(self._items(x[..., 1:]), x[..., 0] != 0)
        return _as_declared(x + self.start if spec.classes else x, self._space)

    def _image(self, x: Tensor) -> Tensor:
        if self._spec.stacked or self._spec.flipped:
            x = x.flip(-1)
        x = x.reshape(-1, *(self._space.shape[axis] for axis in self._axes))
        x = x.permute(0, *(1 + self._axes.index(axis) for axis in range(len(self._axes))))
        return x.to(getattr(torch, self._space.dtype)).clone(memory_format=torch.contiguous_format)

    def _items(self, numbers: Tensor) -> Any:
        values = {}
        column = 0
        for path, leaf in self._space.item.leaves():
            size = math.prod(leaf.shape)
            values[part_name(path, "observation")] = _as_declared(numbers[..., column : column + size], leaf)
            column += size
        return _nest(self._space.item, values)


def _as_declared(flat: Tensor, space: SpaceSpec) -> Tensor:
    return flat.reshape((*flat.shape[:-1], *space.shape)).to(getattr(torch, space.dtype)).contiguous()


def _nest(space: SpaceSpec, values: Mapping[str, Any], path: Path = ()) -> Any:
    if space.kind == "Dict":
        return {key: _nest(child, values, (*path, key)) for key, child in space.children}
    if space.kind == "Tuple":
        return tuple(_nest(child, values, (*path, key)) for key, child in space.children)
    return values.get(part_name(path, "observation"))


def _without_ignored(space: SpaceSpec) -> SpaceSpec:
    """Remove the ignored keys of Dicts. An ignored part of a Tuple stays, so that the others keep their places."""
    if not space.is_nested:
        return space
    children = []
    for key, child in space.children:
        if child.kind != "Ignored" or space.kind == "Tuple":
            children.append((key, _without_ignored(child)))
    return space.model_copy(update={"children": tuple(children)})


def _stand_in(spec: Input, space: SpaceSpec) -> Tensor:
    """Return an input that is within its space, and not empty."""
    value = torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype))
    if spec.kind == "vector":
        value[:] = _nearest_to_zero(space)
    elif spec.kind == "text":
        value[0] = ord("a")
    elif spec.kind == "sequence":
        value[0] = torch.cat([torch.ones(1), *(_nearest_to_zero(leaf) for _, leaf in space.item.leaves())])
    return value


def _nearest_to_zero(space: SpaceSpec) -> Tensor:
    zeros = np.zeros(math.prod(space.shape))
    return torch.from_numpy(zeros.clip(np.array(space.low, float), np.array(space.high, float))).float()
