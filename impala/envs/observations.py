"""Turns an env's observations into the flat, named arrays that an agent takes.

`describe_inputs` decides once how each part is read. `ObservationReader` then does the reading, from the spec, for
training, evaluation, `load_policy` and ONNX alike.
"""

import math
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from impala.envs.spaces import MAX_CLASSES, Space, as_array, brief, leaves, to_gymnasium
from impala.errors import RunError, UsageError
from impala.spec import STACK, EnvSpec, Input, Path, SpaceSpec, part_name

MIN_IMAGE_SIDE = 36
"""The smallest side that every image encoder can take. Smaller grids are flattened."""

_MAX_IMAGE_AXES = 4
_MAX_SPAN = 2**17  # Bounds that are further apart than this say nothing about an image's brightness.

Array = TypeVar("Array", NDArray[Any], Tensor)


class NotFinite(RunError, ValueError):
    """An observation or a reward that no network can compute with."""


def check_finite(what: str, values: NDArray[Any], env_name: str) -> None:
    """Raise `NotFinite` for NaN, infinity, or numbers whose squares would overflow in a loss."""
    # A sum of squares is the cheapest test, and it finds all three.
    if not math.isfinite(np.vdot(values, values)):
        raise NotFinite(f"the {what} of {env_name} is NaN, infinite or enormous")


def misfit(what: str, env_name: str, space: object, reason: object) -> UsageError:
    """Return the error for something that an env gave and that differs from what the env declares."""
    return UsageError(f"the {what} of {env_name} does not fit its space, {space}:\n{reason}")


class ObservationPart:
    """One array of an observation: where it is, how the env gives it, and how the agent takes it."""

    def __init__(self, name: str, path: Path, space: Space, spec: EnvSpec) -> None:
        self.name = name
        self.path = path
        self.space = space
        self.input = spec.inputs[name]
        self._shape = space.shape or ()
        self._axes = spec.image_axes.get(name, ())
        self._is_oldest_first = self.input.flipped or self.input.stacked
        self._classes = np.array(self.input.classes, np.uint64)
        self._start: NDArray[np.int64] | None = None
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            self._start = np.ravel(space.start).astype(np.int64)

    def read(self, observation: Any, batch: tuple[int, ...] = ()) -> NDArray[Any]:
        """Find this part in an observation, or in a batch of the shape `batch`, and convert it for the agent."""
        value = self.find(observation)
        shape = batch + self._shape
        if value.shape != shape or value.dtype != self.space.dtype:
            value = self.conform(value, shape)
        return self.arrange(value, len(batch))

    def find(self, observation: Any) -> NDArray[Any]:
        for key in self.path:
            observation = observation[key]
        return as_array(observation)

    def conform(self, value: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        """Give a value of another shape or dtype the `shape`. Raise ValueError if its meaning is in doubt."""
        if value.dtype.kind not in "biuf":
            raise ValueError(f"it is {brief(value.tolist())}, and not numbers")
        long_axes = tuple(size for size in shape if size != 1)
        has_other_axes = self.input.kind == "image" and value.ndim > 1 and value.squeeze().shape != long_axes
        if value.size != math.prod(shape) or has_other_axes:
            raise ValueError(f"it has the shape {value.shape}: {brief(value)}")
        if self.input.dtype != "float32" and value.dtype != self.space.dtype and not self._holds_integers(value):
            raise ValueError(f"it is {value.dtype}, from {value.min():g} to {value.max():g}")
        return value.reshape(shape)

    def arrange(self, value: Array, batch_axes: int = 1) -> Array:
        """Convert [*batch, *space.shape] to [*batch, *input.shape]. It takes tensors too, so that ONNX can trace it."""
        if self._axes:
            order = (*range(batch_axes), *(axis % value.ndim for axis in self._axes))
            value = value.transpose(order) if isinstance(value, np.ndarray) else value.permute(order)
        value = value.reshape((*value.shape[:batch_axes], *self.input.shape))
        if self._start is not None:
            if isinstance(value, np.ndarray):
                return value.astype(np.int64) - self._start
            return value - torch.from_numpy(self._start)
        if self._is_oldest_first:
            return value[..., ::-1] if isinstance(value, np.ndarray) else value.flip(-1)
        return value

    def check(self, values: NDArray[Any], env_name: str) -> None:
        """Refuse arranged values, of the input's dtype, that are not finite or are outside a discrete space."""
        if self._start is not None:
            is_outside = values.view(np.uint64) >= self._classes  # As unsigned, a negative number is enormous.
            if is_outside.any():
                culprit = (values + self._start)[is_outside][0]
                raise misfit(self.name, env_name, self.space, f"it holds {culprit}")
        elif self.input.dtype == "float32":
            check_finite(self.name, values, env_name)

    def _holds_integers(self, value: NDArray[Any]) -> bool:
        """Say whether the value can stand for the classes, or for the bytes, that the space declares."""
        has_fractions = (value != value // 1).any()
        if self.input.classes:
            return not has_fractions
        if has_fractions and value.max() <= 1:  # An image from 0 to 1 would turn black.
            return False
        return bool(0 <= value.min() <= value.max() < 256)


class ObservationReader:
    """The parts of an observation that the agent reads, by name and in the order of the spec's inputs."""

    def __init__(self, spec: EnvSpec, space: Space | None = None) -> None:
        """`space` is that of an env that fits the spec. Its keys may be objects that a spec stores only as text."""
        if space is None:
            space = to_gymnasium(spec.observation_space)
        found = {part_name(path, "observation"): (path, leaf) for path, leaf in leaves(space)}
        self.parts = {name: ObservationPart(name, *found[name], spec) for name in spec.inputs}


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
        elif _is_image(leaf):
            inputs[name] = _image_input(leaf, is_atari)
            if len(leaf.shape) > 2:
                axes_by_name[name] = image_axes(leaf.shape)
        elif leaf.kind != "Ignored":
            inputs[name] = Input(kind="vector", shape=(math.prod(leaf.shape),), dtype="float32")
    return Inputs(inputs, axes_by_name)


def image_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the height's axis, the width's, and then those of the channels, all counted from the end."""
    axes = range(-len(shape), 0)
    # The channels are the shortest axes. Among equals, the last axis is taken first, and then the earliest.
    shortest_first = sorted(axes, key=lambda axis: (shape[axis], axis != -1))
    channels = sorted(shortest_first[:-2])
    height, width = sorted(shortest_first[-2:])
    return height, width, *channels


def _is_image(leaf: SpaceSpec) -> bool:
    if leaf.kind != "Box" or not 2 <= len(leaf.shape) <= _MAX_IMAGE_AXES:
        return False
    return sorted(leaf.shape)[-2] >= MIN_IMAGE_SIDE


def _discrete_input(leaf: SpaceSpec) -> Input:
    counts = np.subtract(leaf.high, leaf.low) + 1
    classes = tuple(np.broadcast_to(counts, math.prod(leaf.shape)).tolist())
    total = sum(classes)
    if total > MAX_CLASSES:
        raise UsageError(f"a discrete observation with {total} values is over the limit of {MAX_CLASSES}; use a Box")
    return Input(kind="discrete", shape=(len(classes),), dtype="int64", classes=classes)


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
