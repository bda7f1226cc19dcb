"""Unrolls and weights as bytes. Both sides know the shapes, so only the raw contents travel."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import zstandard
from numpy.typing import NDArray
from torch import Tensor, nn

from impala.learner.divergence import check_sound
from impala.spec import ILLEGAL, MASK, TASK, EnvSpec
from impala.unroll import Unroll
from impala.wire.messages import BadMessage

_MAX_WINDOW = 2**23


class _Packing:
    """The places of named tensors in one buffer."""

    def __init__(self, like: dict[str, Tensor]) -> None:
        self._places: dict[str, tuple[slice, torch.dtype, torch.Size]] = {}
        self.size = 0
        for name, tensor in like.items():
            self._places[name] = slice(self.size, self.size + tensor.nbytes), tensor.dtype, tensor.shape
            self.size += -(-tensor.nbytes // 64) * 64  # Aligned for any type.
        described = [(name, str(tensor.dtype), tuple(tensor.shape)) for name, tensor in like.items()]
        self.signature = hashlib.sha256(ascii(described).encode()).hexdigest()[:16]

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        return {name: buffer[span].view(dtype).view(shape) for name, (span, dtype, shape) in self._places.items()}


class UnrollCodec:
    """For unrolls of the same shapes as `like`. Several threads may decode at once."""

    def __init__(self, like: Unroll, spec: EnvSpec) -> None:
        self._packing = _Packing(like.tensors())
        # What each whole number must stay below. An action has its choices first.
        self._limits: dict[str, Any] = {"first": 2, "terminal": 2}
        self._limits |= {f"observation/{MASK}": 2, f"observation/{TASK}": spec.tasks}
        self._choices = len(spec.actions.discrete) if spec.actions.kind == "Mixed" else None
        if spec.actions.discrete:
            self._limits |= dict.fromkeys(("action", "previous_action"), np.array(spec.actions.discrete))
        self._limits |= {f"observation/{key}": np.array(i.classes) for key, i in spec.inputs.items() if i.classes}
        self.signature = self._packing.signature
        self.max_payload = self._packing.size + self._packing.size // 128 + 1024  # What zstd makes of pure noise.
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._buffer: Tensor | None = None

    def encode(self, unroll: Unroll) -> bytes:
        if self._buffer is None:
            self._buffer = torch.zeros(self._packing.size, dtype=torch.uint8)
        for view, tensor in zip(self._packing.views(self._buffer).values(), unroll.tensors().values(), strict=True):
            view.copy_(tensor)
        return self._compressor.compress(self._buffer.numpy().data)

    def decode(self, signature: str, payload: bytes | memoryview, pinned: bool = False) -> Unroll:
        size = self._packing.size
        try:
            # The frame's own claim is checked first, and a reader with a fixed buffer could not exceed it anyway.
            if signature != self.signature or zstandard.frame_content_size(payload) != size:
                raise BadMessage("shapes", "the unroll's shapes are not this run's")
            buffer = torch.empty(size, dtype=torch.uint8, pin_memory=pinned)
            reader = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW).stream_reader(payload)
            if reader.readinto(buffer.numpy().data) != size:
                raise BadMessage("malformed", "the unroll is cut short")
        except zstandard.ZstdError as error:
            raise BadMessage("malformed", f"the unroll does not decompress: {error}") from None
        tensors = self._packing.views(buffer)
        tensors["logits"].clamp_(min=ILLEGAL)
        for name, tensor in tensors.items():
            self._check(name, tensor.numpy())
        return Unroll.from_tensors(tensors)

    def _check(self, name: str, values: NDArray[Any]) -> None:
        # By a sum of squares, which also overflows for numbers that would overflow in a loss.
        if name != "info" and values.dtype.kind == "f" and not np.isfinite(np.einsum("i,i", *[values.ravel()] * 2)):
            raise BadMessage("values", f"its {name} is NaN, infinite or enormous")
        if name in self._limits:
            numbers = values.view(np.uint8) if values.dtype == bool else values
            numbers = numbers[..., : self._choices] if name in ("action", "previous_action") else numbers
            if ((numbers < 0) | (numbers >= self._limits[name])).any():
                raise BadMessage("values", f"its {name} is out of range")


class WeightsCodec:
    """For the state of nets like `like`. With `halved`, parameters travel as bf16; buffers keep their type."""

    def __init__(self, like: nn.Module, halved: bool) -> None:
        state = like.state_dict()
        dtype = torch.bfloat16 if halved else torch.float32
        state |= {name: torch.empty(value.shape, dtype=dtype, device="meta") for name, value in like.named_parameters()}
        self._packing = _Packing(state)
        self._signature = self._packing.signature.encode()
        self._inbox: tuple[memoryview, dict[str, Tensor]] | None = None

    def snapshot(self, net: nn.Module, overlap: bool = False) -> Callable[[], bytes]:
        """Copy the weights as they are now. The function returned, which any thread may call, gives their bytes.

        That function raises `Diverged` if they are ruined.
        """
        state = net.state_dict()
        device = next(iter(state.values())).device
        buffer = torch.zeros(self._packing.size, dtype=torch.uint8, device=device)
        for name, view in self._packing.views(buffer).items():
            view.copy_(state[name])
        buffer = buffer.to("cpu", non_blocking=overlap)
        copied = torch.cuda.current_stream().record_event() if overlap else None

        def finish() -> bytes:
            if copied:
                copied.synchronize()
            check_sound(self._packing.views(buffer))
            return self._signature + buffer.numpy().data

        return finish

    def load(self, payload: bytes, net: nn.Module) -> None:
        start = len(self._signature)
        if payload[:start] != self._signature or len(payload) - start != self._packing.size:
            raise BadMessage("shapes", "the learner's net is not the one built here; install the same version on both")
        if self._inbox is None:  # Kept, for an actor in a large fleet loads at nearly every step.
            buffer = torch.empty(self._packing.size, dtype=torch.uint8)
            self._inbox = buffer.numpy().data, self._packing.views(buffer)
        memory, views = self._inbox
        memory[:] = memoryview(payload)[start:]
        net.load_state_dict(views)
