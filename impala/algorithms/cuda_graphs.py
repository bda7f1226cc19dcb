"""Replays a gradient step as one CUDA graph: its hundreds of small kernels take longer to launch than to run."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from impala.trajectory import Unroll

Figures = tuple[list[str], Tensor]
Step = Callable[[Unroll], Figures]

_PLAIN_STEPS = 2  # Libraries load kernels and allocate on first use, which a recording does not allow.


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    minibatch: Unroll
    figures: Figures


class GraphedStep:
    """Does what `step` does, with one graph for each width of minibatch.

    A replay runs no Python. So `step` must never read a number from the GPU, and whatever varies between steps must
    be a tensor that is changed in place.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._stream = torch.cuda.Stream()  # The default stream cannot record.
        self._plain_steps: Counter[int] = Counter()
        self._recordings: dict[int, _Recording] = {}

    def __call__(self, minibatch: Unroll) -> Figures:
        width = minibatch.width
        if self._plain_steps[width] < _PLAIN_STEPS:
            self._plain_steps[width] += 1
            return self._plainly(minibatch)
        if width not in self._recordings:
            self._recordings[width] = self._record(minibatch)
        graph, recorded, (names, values) = self._recordings[width]
        for target, source in zip(recorded.tensors().values(), minibatch.tensors().values(), strict=True):
            target.copy_(source)
        graph.replay()
        return names, values.clone()

    def _plainly(self, minibatch: Unroll) -> Figures:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            figures = self._step(minibatch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return figures

    def _record(self, minibatch: Unroll) -> _Recording:
        graph = torch.cuda.CUDAGraph()
        # Local to this thread, for others go on uploading unrolls.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            return _Recording(graph, minibatch, self._step(minibatch))
