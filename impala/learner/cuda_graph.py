"""A gradient step as a CUDA graph, which launches all its kernels with one call."""

import contextlib
import gc
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from impala.errors import RunError
from impala.learner.data.buffer import MinibatchIndex, UnrollBuffer
from impala.learner.metric_sums import StepMetrics
from impala.learner.timing import StageTimer

TrainStep = Callable[[UnrollBuffer, MinibatchIndex], StepMetrics]
"""Gathers a minibatch from the buffer, and takes a gradient step on it."""

# A graph serves one buffer and one shape. A batch that does not divide evenly has minibatches of two shapes.
_GraphKey = tuple[UnrollBuffer, tuple[int, int]]

_WARM_UP_STEPS = 3  # cuDNN and cuBLAS choose kernels and allocate on their first calls, which cannot be captured.


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: MinibatchIndex
    metrics: StepMetrics


class _Place(NamedTuple):
    """Where a module keeps one of its parameters or buffers."""

    module: nn.Module
    name: str
    tensor: Tensor
    memory: Tensor  # A view that stays where it is when the `data` of the tensor is replaced.

    def current(self) -> Tensor:
        tensor: Tensor = getattr(self.module, self.name)
        return tensor

    def has_moved(self) -> bool:
        return self.current().data_ptr() != self.memory.data_ptr()

    def move_back(self) -> None:
        self.tensor.data = self.memory
        setattr(self.module, self.name, self.tensor)


class GraphedStep:
    """Captures `train` and then replays it. The metrics that it returns are valid only until its next call."""

    def __init__(self, train: TrainStep, nets: nn.Module, timer: StageTimer) -> None:
        self._train = train
        self._nets = nets
        self._timer = timer
        self._stream = torch.cuda.Stream()
        self._calls: Counter[_GraphKey] = Counter()
        self._captures: dict[_GraphKey, _Capture] = {}

    def __call__(self, buffer: UnrollBuffer, index: MinibatchIndex) -> StepMetrics:
        key = (buffer, index.shape)
        if key not in self._captures:
            self._calls[key] += 1
            if self._calls[key] <= _WARM_UP_STEPS:
                return self._warm_up(buffer, index)
            self._captures[key] = self._capture(buffer, index._replace(places=index.places.clone()))
        capture = self._captures[key]
        capture.inputs.places.copy_(index.places)
        with self._timer.timing("step"):
            capture.graph.replay()
        return capture.metrics

    def _warm_up(self, buffer: UnrollBuffer, index: MinibatchIndex) -> StepMetrics:
        """Take a real step, on the stream that will be captured."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            metrics = self._train_in_place(buffer, index)
        torch.cuda.current_stream().wait_stream(self._stream)
        return metrics

    def _capture(self, buffer: UnrollBuffer, index: MinibatchIndex) -> _Capture:
        graph = torch.cuda.CUDAGraph()
        # Other threads go on copying unrolls meanwhile, which the default mode would take for an error.
        capturing = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        try:
            # The stream is entered here too, because an older torch stays on it if the capture fails as it ends.
            with _without_garbage_collection(), torch.cuda.stream(self._stream), capturing:
                metrics = self._train_in_place(buffer, index)
        except RuntimeError as error:
            raise RunError(f"this step cannot be a CUDA graph; use --optim.cuda-graph false\n{error}") from error
        return _Capture(graph, index, metrics)

    def _train_in_place(self, buffer: UnrollBuffer, index: MinibatchIndex) -> StepMetrics:
        """Take a step. If a user's loss replaces a module's tensor, move it back to the memory that a replay reads.

        If the step fails, such a tensor keeps its old value. A capture computes nothing, so the new one would be
        garbage, which the run would save as it ends.
        """
        places = _places_in(self._nets)
        try:
            metrics = self._train(buffer, index)
            for place in filter(_Place.has_moved, places):
                place.memory.copy_(place.current().detach())
        finally:
            for place in filter(_Place.has_moved, places):
                place.move_back()
        return metrics


def _places_in(nets: nn.Module) -> list[_Place]:
    places = []
    for module in nets.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            places.append(_Place(module, name, tensor, tensor.detach()))
    return places


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Collect now and not inside, where freeing an earlier graph would break a capture. torch does neither."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
