"""A gradient step as a CUDA graph, which launches all its kernels with one call."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from impala.errors import RunError
from impala.learner.data.buffer import MinibatchIndex, UnrollBuffer
from impala.learner.step import StepMetrics
from impala.learner.timing import StageTimer

Train = Callable[[UnrollBuffer, MinibatchIndex], StepMetrics]

_WARM_UP_STEPS = 3  # cuDNN and cuBLAS choose kernels and allocate on their first calls, which cannot be captured.


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    picks: MinibatchIndex
    metrics: StepMetrics


class Graphed:
    """Stands in for `train`. The figures that it returns hold until its next call."""

    def __init__(self, train: Train, nets: nn.Module, timer: StageTimer) -> None:
        self._train = train
        self._nets = nets
        self._timer = timer
        self._stream = torch.cuda.Stream()
        # By store and shape. A batch that does not divide evenly has minibatches of two shapes.
        self._calls: Counter[tuple[UnrollBuffer, tuple[int, int]]] = Counter()
        self._captures: dict[tuple[UnrollBuffer, tuple[int, int]], _Capture] = {}

    def __call__(self, buffer: UnrollBuffer, picks: MinibatchIndex) -> StepMetrics:
        key = buffer, picks.shape
        if key not in self._captures:
            self._calls[key] += 1
            if self._calls[key] <= _WARM_UP_STEPS:
                return self._warm_up(buffer, picks)
            self._captures[key] = self._capture(buffer, picks._replace(places=picks.places.clone()))
        graph, static, metrics = self._captures[key]
        static.places.copy_(picks.places)
        with self._timer.timing("step"):
            graph.replay()
        return metrics

    def _warm_up(self, buffer: UnrollBuffer, picks: MinibatchIndex) -> StepMetrics:
        """A real step, on the stream that will be captured."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            metrics = self._in_place(buffer, picks)
        torch.cuda.current_stream().wait_stream(self._stream)
        return metrics

    def _capture(self, buffer: UnrollBuffer, picks: MinibatchIndex) -> _Capture:
        graph = torch.cuda.CUDAGraph()
        try:
            # Other threads go on copying unrolls meanwhile, which the default mode would take for an error.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                metrics = self._in_place(buffer, picks)
        except RuntimeError as error:
            raise RunError(f"this step cannot be a CUDA graph; use --optim.cuda-graph false\n{error}") from error
        return _Capture(graph, picks, metrics)

    def _in_place(self, buffer: UnrollBuffer, picks: MinibatchIndex) -> StepMetrics:
        """Step, and move any buffer that was replaced back to its old memory, which is where a replay reads it."""
        modules = self._nets.modules()
        buffers = [(module, *named) for module in modules for named in module.named_buffers(recurse=False)]
        metrics = self._train(buffer, picks)
        for module, name, old in buffers:
            if (new := getattr(module, name)) is not old:
                setattr(module, name, old.copy_(new.detach()))
        return metrics
