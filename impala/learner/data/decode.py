"""From a payload to slots of the store, on threads, so that neither the socket nor the learner waits for it."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import torch

from impala.learner.data.batcher import Entry, summarize
from impala.learner.data.buffer import UnrollBuffer
from impala.learner.timing import StageTimer
from impala.spec import EnvSpec
from impala.system import machine
from impala.wire.tensors import UnrollCodec

Label = TypeVar("Label")

_MAX_THREADS = 4  # One decodes over a million Atari frames a second.


class Loader:
    """With `overlap`, it decodes into pinned memory, and copies on a second stream while the GPU computes."""

    def __init__(
        self, codec: UnrollCodec, buffer: UnrollBuffer, spec: EnvSpec, timer: StageTimer, overlap: bool
    ) -> None:
        self.buffer = buffer
        self.timer = timer
        self._codec = codec
        self.spec = spec
        self._stream = torch.cuda.Stream(buffer.device) if overlap else None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(buffer.device))  # Which fills the store with zeros.

    def load(self, slots: range, signature: str, payload: bytes | memoryview) -> list[Entry]:
        with self.timer.timing("decode"):
            unroll = self._codec.decode(signature, payload, pinned=self._stream is not None)
            entries = summarize(unroll, slots, self.spec)
        with self.timer.timing("copy"):
            if self._stream is None:
                self.buffer.write(slots, unroll)
            else:
                with torch.cuda.stream(self._stream):
                    self.buffer.write(slots, unroll, non_blocking=True)
                self._stream.record_event().synchronize()
        return entries


class Intake(Generic[Label]):
    """Keeps the order of arrival. What the store has no room for waits compressed, and the grants bound how much."""

    def __init__(self, loader: Loader, wake: Callable[[], None]) -> None:
        self._loader = loader
        self._wake = wake
        self._threads = ThreadPoolExecutor(min(_MAX_THREADS, machine.cores()), "impala-intake")
        self._waiting: deque[tuple[Label, str, memoryview]] = deque()
        self._loading: deque[tuple[Label, range, Future[list[Entry]]]] = deque()

    def add(self, label: Label, signature: str, payload: memoryview) -> None:
        self._waiting.append((label, signature, payload))

    def finished(self) -> Iterator[tuple[Label, Future[list[Entry]]]]:
        """Yield what is in the store or was refused, and start on what there is room for."""
        buffer = self._loader.buffer
        while self._loading and self._loading[0][2].done():
            label, slots, loaded = self._loading.popleft()
            if loaded.exception():
                buffer.release(slots)
            yield label, loaded
        while self._waiting and (claimed := buffer.claim()):
            label, signature, payload = self._waiting.popleft()
            loading = self._threads.submit(self._loader.load, claimed, signature, payload)
            self._loading.append((label, claimed, loading))
            loading.add_done_callback(lambda _: self._wake())

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
