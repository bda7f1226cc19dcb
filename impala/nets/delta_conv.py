"""Delta convolution: a torso's layers, computed in C and only where the image has changed since the step before.

The result is that of the plain layers, gradients included, and only the order of the sums differs. `native/encoder.h`
explains the method. It is for a CPU, because a GPU convolves a whole image faster than it could find what to skip.
"""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from typing import Any, NamedTuple, TypeVar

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


class _Run(NamedTuple):
    """Neighbouring columns that have the same normalisation."""

    first: int
    end: int
    normalization: tuple[Any, Any, float]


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

    def __call__(self, images: Tensor, task: Tensor | None = None) -> Tensor:  # [T, B, H, W, 4] to [T × B, features]
        """Each of torch's threads takes a share of the columns. `task` is [B], if the statistics are for each task."""
        network, _ = self._plan(images)
        width = images.shape[1]
        threads = min(width, torch.get_num_threads())
        tasks = None if task is None else task.tolist()
        bounds = itertools.pairwise(width * n // threads for n in range(threads + 1))
        shares = [_runs(self._normalizer, tasks, first, end) for first, end in bounds]
        return self._activate(_Encode.apply(*self._parameters(), images.contiguous(), network, shares))


class StepByStep(_DeltaConv):
    """An actor's side: one step of each env at a time. Call `forget` when the weights change."""

    def __init__(self, normalizer: Normalizer, torso: ImageTorso, instruction_set: str | None = None) -> None:
        super().__init__(normalizer, torso, instruction_set)
        self._previous_images = torch.empty(0, dtype=torch.uint8).numpy()
        self._runs: list[_Run] = []
        self._tasks: list[int] | None = None
        self._has_weights = False
        self._steps = 0  # Since it took up the weights.

    def forget(self) -> None:
        self._has_weights = False

    def __call__(self, images: Tensor, task: Tensor | None = None) -> Tensor:  # [1, B, H, W, 4] to [B, features]
        pixels = images.contiguous().numpy()[0]
        tasks = None if task is None else task.tolist()
        if not self._has_weights or pixels.shape != self._previous_images.shape or tasks != self._tasks:
            self._tasks = tasks
            self._prepare(images)
        is_fresh = self._steps % _STEPS_BETWEEN_FRESH_STARTS == 0
        self._steps += 1
        for first, end, normalization in self._runs:
            columns = slice(first, end)
            now = (pixels[columns], self._output_array[columns])
            before = (self._previous_images[columns], self._memories[columns])
            native.kernels.step(self._network, self._weights, *normalization, *now, *before, is_fresh)
        return self._activate(self._outputs)

    @torch.no_grad()
    def _prepare(self, images: Tensor) -> None:
        """Lay the weights out for the kernels, and make room for each env's memory."""
        envs = images.shape[1]
        network, memory_size = self._plan(images)
        others, dense = self._parameters()
        self._network = network
        self._weights = _joined(others, dense).numpy()
        self._runs = _runs(self._normalizer, self._tasks, 0, envs)
        self._previous_images = torch.empty(images.shape[1:], dtype=torch.uint8).numpy()
        self._memories = dense.new_empty(envs, memory_size).numpy()
        self._outputs = dense.new_empty(envs, len(dense))
        self._output_array = self._outputs.numpy()
        self._has_weights = True
        self._steps = 0


class _Encode(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, others: Tensor, dense: Tensor, images: Tensor, network: Any, shares: list[list[_Run]]
    ) -> Tensor:
        steps, width = images.shape[:2]
        context.parameters = _joined(others, dense).numpy()
        context.dense_shape = dense.shape
        outputs = dense.new_empty(steps * width, len(dense))
        arrays = (images.numpy(), outputs.numpy())

        def record(run: _Run) -> Any:
            columns = (width, run.first, run.end)
            return native.kernels.forward(network, context.parameters, *run.normalization, *arrays, *columns)

        context.recordings = _in_threads(lambda share: [record(run) for run in share], shares)
        return outputs

    @staticmethod
    def backward(context: Any, of_outputs: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        arguments = (context.parameters, of_outputs.contiguous().numpy())

        def gradient(recording: Any) -> Tensor:
            of_parameters = of_outputs.new_empty(len(context.parameters))
            native.kernels.backward(recording, *arguments, of_parameters.numpy())
            return of_parameters

        of_shares = _in_threads(lambda share: reduce(Tensor.add_, map(gradient, share)), context.recordings)
        total = reduce(Tensor.add_, of_shares)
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


def _runs(normalizer: Normalizer, tasks: list[int] | None, first: int, end: int) -> list[_Run]:
    """Split some columns wherever their task changes."""
    mean = normalizer.mean.numpy()
    scale = normalizer.scale.numpy()
    if tasks is None:
        return [_Run(first, end, (mean, scale, normalizer.LIMIT))]
    changes = [column for column in range(first + 1, end) if tasks[column] != tasks[column - 1]]
    runs = []
    for start, stop in itertools.pairwise([first, *changes, end]):
        task = tasks[start]
        runs.append(_Run(start, stop, (mean[task], scale[task], normalizer.LIMIT)))
    return runs


def _in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    others = [_thread_pool().submit(function, item) for item in items[1:]]
    return [function(items[0]), *(other.result() for other in others)]


@cache
def _thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="impala-convolve")
