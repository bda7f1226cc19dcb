"""Unrolls and weights as bytes. Both sides know the shapes, so only the raw contents travel."""

import hashlib

import torch
import zstandard
from torch import Tensor, nn

from impala.layout import Layout
from impala.trajectory import Unroll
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
    """For unrolls of the same shapes as `like`."""

    def __init__(self, like: Unroll, layout: Layout) -> None:
        self._packing = _Packing(like.tensors())
        self._layout = layout
        self.width = like.width
        self.signature = self._packing.signature
        self.max_payload = self._packing.size + self._packing.size // 128 + 1024  # What zstd makes of pure noise.
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW)
        self._buffer: Tensor | None = None

    def encode(self, unroll: Unroll) -> bytes:
        if self._buffer is None:
            self._buffer = torch.zeros(self._packing.size, dtype=torch.uint8)
        for view, tensor in zip(self._packing.views(self._buffer).values(), unroll.tensors().values(), strict=True):
            view.copy_(tensor)
        return self._compressor.compress(self._buffer.numpy().data)

    def decode(self, signature: str, payload: bytes | memoryview) -> Unroll:
        size = self._packing.size
        try:
            # The frame's own claim is checked first, and a reader with a fixed buffer could not exceed it anyway.
            if signature != self.signature or zstandard.frame_content_size(payload) != size:
                raise BadMessage("shapes", "the unroll's shapes are not this run's")
            buffer = torch.empty(size, dtype=torch.uint8)
            if self._decompressor.stream_reader(payload).readinto(buffer.numpy().data) != size:
                raise BadMessage("malformed", "the unroll is cut short")
        except zstandard.ZstdError as error:
            raise BadMessage("malformed", f"the unroll does not decompress: {error}") from None
        tensors = self._packing.views(buffer)
        self._check(tensors)
        return Unroll.from_tensors(tensors)

    def _check(self, tensors: dict[str, Tensor]) -> None:
        limits = {"first": torch.tensor(2), "terminal": torch.tensor(2)}
        if self._layout.actions.kind != "Box":
            limits |= dict.fromkeys(("action", "previous_action"), torch.tensor(self._layout.actions.sizes))
        limits |= {f"observation/{key}": torch.tensor(i.classes) for key, i in self._layout.inputs.items() if i.classes}
        for name, tensor in tensors.items():
            # By a sum of squares, which also overflows for numbers that would overflow in a loss.
            if name != "info" and tensor.is_floating_point() and not tensor.square().sum().isfinite():
                raise BadMessage("values", f"its {name} is NaN, infinite or enormous")
            if name in limits:
                numbers = tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor
                if ((numbers < 0) | (numbers >= limits[name])).any():
                    raise BadMessage("values", f"its {name} is out of range")


class WeightsCodec:
    """For the state of nets like `like`. With `halved`, parameters travel as bf16; buffers keep their type."""

    def __init__(self, like: nn.Module, halved: bool) -> None:
        state = like.state_dict()
        dtype = torch.bfloat16 if halved else torch.float32
        state |= {name: torch.empty(value.shape, dtype=dtype, device="meta") for name, value in like.named_parameters()}
        packing = _Packing(state)
        self._signature = packing.signature.encode()
        self._buffer = torch.zeros(packing.size, dtype=torch.uint8)
        self._views = packing.views(self._buffer)

    def encode(self, net: nn.Module) -> bytes:
        for name, tensor in net.state_dict().items():
            self._views[name].copy_(tensor)
        if not all(view.sum().isfinite() for view in self._views.values()):
            raise BadMessage("values", "the weights are not finite")
        return self._signature + self._buffer.numpy().data

    def load(self, payload: bytes, net: nn.Module) -> None:
        start = len(self._signature)
        if payload[:start] != self._signature or len(payload) - start != len(self._buffer):
            raise BadMessage("shapes", "the learner's net is not the one built here; install the same version on both")
        self._buffer.numpy().data[:] = memoryview(payload)[start:]
        net.load_state_dict(self._views)
