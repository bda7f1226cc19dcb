"""Delta convolution: a torso's convolutions, computed in C and only where the image has changed since the step before.

The result is that of the plain layers, gradients included, and only the order of the sums differs. `native/encoder.h`
explains the method. It is for a CPU, because a GPU convolves a whole image faster than it could find what to skip.
"""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from impala import native
from impala.nets.normalizers import Normalizer
from impala.nets.torsos import ImageTorso

Item = TypeVar("Item")
Result = TypeVar("Result")

_BLOCK = 64  # The kernels need a dense layer to have a multiple of this many units.
_STEPS_BETWEEN_FRESH_STARTS = 512  # Rounding errors add up from one change to the next.


class OverTime:
    """The learner's side: every step of a minibatch at once, with gradients. The dense layer is left to torch."""

    def __init__(self, normalizer: Normalizer, torso: ImageTorso, instruction_set: str | None = None) -> None:
        self._normalizer = normalizer
        self._torso = torso
        self._instruction_set = instruction_set or native.kernels.instruction_sets()[0]

    def __call__(self, images: Tensor) -> Tensor:  # [T, B, H, W, 4] to [T × B, features]
        convolutions = _convolutions(self._torso)
        shapes = tuple(_shape(layer) for layer in convolutions)
        network, outputs, _ = _plan(images.shape[2], shapes, self._instruction_set)
        parameters = torch.cat([part for layer in convolutions for part in _packed_convolution(layer)])
        convolved = _Convolve.apply(parameters, images.contiguous(), network, outputs, self._normalizer)
        features: Tensor = self._torso.dense(convolved.flatten(0, 1))
        return features


class StepByStep:
    """An actor's side: one step of each env at a time, with the dense layer too. Call `forget` when weights change."""

    def __init__(self, normalizer: Normalizer, torso: ImageTorso, instruction_set: str | None = None) -> None:
        self._normalizer = normalizer
        self._torso = torso
        self._instruction_set = instruction_set or native.kernels.instruction_sets()[0]
        self._previous_images = torch.empty(0, dtype=torch.uint8).numpy()
        self._has_weights = False
        self._steps = 0  # Since it took up the weights.

    def forget(self) -> None:
        self._has_weights = False

    def __call__(self, images: Tensor) -> Tensor:  # [1, B, H, W, 4] to [B, features]
        pixels = images.contiguous().numpy()
        if not self._has_weights or pixels.shape != self._previous_images.shape:
            self._prepare(images)
        is_fresh = self._steps % _STEPS_BETWEEN_FRESH_STARTS == 0
        self._steps += 1
        native.kernels.step(*self._network, pixels, self._output_array, self._previous_images, self._memories, is_fresh)
        normalized: Tensor = self._norm(self._outputs)
        return normalized.relu()

    @torch.no_grad()
    def _prepare(self, images: Tensor) -> None:
        """Lay the weights out for the kernels, and make room for each env's memory."""
        _, envs, side, *_ = images.shape
        convolutions = _convolutions(self._torso)
        linear, self._norm, _ = self._torso.dense
        assert isinstance(linear, nn.Linear)
        shapes = [_shape(layer) for layer in convolutions]
        last_side = round((linear.in_features / convolutions[-1].out_channels) ** 0.5)
        padding = -linear.out_features % _BLOCK
        shapes.append((last_side, last_side, linear.out_features + padding))
        network, outputs, memory_size = _plan(side, tuple(shapes), self._instruction_set)

        parts = [part for layer in convolutions for part in _packed_convolution(layer)]
        parts += [functional.pad(linear.weight.T, (0, padding)).flatten(), functional.pad(linear.bias, (0, padding))]
        self._network = (network, torch.cat(parts).numpy(), *_normalization(self._normalizer))
        self._previous_images = torch.empty(images.shape, dtype=torch.uint8).numpy()
        self._memories = torch.empty(envs, memory_size).numpy()
        padded = torch.empty(envs, outputs)
        self._output_array = padded.numpy()
        self._outputs = padded[:, : linear.out_features]
        self._has_weights = True
        self._steps = 0


class _Convolve(torch.autograd.Function):
    """Each of torch's threads takes a share of the columns."""

    @staticmethod
    def forward(
        context: Any, parameters: Tensor, images: Tensor, network: Any, outputs: int, normalizer: Normalizer
    ) -> Tensor:
        steps, width = images.shape[:2]
        features = torch.empty(steps, width, outputs)
        arguments = (
            network,
            parameters.detach().numpy(),
            *_normalization(normalizer),
            images.numpy(),
            features.numpy(),
        )
        threads = min(width, torch.get_num_threads())
        shares = list(itertools.pairwise(width * n // threads for n in range(threads + 1)))
        context.recordings = _in_threads(lambda share: native.kernels.forward(*arguments, width, *share), shares)
        context.save_for_backward(parameters, features)
        return features

    @staticmethod
    def backward(context: Any, of_features: Tensor) -> tuple[Tensor, None, None, None, None]:
        parameters, features = context.saved_tensors
        arguments = (parameters.detach().numpy(), features.detach().numpy(), of_features.contiguous().numpy())

        def gradient(recording: Any) -> Tensor:
            of_parameters = torch.zeros(len(parameters))
            native.kernels.backward(recording, *arguments, of_parameters.numpy())
            return of_parameters

        return torch.stack(_in_threads(gradient, context.recordings)).sum(0), None, None, None, None


@cache
def _plan(side: int, shapes: tuple[tuple[int, int, int], ...], instruction_set: str) -> tuple[Any, int, int]:
    return native.kernels.plan(side, list(shapes), instruction_set)


def _convolutions(torso: ImageTorso) -> list[nn.Conv2d]:
    return [layer for layer in torso.convolutions if isinstance(layer, nn.Conv2d)]


def _shape(layer: nn.Conv2d) -> tuple[int, int, int]:
    return layer.kernel_size[0], layer.stride[0], layer.out_channels


def _packed_convolution(layer: nn.Conv2d) -> tuple[Tensor, Tensor]:
    """Return the weights as the kernels take them, and the bias."""
    kernel, stride, channels = _shape(layer)
    reach = kernel // stride
    by_cell = layer.weight.reshape(channels, layer.in_channels, reach, stride, reach, stride)
    # A cell is the kernel's last for the first output that it reaches, hence the flip.
    weights = by_cell.flip(2, 4).permute(3, 5, 1, 2, 4, 0)  # [y, x, input channel] of a cell by [y, x, channel] reached
    assert layer.bias is not None
    return weights.flatten(), layer.bias


def _normalization(normalizer: Normalizer) -> tuple[Any, Any, float]:
    return normalizer.mean.numpy(), normalizer.scale.numpy(), normalizer.LIMIT


def _in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    others = [_thread_pool().submit(function, item) for item in items[1:]]
    return [function(items[0]), *(other.result() for other in others)]


@cache
def _thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="impala-convolve")
