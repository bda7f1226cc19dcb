"""Unrolls and weights as bytes. Both sides know the shapes, so only the raw contents travel."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import zstandard
from numpy.typing import NDArray
from torch import Tensor, nn

from impala.config.schema import Config
from impala.episode_info import added_infos
from impala.spec import ILLEGAL, TASK, EnvSpec
from impala.unroll import Unroll, segment_count
from impala.wire.messages import BadMessage

_ALIGNMENT = 64  # In bytes, which is enough for any dtype.
_MAX_ZSTD_WINDOW = 2**23


def state_segments(config: Config) -> int:
    """Return how many times in an unroll an actor sends its recurrent state."""
    if config.model.core != "none" and config.optim.lstm_segment:
        return segment_count(config.fleet.unroll, config.optim.lstm_segment)
    return 1


def delivery_shapes(config: Config, spec: EnvSpec, state_size: int) -> Unroll:
    """Return an unroll with no data, in the shapes of what an actor sends for a grant."""
    return Unroll.zeros(
        spec,
        steps=config.fleet.unroll,
        width=config.fleet.envs,
        state_size=state_size,
        infos=len(config.log_info) + added_infos(spec),
        segments=state_segments(config),
        device="meta",
    )


def unroll_codec(config: Config, spec: EnvSpec, state_size: int) -> "UnrollCodec":
    return UnrollCodec(delivery_shapes(config, spec, state_size), spec)


def weights_codec(config: Config, agent: nn.Module, overlap: bool = False) -> "WeightsCodec":
    dtype = torch.bfloat16 if config.fleet.weights == "bf16" else torch.float32
    return WeightsCodec(agent, dtype, overlap)


class _Place(NamedTuple):
    span: slice
    dtype: torch.dtype
    shape: torch.Size


class _Packing:
    """The places of named tensors in one buffer of bytes. The signature is a hash of their names, dtypes and shapes."""

    def __init__(self, like: Mapping[str, Tensor]) -> None:
        self._places: dict[str, _Place] = {}
        self.size = 0
        for name, tensor in like.items():
            self._places[name] = _Place(slice(self.size, self.size + tensor.nbytes), tensor.dtype, tensor.shape)
            self.size += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
        description = [(name, str(tensor.dtype), tuple(tensor.shape)) for name, tensor in like.items()]
        self.signature = hashlib.sha256(ascii(description).encode()).hexdigest()[:16]

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        return {name: buffer[place.span].view(place.dtype).view(place.shape) for name, place in self._places.items()}

    def pack(self, tensors: Mapping[str, Tensor], buffer: Tensor) -> None:
        for name, view in self.views(buffer).items():
            view.copy_(tensors[name])


class UnrollCodec:
    """Compresses and checks unrolls of the same shapes as `like`. Several threads may decode at once."""

    def __init__(self, like: Unroll, spec: EnvSpec) -> None:
        self._spec = spec
        self._packing = _Packing(like.tensors())
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._encoding_buffer: Tensor | None = None  # A learner never needs one.
        self.signature = self._packing.signature
        self.max_payload = self._packing.size + self._packing.size // 128 + 1024  # What zstd makes of pure noise.

    def encode(self, unroll: Unroll) -> bytes:
        if self._encoding_buffer is None:
            self._encoding_buffer = torch.zeros(self._packing.size, dtype=torch.uint8)
        self._packing.pack(unroll.tensors(), self._encoding_buffer)
        return self._compressor.compress(self._encoding_buffer.numpy().data)

    def decode(self, signature: str, payload: bytes | memoryview) -> Unroll:
        """Raises BadMessage unless the payload is an unroll that is safe to train on."""
        unroll, _ = self.decode_packed(signature, payload)
        return unroll

    def decode_packed(self, signature: str, payload: bytes | memoryview, pinned: bool = False) -> tuple[Unroll, Tensor]:
        """Decode, and also return the one tensor of bytes that all of the unroll's tensors are views of."""
        packed = self._decompress(signature, payload, pinned)
        unroll = self.unpack(packed)
        unroll.logits.clamp_(min=ILLEGAL)
        _check_values(unroll, self._spec)
        return unroll, packed

    def unpack(self, packed: Tensor) -> Unroll:
        """View the bytes that `decode_packed` returned, or a copy of them on any device, as an unroll."""
        return Unroll.from_tensors(self._packing.views(packed))

    def _decompress(self, signature: str, payload: bytes | memoryview, pinned: bool) -> Tensor:
        size = self._packing.size
        try:
            # The size that the frame claims is checked first. The reader could not exceed its fixed buffer anyway.
            if signature != self.signature or zstandard.frame_content_size(payload) != size:
                raise BadMessage("shapes", "the unroll's shapes are not this run's")
            buffer = torch.empty(size, dtype=torch.uint8, pin_memory=pinned)
            reader = zstandard.ZstdDecompressor(max_window_size=_MAX_ZSTD_WINDOW).stream_reader(payload)
            if reader.readinto(buffer.numpy().data) != size:
                raise BadMessage("malformed", "the unroll is cut short")
        except zstandard.ZstdError as error:
            raise BadMessage("malformed", f"the unroll does not decompress: {error}") from None
        return buffer


