"""Delta convolution: a torso's layers, computed in C and only where the image has changed since the step before.

The result is that of the plain layers, gradients included, and only the order of the sums differs. `native/encoder.h`
explains the method. It is for a CPU, because a GPU convolves a whole image faster than it could find what to skip.
"""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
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


class _DeltaConv:
    """The kernels compute up to the dense layer's pre-activations, always in float32. Torch does the rest."""

    def __init__(self, normalizer: Normalizer, torso: ImageTorso, instruction_set: str | None = None) -> None:
        self._normalizer = normalizer
        self._convolutions = [layer for layer in torso.convolutions if isinstance(layer, nn.Conv2d)]
        linear, self._norm, _ = torso.dense
        assert isinstance(linear, nn.Linear)
        self._linear = linear
        self._padding = -linear.out_features % _BLOCK
        self._instruction_set = instruction_set or native.kernels.instruction_sets()[0]

    def _plan(self, images: Tensor) -> tuple[Any, int]:
        shapes = tuple(_shape(layer) for layer in self._convolutions)
        return _plan(images.shape[2], shapes, self._linear.out_features + self._padding, self._instruction_set)

    def _parameters(self) -> tuple[Tensor, Tensor]:
        """Return all but the dense layer's weights, end to end as the kernels take them, and then those weights."""
        parts = [part for layer in self._convolutions for part in _packed_convolution(layer)]
        parts.append(functional.pad(self._linear.bias, (0, self._padding)))
        dense: Tensor = self._linear.weight
        if self._padding:
            dense = functional.pad(dense, (0, 0, 0, self._padding))
        return torch.cat(parts), dense

    def _activate(self, outputs: Tensor) -> Tensor:
        if self._padding:
            outputs = outputs[:, : -self._padding]
        normalized: Tensor = self._norm(outputs)
        return normalized.relu()


class OverTime(_DeltaConv):
    """The learner's side: every step of a minibatch at once, with gradients."""

    def __call__(self, images: Tensor) -> Tensor:  # [T, B, H, W, 4] to [T × B, features]
        network, _ = self._plan(images)
        return self._activate(_Encode.apply(*self._parameters(), images.contiguous(), network, self._normalizer))


class StepByStep(_DeltaConv):
    """An actor's side: one step of each env at a time. Call `forget` when the weights change."""

    def __init__(self, normalizer: Normalizer, torso: ImageTorso, instruction_set: str | None = None) -> None:
        super().__init__(normalizer, torso, instruction_set)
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
        return self._activate(self._outputs)

    @torch.no_grad()
    def _prepare(self, images: Tensor) -> None:
        """Lay the weights out for the kernels, and make room for each env's memory."""
        envs = images.shape[1]
        network, memory_size = self._plan(images)
        others, dense = self._parameters()
        self._network = (network, _joined(others, dense).numpy(), *_normalization(self._normalizer))
        self._previous_images = torch.empty(images.shape, dtype=torch.uint8).numpy()
        self._memories = dense.new_empty(envs, memory_size).numpy()
        self._outputs = dense.new_empty(envs, len(dense))
        self._output_array = self._outputs.numpy()
        self._has_weights = True
        self._steps = 0


class _Encode(torch.autograd.Function):
    """Each of torch's threads takes a share of the columns."""

    @staticmethod
    def forward(
        context: Any, others: Tensor, dense: Tensor, images: Tensor, network: Any, normalizer: Normalizer
    ) -> Tensor:
        steps, width = images.shape[:2]
        context.parameters = _joined(others, dense).numpy()
        context.dense_shape = dense.shape
        outputs = dense.new_empty(steps * width, len(dense))
        arguments = (network, context.parameters, *_normalization(normalizer), images.numpy(), outputs.numpy())
        threads = min(width, torch.get_num_threads())
        shares = list(itertools.pairwise(width * n // threads for n in range(threads + 1)))
        context.recordings = _in_threads(lambda share: native.kernels.forward(*arguments, width, *share), shares)
        return outputs

    @staticmethod
    def backward(context: Any, of_outputs: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        arguments = (context.parameters, of_outputs.contiguous().numpy())

        def gradient(recording: Any) -> Tensor:
            of_parameters = of_outputs.new_empty(len(context.parameters))
            native.kernels.backward(recording, *arguments, of_parameters.numpy())
            return of_parameters

        total = reduce(Tensor.add_, _in_threads(gradient, context.recordings))
        of_dense = total.new_empty(context.dense_shape)
        native.kernels.transpose(total[-of_dense.numel() :].numpy(), of_dense.shape[1], of_dense.numpy())
        return total[: -of_dense.numel()], of_dense, None, None, None


@cache
def _plan(side: int, shapes: tuple[tuple[int, int, int], ...], outputs: int, instruction_set: str) -> tuple[Any, int]:
    return native.kernels.plan(side, list(shapes), outputs, instruction_set)


def _joined(others: Tensor, dense: Tensor) -> Tensor:
    """Return all the parameters. The dense layer's weights come last, with a row for each input."""
    parameters = dense.new_empty(len(others) + dense.numel())
    parameters[: len(others)] = others
    native.kernels.transpose(dense.detach().contiguous().numpy(), len(dense), parameters[len(others) :].numpy())
    return parameters


def _shape(layer: nn.Conv2d) -> tuple[int, int, int]:
    return layer.kernel_size[0], layer.stride[0], layer.out_channels


def _packed_convolution(layer: nn.Conv2d) -> tuple[Tensor, Tensor]:
    """Return the bias, and the weights as the kernels take them."""
    kernel, stride, channels = _shape(layer)
    reach = kernel // stride
    by_cell = layer.weight.reshape(channels, layer.in_channels, reach, stride, reach, stride)
    # A cell is the kernel's last for the first output that it reaches, hence the flip.
    weights = by_cell.flip(2, 4).permute(3, 5, 1, 2, 4, 0)  # [y, x, input channel] of a cell by [y, x, channel] reached
    assert layer.bias is not None
    return layer.bias, weights.flatten()


def _normalization(normalizer: Normalizer) -> tuple[Any, Any, float]:
    return normalizer.mean.numpy(), normalizer.scale.numpy(), normalizer.LIMIT


def _in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    others = [_thread_pool().submit(function, item) for item in items[1:]]
    return [function(items[0]), *(other.result() for other in others)]


@cache
def _thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="impala-convolve")
