"""From a payload to slots of the buffer, on threads, so that neither the socket nor the learner waits for it."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from impala.learner.data.batcher import Entry, summarize
from impala.learner.data.buffer import UnrollBuffer
from impala.learner.timing import StageTimer
from impala.spec import EnvSpec
from impala.system import machine
from impala.unroll import Unroll
from impala.wire.tensors import UnrollCodec

Label = TypeVar("Label")

_MAX_THREADS = 4  # One thread decodes over a million Atari frames a second.


class Loader:
    """Decodes a delivery, checks it, and copies it into the buffer.

    With `overlap`, it decodes into pinned memory, and copies on a second stream while the GPU computes.
    """

    def __init__(
        self, codec: UnrollCodec, buffer: UnrollBuffer, spec: EnvSpec, timer: StageTimer, overlap: bool
    ) -> None:
        self.buffer = buffer
        self.spec = spec
        self.timer = timer
        self._codec = codec
        self._stream = None
        if overlap:
            self._stream = torch.cuda.Stream(buffer.device)
            # The current stream may still be filling the buffer with zeros.
            self._stream.wait_stream(torch.cuda.current_stream(buffer.device))

    def load(self, slots: range, signature: str, payload: bytes | memoryview) -> list[Entry]:
        """Fill the slots, and describe what is in them. Raises BadMessage if the delivery must not be trained on."""
        with self.timer.timing("decode"):
            unroll, packed = self._codec.decode_packed(signature, payload, pinned=self._stream is not None)
            entries = summarize(unroll, slots, self.spec)
        with self.timer.timing("copy"):
            self._copy(slots, unroll, packed)
        return entries

    def _copy(self, slots: range, unroll: Unroll, packed: Tensor) -> None:
        if self.buffer.device.type == "cpu":
            self.buffer.write(slots, unroll)
        elif self._stream is None:
            self._upload(slots, unroll, packed)
        else:
            with torch.cuda.stream(self._stream):
                self._upload(slots, unroll, packed)
            self._stream.record_event().synchronize()

    def _upload(self, slots: range, unroll: Unroll, packed: Tensor) -> None:
        """Send the delivery in one piece, because a blocking copy waits for all the work that the GPU has queued."""
        uploaded = packed.to(self.buffer.device, non_blocking=self._stream is not None)
        self.buffer.write(slots, unroll, self._codec.unpack(uploaded))


class _Encoded(NamedTuple):
    signature: str
    payload: memoryview


class DecodeQueue(Generic[Label]):
    """Runs a loader on threads, and gives the results in the order of arrival, each with its caller's label.

    A delivery for which the buffer has no room waits compressed. The grants bound how many can be waiting.
    """

    def __init__(self, loader: Loader, wake: Callable[[], None]) -> None:
        """`wake` is called, on another thread, whenever `finished` has something new."""
        self._loader = loader
        self._wake = wake
        self._threads = ThreadPoolExecutor(min(_MAX_THREADS, machine.cores()), "impala-decode")
        self._waiting: deque[tuple[Label, _Encoded]] = deque()
        self._loading: deque[tuple[Label, range, Future[list[Entry]]]] = deque()

    def add(self, label: Label, signature: str, payload: memoryview) -> None:
        self._waiting.append((label, _Encoded(signature, payload)))

    def finished(self) -> Iterator[tuple[Label, Future[list[Entry]]]]:
        """Yield the deliveries that are in the buffer or were refused, and start on those that there is room for."""
        while self._loading:
            label, slots, result = self._loading[0]
            if not result.done():
                break
            self._loading.popleft()
            if result.exception():
                self._loader.buffer.release(slots)
            yield label, result
        self._start_loading()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _start_loading(self) -> None:
        while self._waiting:
            slots = self._loader.buffer.claim()
            if slots is None:
                return
            label, encoded = self._waiting.popleft()
            result = self._threads.submit(self._loader.load, slots, encoded.signature, encoded.payload)
            self._loading.append((label, slots, result))
            result.add_done_callback(lambda _: self._wake())
