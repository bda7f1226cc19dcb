"""Decodes unrolls on threads, so that neither the socket nor the learner waits for zstd."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Generic, TypeVar

import torch

from impala import machine
from impala.trajectory import Unroll
from impala.wire.tensors import UnrollCodec

Decode = Callable[[str, memoryview], Unroll]
Label = TypeVar("Label")

_MAX_THREADS = 4  # One decodes over a million Atari frames a second.


class Decoder(Generic[Label]):
    """Hands unrolls back in the order of their arrival. The grants bound how many it holds."""

    def __init__(self, decode: Decode, wake: Callable[[], None]) -> None:
        self._decode = decode
        self._wake = wake
        self._threads = ThreadPoolExecutor(min(_MAX_THREADS, machine.cores()), "impala-decoder")
        self._pending: deque[tuple[Label, Future[Unroll]]] = deque()

    def start(self, label: Label, signature: str, payload: memoryview) -> None:
        future = self._threads.submit(self._decode, signature, payload)
        self._pending.append((label, future))
        future.add_done_callback(lambda _: self._wake())

    def finished(self) -> Iterator[tuple[Label, Future[Unroll]]]:
        while self._pending and self._pending[0][1].done():
            yield self._pending.popleft()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


def uploading(codec: UnrollCodec, device: torch.device) -> Decode:
    """Decode into pinned memory, and copy the observations, which are nearly all of it, while the GPU computes."""
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def decode(signature: str, payload: memoryview) -> Unroll:
        unroll = codec.decode(signature, payload, pinned=True)
        with torch.cuda.stream(copying):
            observation = {key: value.to(device, non_blocking=True) for key, value in unroll.observation.items()}
        for value in observation.values():
            value.record_stream(computing)  # Or its memory could be reused while the learner still reads it.
        copying.synchronize()
        return replace(unroll, observation=observation)

    return decode