def _check_values(unroll: Unroll, spec: EnvSpec) -> None:
    for name, tensor in unroll.tensors().items():
        if tensor.dtype == torch.bool:
            _check_range(name, tensor.numpy().view(np.uint8), 2)
        elif tensor.is_floating_point() and tensor is not unroll.info:  # There, NaN stands for a missing value.
            _check_finite(name, tensor.numpy())

    for key, item in spec.inputs.items():
        if item.classes:
            _check_range(f"observation/{key}", unroll.observation[key].numpy(), item.classes)
    if spec.tasks > 1:
        _check_range(f"observation/{TASK}", unroll.observation[TASK].numpy(), spec.tasks)

    sizes = spec.actions.discrete
    if sizes:
        for name, action in (("action", unroll.action), ("previous_action", unroll.previous_action)):
            choices = action[..., : len(sizes)] if spec.actions.continuous else action
            _check_range(name, choices.numpy(), sizes)


def _check_finite(name: str, values: NDArray[Any]) -> None:
    # The sum of squares also overflows for numbers that are finite but would overflow in a loss.
    flat = values.ravel()
    if not np.isfinite(np.einsum("i,i", flat, flat)):
        raise BadMessage("values", f"its {name} is NaN, infinite or enormous")


def _check_range(name: str, values: NDArray[Any], limits: int | tuple[int, ...]) -> None:
    if ((values < 0) | (values >= np.array(limits))).any():
        raise BadMessage("values", f"its {name} is out of range")


class WeightsSnapshot:
    """A copy of the weights, which may still be on its way from the GPU. Any thread may read it."""

    def __init__(self, packing: _Packing, buffer: Tensor, copied: torch.cuda.Event | None) -> None:
        self._packing = packing
        self._buffer = buffer
        self._copied = copied

    def tensors(self) -> dict[str, Tensor]:
        return self._packing.views(self._wait())

    def payload(self) -> bytes:
        return self._packing.signature.encode() + self._wait().numpy().data

    def _wait(self) -> Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        return self._buffer


class WeightsCodec:
    """Packs the state of nets like `like`. Parameters travel as `dtype`, and buffers keep their own.

    With `overlap`, a snapshot is copied from the GPU while it computes.
    """

    def __init__(self, like: nn.Module, dtype: torch.dtype, overlap: bool = False) -> None:
        state = like.state_dict()
        for name, parameter in like.named_parameters():
            state[name] = torch.empty(parameter.shape, dtype=dtype, device="meta")
        self._packing = _Packing(state)
        self.size = len(self._packing.signature) + self._packing.size  # Of a payload.
        self._overlap = overlap
        self._inbox: tuple[memoryview, dict[str, Tensor]] | None = None

    def snapshot(self, state: Mapping[str, Tensor]) -> WeightsSnapshot:
        """Copy a state dict as it is now, and leave the slow part of encoding it for later."""
        device = next(iter(state.values())).device
        buffer = torch.zeros(self._packing.size, dtype=torch.uint8, device=device)
        self._packing.pack(state, buffer)
        buffer = buffer.to("cpu", non_blocking=self._overlap)
        copied = torch.cuda.current_stream().record_event() if self._overlap else None
        return WeightsSnapshot(self._packing, buffer, copied)

    def encode(self, state: Mapping[str, Tensor]) -> bytes:
        return self.snapshot(state).payload()

    def load(self, payload: bytes, net: nn.Module) -> None:
        """Put the weights into a net. Raises BadMessage if they are those of another kind of net."""
        signature = self._packing.signature.encode()
        if not payload.startswith(signature) or len(payload) != self.size:
            raise BadMessage("shapes", "the learner's net is not the one built here; install the same version on both")
        if self._inbox is None:  # It is kept, because an actor in a large fleet loads weights at nearly every step.
            buffer = torch.empty(self._packing.size, dtype=torch.uint8)
            self._inbox = (buffer.numpy().data, self._packing.views(buffer))
        memory, views = self._inbox
        memory[:] = memoryview(payload)[len(signature) :]
        net.load_state_dict(views)
