"""Turns an env's observations into the flat, named arrays that an agent takes.

`ObservationReader` does so from the spec, for training, evaluation, `load_policy` and ONNX alike.
"""

import math
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from impala.envs.padding import pad_sequence, pad_text
from impala.envs.spaces import Space, as_array, brief, leaves
from impala.errors import RunError, UsageError
from impala.spaces import to_gymnasium
from impala.spec import EnvSpec, Path, part_name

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
        self.shape = space.shape or ()  # Of the array that `arrange` takes.
        self._axes = spec.image_axes.get(name, ())
        self._is_oldest_first = self.input.flipped or self.input.stacked
        self._classes = np.array(self.input.classes, np.uint64)
        self._start: NDArray[np.int64] | None = None
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            self._start = np.ravel(space.start).astype(np.int64)
        is_converted = bool(self._axes) or self._is_oldest_first or self._start is not None
        self._is_arranged = self.shape == self.input.shape and not is_converted

    def read(self, observation: Any, batch: tuple[int, ...] = ()) -> NDArray[Any]:
        """Find this part in an observation, or in a batch of the shape `batch`, and convert it for the agent."""
        value = as_array(self.find(observation))
        shape = batch + self.shape
        if value.shape != shape or value.dtype != self.space.dtype:
            value = self.conform(value, shape)
        return value if self._is_arranged else self.arrange(value, len(batch))

    def read_one_or_many(self, observation: Any) -> tuple[NDArray[Any], bool]:
        """Return this part with a batch axis in front, not yet arranged, and whether it came as a batch."""
        array = as_array(self.find(observation))
        shape = self.shape
        is_batch = array.ndim == len(shape) + 1 and array.shape[1:] == shape
        if not array.size or not (is_batch or array.size == math.prod(shape)):
            raise ValueError(f"{self.name} should have the shape {shape}, or be a batch of those, not {array.shape}")
        array = self.conform(array, array.shape if is_batch else shape)
        return np.array(array, self.input.dtype, order="C").reshape(-1, *shape), is_batch

    def find(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation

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


class PaddedPart(ObservationPart):
    """A text or a sequence. A batch of them is a tuple, as a Gymnasium vector env gives it."""

    def __init__(self, name: str, path: Path, space: Space, spec: EnvSpec) -> None:
        super().__init__(name, path, space, spec)
        self.shape = self.input.shape
        described = {part_name(path, "observation"): leaf for path, leaf in spec.observation_space.leaves()}
        self._described = described[name]

    def read(self, observation: Any, batch: tuple[int, ...] = ()) -> NDArray[Any]:
        value = self.find(observation)
        if not batch:
            return self._pad(value)
        if isinstance(value, str) or (len(value),) != batch:
            raise ValueError(f"it should have one entry for each of {batch[0]} envs, and is {brief(value)}")
        return np.stack([self._pad(one) for one in value])

    def read_one_or_many(self, observation: Any) -> tuple[NDArray[Any], bool]:
        value = self.find(observation)
        try:
            return self._pad(value)[None], False
        except (ValueError, TypeError, LookupError) as error:
            try:
                return self.read(observation, (len(value),)), True
            except (ValueError, TypeError, LookupError):
                raise ValueError(f"{self.name} should be a {self._described}, or a batch of those: {error}") from None

    def _pad(self, value: Any) -> NDArray[Any]:
        if self.input.kind == "text":
            return pad_text(value, self.shape[0])
        return pad_sequence(value, self._described, self.shape)


class ObservationReader:
    """The parts of an observation that the agent reads, by name and in the order of the spec's inputs."""

    def __init__(self, spec: EnvSpec, space: Space | None = None) -> None:
        """`space` is that of an env that fits the spec. Its keys may be objects that a spec stores only as text."""
        if space is None:
            space = to_gymnasium(spec.observation_space)
        found = {part_name(path, "observation"): (path, leaf) for path, leaf in leaves(space)}
        self.parts: dict[str, ObservationPart] = {}
        for name, item in spec.inputs.items():
            part_type = PaddedPart if item.is_padded else ObservationPart
            self.parts[name] = part_type(name, *found[name], spec)
